"""How far the draws of an unadjusted run are from the posterior, in means and sds."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from cbsample.diagnostics.finished import FinishedRun
from cbsample.diagnostics.quantities import Quantities
from cbsample.diagnostics.report import Bias, Concern
from cbsample.functionals.stein import get_kernel, squared_ksd
from cbsample.targets.subsampled import SubsampledTarget
from cbsample.targets.target import evaluate_in_chunks

_FEWEST_DRAWS = 64
_MOST_DRAWS, _MOST_PASSES, _MOST_PAIRED = 8192, 1024, 1024
_HARMLESS_MEAN, _HARMLESS_SD = 0.15, 0.18
_ERRORS = 3.5
_BATCHES = 16
_DRAWS_PER_DIMENSION = 8  # for a full covariance
_MAX_PARETO_K, _EVEN_WEIGHTS = 0.7, 0.5
_SMALLER_STEPS = "Lower any `step_size`, raise any `subsample_size`, or use `adjust=True`."


class _Estimate(NamedTuple):
    value: np.ndarray  # for each quantity
    influence: np.ndarray  # of each draw on it, which gives its error

    def excess(self, harmless: float) -> np.ndarray:
        batches = [part.mean(axis=0) for part in np.array_split(self.influence, _BATCHES)]
        error = np.std(batches, axis=0, ddof=1) / _BATCHES**0.5
        return np.nan_to_num(np.abs(self.value) / np.fmax(harmless, _ERRORS * error))


def _standardize(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sd = points.std(axis=0)
    return (points - points.mean(axis=0)) / sd, sd


def importance_weights(position: np.ndarray, potential: np.ndarray) -> tuple[np.ndarray, float]:
    """Pareto-smoothed weights of mean one, and their k, for draws from a Gaussian."""
    from arviz_stats.base import array_stats

    basis = np.linalg.svd(_standardize(position)[0], full_matrices=False)[0]
    # ArviZ takes minus the log ratios, as in cross-validation.
    log_weights, k = array_stats.psislw(potential - len(basis) * np.sum(basis**2, axis=1) / 2)
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.mean(), float(k)


def reweighted(values: np.ndarray, weights: np.ndarray) -> tuple[_Estimate, _Estimate]:
    """The bias of each column's mean and sd, taking the weighted ones as true."""
    weights = weights[:, None]
    offsets = values - np.mean(weights * values, axis=0)
    z = offsets / np.sqrt(np.mean(weights * offsets**2, axis=0))
    z[:, np.ptp(values, axis=0) == 0] = np.nan  # or a constant's rounding would count
    return (
        _Estimate(z.mean(axis=0), (1 - weights) * z),
        _Estimate(z.std(axis=0) - 1, (1 - weights) * (z**2 - 1) / 2),
    )


def from_gradients(position: np.ndarray, gradient: np.ndarray) -> tuple[_Estimate, _Estimate]:
    """The same from Stein's identities, E[∇V] = 0 and E[x∇Vᵀ] = I, which exact draws satisfy.

    Regressing ∇V on x gives the Gaussian that they imply, which is the posterior if that is one.
    """
    x, sd = _standardize(position)
    gradient, (count, dimension) = gradient * sd, x.shape
    if count >= _DRAWS_PER_DIMENSION * dimension:
        projector = np.linalg.pinv(x)
        covariance = np.linalg.pinv(projector @ gradient)
        shifts, dual = gradient @ covariance - x, count * projector.T @ covariance.T
        variance = np.diag(covariance)
    else:
        variance = 1 / np.mean(x * gradient, axis=0)
        shifts, dual = gradient * variance - x, x * variance
    # No Gaussian fits where the variance is negative, which exact draws could not give.
    ratio = np.where(variance > 0, np.abs(variance) ** -0.5, np.inf)
    shifts_in_sds = shifts / np.sqrt(np.abs(variance))
    return (
        _Estimate(shifts_in_sds.mean(axis=0), shifts_in_sds),
        _Estimate(ratio - 1, (shifts - shifts.mean(axis=0)) * dual / (2 * variance)),
    )


@jax.jit
def _squared_ksd(points: Array, scores: Array) -> Array:
    return squared_ksd(get_kernel("imq"), points, scores)


def _ksd(position: np.ndarray, gradient: np.ndarray) -> dict[str, float]:
    every = -(-len(position) // _MOST_PAIRED)
    x, sd = _standardize(position[::every])
    scores = -gradient[::every] * sd
    own_terms = np.mean(np.sum(scores**2, axis=1)) + 1  # all that is left for exact draws
    found = max(float(_squared_ksd(x, scores)), 0)
    return {"ksd": found**0.5, "exact_ksd": float(own_terms / len(x)) ** 0.5}


def _usable(run: FinishedRun) -> tuple[dict[str, Any], np.ndarray]:
    """Some draws, and their unconstrained positions."""
    is_dear = isinstance(run.problem.target, SubsampledTarget)
    fields = run.spread_out(_MOST_PASSES if is_dear else _MOST_DRAWS)
    position = np.asarray(run.problem.unconstrain(fields["z"]), float)
    kept = np.isfinite(position).all(axis=1)  # a draw may have rounded onto its boundary
    return jax.tree.map(lambda leaf: leaf[kept], fields), position[kept]


def estimate_bias(run: FinishedRun) -> tuple[Bias | None, list[Concern], str]:
    """The estimate, what is wrong by it, and a note that sums it up."""
    temperature = getattr(run.kernel, "temperature", 1.0)
    if run.lacks_sites or not temperature:
        return None, [], "The bias is unchecked: that needs all latent sites, and a temperature."
    too_few = f"The bias is unchecked: that needs {_FEWEST_DRAWS} draws that vary."
    if not run.num_draws:
        return None, [], too_few
    fields, position = _usable(run)
    target, problems = run.problem.target, []
    if len(position) < _FEWEST_DRAWS or not position.std(axis=0).all():
        return None, [], too_few
    with np.errstate(all="ignore"):
        if run.ensembles.particles.gradient is None:
            quantities = Quantities(jax.tree.map(lambda leaf: leaf[None], fields["z"]))
            weights, k = importance_weights(position, fields["potential_energy"].astype(float))
            mean, sd = reweighted(quantities.columns[:, 0].T.astype(float), weights)
            scores: dict[str, Any] = {"pareto_k": k}
            source = f"importance weights with Pareto k = {k:.2f}"
            remedy = "These dynamics give a Gaussian approximation. Use `adjust=True`."
            share = 1 / np.mean(weights**2)
            if not (k <= _MAX_PARETO_K or share >= _EVEN_WEIGHTS):
                site, name = quantities.name(np.nanargmax(np.abs(sd.value)))
                evidence = (
                    f"The posterior is too far from Gaussian to estimate the bias: Pareto k is "
                    f"{k:.2f}, and the weights keep {share:.1%} of the draws. "
                    f"They change {name} most."
                )
                problems.append(Concern("bias", site, evidence, remedy))
        else:
            quantities = Quantities(target.layout.unflatten(position[None]))
            gradient = np.asarray(evaluate_in_chunks(target, position)[1], float) / temperature
            mean, sd = from_gradients(position, gradient)
            scores = _ksd(position, gradient)
            source = "gradients; KSD is {ksd:.2g}, and about {exact_ksd:.2g} for exact draws"
            source = source.format(**scores)
            remedy = _SMALLER_STEPS
        excess = np.maximum(mean.excess(_HARMLESS_MEAN), sd.excess(_HARMLESS_SD))
    worst = np.argmax(excess)
    site, name = quantities.name(worst)
    sizes = f"{mean.value[worst]:+.2f} sd in the mean and {sd.value[worst]:+.0%} in the sd"
    if excess[worst] > 1 and not problems:
        evidence = f"The draws of {name} are biased, by about {sizes}."
        problems.append(Concern("bias", site, evidence, remedy))
    bias = Bias(quantities.per_site(mean.value), quantities.per_site(sd.value), **scores)
    return bias, problems, f"The clearest bias is in {name}: {sizes} (from {source})."
