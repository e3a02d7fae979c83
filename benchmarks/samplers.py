"""Each sampler as a function of a posterior that returns `run(seed) -> Result`.

The peers are given every advantage that a careful user could arrange: their loops are compiled
whole, with the data as constants, and deciding when to stop costs them nothing.
"""

import time
import warnings
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.infer
from jax import lax
from jax.flatten_util import ravel_pytree
from numpyro.infer import AIES, NUTS
from numpyro.infer.util import constrain_fn, initialize_model

import cbsample
from cbsample.diagnostics.convergence import all_statistics
from cbsample.diagnostics.quantities import Quantities

TARGET_ESS = 2000
# A peer that has not converged within these limits on sampling is rated on the draws that it has.
PEER_SECONDS, PEER_DRAWS = 10, 128_000
_CHUNK = 250


class Result(NamedTuple):
    draws: dict  # {site: (chain, draw, ...)}
    sampling_evaluations: int
    seconds: float  # warm-up and sampling
    tracing_seconds: float = 0.0  # the part of `seconds` that traced the model
    warned: bool = False


def min_ess(draws):
    """The bulk and the tail ESS of the worst quantity."""
    found = all_statistics(Quantities(draws), np.zeros(len(next(iter(draws.values()))), int))
    return np.nanmin(found.bulk_ess), np.nanmin(found.tail_ess)


def timed(function, *args):
    began = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return result, time.perf_counter() - began


def evaluations_after_warmup(counts):
    """From each ensemble's running count at each draw. The first draw is charged as a mean one."""
    length = counts.shape[1]
    return int(np.sum(counts[:, -1] - counts[:, 0]) * length / (length - 1))


def ours(kernel_class, posterior):
    kernel = kernel_class(posterior.model)
    mcmc = cbsample.MCMC(kernel, progress_bar=False)
    sample = partial(mcmc.run, extra_fields=("num_evaluations",))

    def run(seed):
        with warnings.catch_warnings(action="ignore", category=cbsample.ConvergenceWarning):
            seconds = timed(sample, jax.random.key(seed), posterior.data)[1]
        tracing = min(timed(kernel.bind, (posterior.data,), {}, None, 0)[1] for _ in range(2))
        counts = mcmc.get_extra_fields(group_by_chain=True)["num_evaluations"]
        cost = evaluations_after_warmup(counts[:: mcmc.num_chains // mcmc.num_ensembles])
        return Result(mcmc.get_samples(True), cost, seconds, tracing, bool(mcmc.problems))

    return run


def ours_under_stock_mcmc(kernel_class, posterior):
    def run(seed):
        mcmc = numpyro.infer.MCMC(
            kernel_class(posterior.model), num_warmup=1000, num_samples=4000, progress_bar=False
        )
        sample = partial(mcmc.run, extra_fields=("num_evaluations", "settled"))
        with warnings.catch_warnings(action="ignore", category=cbsample.ConvergenceWarning):
            began = time.perf_counter()
            sample(jax.random.key(seed), posterior.data)
            draws = jax.device_get(mcmc.get_samples(True))
        seconds, fields = time.perf_counter() - began, jax.device_get(mcmc.get_extra_fields(True))
        cost = evaluations_after_warmup(fields["num_evaluations"])
        return Result(draws, cost, seconds, warned=not fields["settled"].all())

    return run


def peer(posterior, build, num_chains=1, target_ess=TARGET_ESS, most_seconds=PEER_SECONDS):
    """Run to the same bulk and tail ESS as ours.

    `build(potential, dimension)` gives `warm_up(key, start) -> state` and
    `step(key, state) -> (state, positions of shape (chain, d), evaluations)`.
    """
    info = initialize_model(jax.random.key(0), posterior.model, model_args=(posterior.data,))
    example, unravel = ravel_pytree(info.param_info.z)

    def potential(position):
        return info.potential_fn(unravel(position))

    def constrain(position):
        # NumPyro's own `postprocess_fn` misses supports that depend on other sites.
        values = unravel(position)
        return constrain_fn(
            posterior.model, (posterior.data,), {}, values, return_deterministic=True
        )

    warm_up, step = build(potential, example.size)

    @jax.jit
    def start(key):
        """NumPyro's usual start, redrawn where it is invalid, and then the warm-up."""
        start_key, key = jax.random.split(key)
        points = jax.random.uniform(start_key, (20 * num_chains, example.size), minval=-2, maxval=2)
        invalid = ~jnp.isfinite(jax.vmap(potential)(points))
        return warm_up(key, points[jnp.argsort(invalid)[:num_chains]])

    @jax.jit
    def chunk(key, state):
        def body(state, key):
            state, *outputs = step(key, state)
            return state, outputs

        state, (positions, costs) = lax.scan(body, state, jax.random.split(key, _CHUNK))
        return state, jax.vmap(jax.vmap(constrain))(positions.swapaxes(0, 1)), costs.sum()

    def run(seed):
        keys = iter(jax.random.split(jax.random.key(seed), 1000))
        state, warmup_seconds = timed(start, next(keys))
        blocks, evaluations, seconds, next_check = [], 0, 0.0, 1.0
        for key in keys:
            (state, block, cost), elapsed = timed(chunk, key, state)
            blocks.append(jax.device_get(block))
            evaluations, seconds = evaluations + int(cost), seconds + elapsed
            spent = seconds > most_seconds or len(blocks) * _CHUNK * num_chains >= PEER_DRAWS
            if spent or len(blocks) >= next_check:
                draws = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *blocks)
                if spent or (ess := min(min_ess(draws))) >= target_ess:
                    break
                next_check = len(blocks) * np.clip(0.8 * target_ess / ess, 1, 4)
        return Result(draws, evaluations, warmup_seconds + seconds)

    return run


def numpyro_kernel(make_kernel, num_warmup, potential, dimension):
    kernel = make_kernel(potential_fn=potential)

    def warm_up(key, points):
        if kernel.is_ensemble_kernel:
            state = kernel.init(jax.random.split(key, len(points)), num_warmup, points, (), {})
        else:
            state = kernel.init(key, num_warmup, points[0], (), {})
        return lax.fori_loop(0, num_warmup, lambda _, state: kernel.sample(state, (), {}), state)

    def step(key, state):
        stepper = kernel
        if kernel.is_ensemble_kernel:  # its `init` keeps traced values, so each trace needs its own
            stepper = make_kernel(potential_fn=potential)
            stepper.init(jax.random.split(key, len(state.z)), num_warmup, state.z, (), {})
        state = stepper.sample(state, (), {})
        positions = jnp.atleast_2d(state.z)
        return state, positions, getattr(state, "num_steps", len(positions))

    return warm_up, step


def low_rank_nuts(potential, dimension):
    import blackjax

    def log_density(position):
        return -potential(position)

    def warm_up(key, points):
        adaptation = blackjax.window_adaptation_low_rank(
            blackjax.nuts, log_density, max_rank=min(dimension, 30), gradient_based_init=True
        )
        return tuple(adaptation.run(key, points[0], 400)[0])

    def step(key, carry):
        state, parameters = carry
        state, info = blackjax.nuts(log_density, **parameters).step(key, state)
        return (state, parameters), state.position[None], info.num_integration_steps

    return warm_up, step


def aies(posterior):
    model_info = initialize_model(jax.random.key(0), posterior.model, model_args=(posterior.data,))
    num_walkers = max(64, 2 * ravel_pytree(model_info.param_info.z)[0].size)
    return peer(posterior, partial(numpyro_kernel, AIES, 2000), num_walkers)


SAMPLERS = {
    "MFLD": partial(ours, cbsample.MFLD),
    "CBS": partial(ours, cbsample.CBS),
    "NUTS": partial(peer, build=partial(numpyro_kernel, NUTS, 1000)),
    "NUTS-dense": partial(
        peer, build=partial(numpyro_kernel, partial(NUTS, dense_mass=True), 1000)
    ),
    "NUTS-low-rank": partial(peer, build=low_rank_nuts),
    "AIES": aies,
    "MFLD-stock": partial(ours_under_stock_mcmc, cbsample.MFLD),
    "CBS-stock": partial(ours_under_stock_mcmc, cbsample.CBS),
}
