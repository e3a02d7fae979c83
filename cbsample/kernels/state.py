"""The state that NumPyro sees, and how an ensemble's trouble reaches the user."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbsample.errors import ConvergenceWarning
from cbsample.exploration.scout import MAX_MODES
from cbsample.kernels.ensemble import Ensemble, Trouble
from cbsample.particles import PyTree, when

# What has gone wrong, and its remedy.
MESSAGES = {
    Trouble.UNSETTLED: (
        "Warm-up ended before the ensemble had settled, so the draws may not represent the "
        "posterior.",
        "Raise `num_warmup`, or let `cbsample.MCMC` choose it.",
    ),
    Trouble.NEW_DATA: (
        "The data or the model changed after warm-up began, so the ensemble has not settled on "
        "this posterior.",
        "Set `mcmc.post_warmup_state = None` to warm up again.",
    ),
    Trouble.IMPRECISE: (
        "The potential is too large for this floating-point precision to resolve.",
        "Call `numpyro.enable_x64()` at the start of the program, or drop large constant terms.",
    ),
    Trouble.NOISY: (
        "The simulator is not deterministic: two calls at one point gave different results. Chains "
        "stick where its noise was lucky, and the draws are biased unless the likelihood is an "
        "unbiased estimate.",
        "Fix its seed, or average its noise away.",
    ),
    Trouble.FAILURES: (
        "The simulator fails within the posterior's bulk, and a failure counts as zero density, so "
        "part of the posterior is missing.",
        "See where with `cbsample.plots.failures`. Mend the simulator or raise its `timeout`; if "
        "those parameters are impossible, exclude them in the prior.",
    ),
    Trouble.MANY_MODES: (
        f"The posterior has more than {MAX_MODES} modes, and the draws cover only the heaviest of "
        "those found.",
        "If the modes are copies of each other, break the symmetry in the model, or pass "
        "`find_modes=False` to sample one.",
    ),
    Trouble.UNSCOUTED: (
        "The look for other modes was not finished, so the draws may miss some.",
        "Raise the budget that ended, or pass `find_modes=False`.",
    ),
    Trouble.DIVERGED: (
        "The particles diverged, because `step_size` is too large.",
        "Lower it. If it was chosen automatically, no step size is stable: check that the "
        "objective is finite, and bounded below.",
    ),
    Trouble.NO_START: (
        "The potential is not finite at any particle.",
        "Check the data for NaN, the starting values, and any black box's `failures`. A run with "
        "one chain names the cause.",
    ),
}


def describe(kind: Trouble) -> str:
    return " ".join(MESSAGES[kind])


class EnsembleState(NamedTuple):
    """All fields but `ensemble` can be collected, and have a chain axis if there is one."""

    z: PyTree  # unconstrained
    potential_energy: Array
    objective: Array  # what the ensemble minimises; for a posterior, its mean potential
    accept_prob: Array
    diverging: Array
    i: Array
    settled: Array
    num_evaluations: Array  # so far, by all particles of this chain's ensemble
    rng_key: Array
    ensemble: Ensemble


CHAIN_FIELDS = EnsembleState._fields[1:-2]
USUAL_FIELDS = "accept_prob", "potential_energy"  # every posterior's run collects them


def chain_fields(ensemble: Ensemble, num_chains: int) -> dict[str, Any]:
    """The values of `CHAIN_FIELDS`, from JAX or NumPy arrays."""
    chains = slice(num_chains)
    every = np.ones(num_chains, bool)
    return {
        "potential_energy": ensemble.particles.potential[chains],
        "objective": ensemble.objective * every,
        "accept_prob": ensemble.info.accept_prob[chains],
        "diverging": ensemble.info.diverging[chains],
        "i": ensemble.iteration * every,
        "settled": ensemble.warmup.settled
        & (ensemble.trouble & int(Trouble.NEW_DATA) == 0)
        & every,
        "num_evaluations": ensemble.num_evaluations * every,
    }


def raise_if_fatal(trouble: Trouble) -> None:
    if trouble >= Trouble.DIVERGED:
        raise ValueError(describe(max(trouble)))


def _announce_on_host(trouble: np.ndarray, announced: np.ndarray) -> np.ndarray:
    new = Trouble(int(np.asarray(trouble) - np.asarray(announced)))
    raise_if_fatal(new)
    for kind in new:
        warnings.warn(describe(kind), ConvergenceWarning, stacklevel=1)
    return np.asarray(trouble)


def announce(ensemble: Ensemble) -> Ensemble:
    """Warn or raise from inside compiled code, once for each new trouble."""

    def call(announced: Array) -> Array:
        # A callback with declared effects would put every step on JAX's slow dispatch path.
        result = jax.ShapeDtypeStruct((), jnp.int32)
        return jax.pure_callback(
            _announce_on_host, result, ensemble.trouble, announced, vmap_method="sequential"
        )

    is_new = ensemble.trouble > ensemble.announced
    return ensemble._replace(announced=when(is_new, call, ensemble.announced))
