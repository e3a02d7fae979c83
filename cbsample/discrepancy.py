"""`cbsample.ksd`: one number for how far any sampler's draws are from a model's posterior."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbsample.adaptation.metric_fit import identity_metric
from cbsample.driver.mcmc import MCMC
from cbsample.functionals.likeness import Frame
from cbsample.functionals.stein import Kernel, PinnedKernel, get_kernel, squared_ksd
from cbsample.kernels.mfld import MFLD
from cbsample.particles import PyTree
from cbsample.targets.target import evaluate_in_chunks


def ksd(
    model: Callable | None,
    samples: PyTree,
    *args: Any,
    potential_fn: Callable | None = None,
    stein_kernel: str | Kernel = "imq",
    whiten: bool = True,
    forward_mode_differentiation: bool = False,
    **kwargs: Any,
) -> float:
    """The kernel Stein discrepancy of `samples`. Lower is better, and time is quadratic in them.

    Exact independent draws score about √((d + 1)/N) on a near-Gaussian posterior. A biased
    sampler's score stops falling as N grows. No Stein discrepancy sees a mode that was missed.

    :param model: a NumPyro model, or None with `potential_fn`.
    :param samples: constrained draws, as from `get_samples` (grouped by chain or not) or
        `get_particles`. With `potential_fn`, points along one leading axis.
    :param args: the model's arguments, as are `kwargs`.
    :param stein_kernel: as in `KSDMFLD`.
    :param whiten: whether to whiten the unconstrained coordinates, by a short warm-up that does not
        depend on `samples`. That makes the score free of units, and comparable between samplers.

    >>> import numpy as np, numpyro, numpyro.distributions as dist
    >>> model = lambda: numpyro.sample("x", dist.Normal())
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> ksd(model, {"x": x}, whiten=False) < 0.2 < ksd(model, {"x": x + 0.5}, whiten=False)
    True
    """
    base_kernel = get_kernel(stein_kernel)
    sampler = MFLD(
        model, potential_fn, adjust=True, forward_mode_differentiation=forward_mode_differentiation
    )
    problem = sampler.bind(args, kwargs, samples, 1)
    target = problem.target
    position = problem.unconstrain(samples)
    if not len(position):
        raise ValueError("`samples` is empty. Pass at least one draw.")
    potential, gradient = evaluate_in_chunks(target, position)
    if not np.all(np.isfinite(potential)):
        raise ValueError(
            f"Draw {np.argmin(np.isfinite(potential))} has no finite density or gradient. Pass "
            "constrained values inside their supports, and the data that they were drawn for."
        )

    ones = jnp.ones(target.layout.size)
    frame = Frame(identity_metric(len(ones)), 0 * ones, ones[0])
    if whiten:
        origin = None if model else target.layout.unflatten(0 * ones)
        mcmc = MCMC(sampler, num_ensembles=1, progress_bar=False)
        warm_up = partial(mcmc.warmup, jax.random.key(0), *args, **kwargs)
        try:
            warm_up(init_params=origin)
        except ValueError:  # the usual starts are invalid, and the draws are known to be valid
            warm_up(init_params=target.layout.unflatten(position[0]))
        ensemble = jax.tree.map(itemgetter(0), mcmc.last_state.ensemble)
        frame = Frame.around(ensemble.particles, ensemble.warmup.tuning.metric)
    return float(_score(PinnedKernel.of(base_kernel, len(ones)), frame, position, gradient))


@partial(jax.jit, static_argnums=0)
def _score(kernel: PinnedKernel, frame: Frame, position: Array, gradient: Array) -> Array:
    points, scores = frame.points_and_scores()(position, gradient)
    return jnp.sqrt(jnp.maximum(squared_ksd(kernel.function, points, scores), 0))
