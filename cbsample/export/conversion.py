"""`cbsample.to_arviz`."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import jax
import numpy as np
import xarray
from jax import Array
from numpyro.infer import MCMC

from cbsample import __version__
from cbsample.diagnostics.finished import FinishedRun
from cbsample.diagnostics.history import latest
from cbsample.errors import check_count, check_flag
from cbsample.export.datasets import SAMPLE_DIMS, Labels
from cbsample.export.replay import Replay
from cbsample.kernels.state import CHAIN_FIELDS
from cbsample.simulators.failures import FailureLog
from cbsample.simulators.simulator import watching

_PRIOR_DRAWS = 1000
_ARVIZ_NAMES = {"accept_prob": "acceptance_rate", "i": "iteration"}
_RUN_SETTINGS = "num_warmup", "num_samples", "num_chains", "thinning", "target_ess"


def to_arviz(
    mcmc: MCMC,
    *,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    log_likelihood: bool = False,
    posterior_predictive: bool = False,
    prior: bool | int = False,
    warmup: bool = False,
    rng_key: Array | None = None,
) -> xarray.DataTree:
    """A run as the `DataTree` that ArviZ's functions take.

    It has the posterior, the sample statistics with each chain's `ensemble`, the observed data, and
    the method and its settings as attributes. None of that calls a simulator.

    :param mcmc: a run of `CBS`, `MFLD` or `KSDMFLD`, under either driver.
    :param coords: labels for a dimension, such as `{"school": names}`. Plates name the dimensions.
    :param dims: names for a site's axes where no plate gives them, such as `{"beta": ["feature"]}`.
    :param log_likelihood: add it for each observation, for `az.loo` and `az.compare`.
    :param posterior_predictive: add new data for each draw. With `log_likelihood`, it takes one
        simulator call a draw, or none if the simulator's output is a deterministic site.
    :param prior: add this many draws from the prior and its predictive; `True` means 1,000.
    :param warmup: add the snapshots that `cbsample.MCMC` takes in warm-up.
    :param rng_key: for the predictions and the prior. The default is `jax.random.key(0)`.
    """
    run = FinishedRun(mcmc)
    if not run.num_draws:
        raise ValueError("The run stopped in warm-up, so it has no draws. Let it run for longer.")
    flags = {"log_likelihood": log_likelihood, "posterior_predictive": posterior_predictive}
    wanted = [name for name, flag in flags.items() if check_flag(name, flag)]
    num_prior = check_count("prior", _PRIOR_DRAWS if prior is True else prior or 0, 0)
    replay = None
    if run.problem.model is not None:
        replay = Replay(run.problem.model, run.kernel.model, mcmc._args, mcmc._kwargs)
    elif wanted or num_prior:
        raise ValueError(f"`{[*wanted, 'prior'][0]}` needs a NumPyro model. Leave it out.")

    labels = Labels(replay.axes if replay else {}, dims or {}, coords or {})
    groups = {"posterior": labels.dataset(run.draws), "sample_stats": _sample_stats(run, labels)}
    if replay and (observed := replay.observed()):
        groups["observed_data"] = labels.dataset(jax.tree.map(np.atleast_1d, observed), ())
    labels.check_all_used()
    if check_flag("warmup", warmup):
        groups |= _warmup(run, labels)
    if replay:
        key = jax.random.key(0) if rng_key is None else rng_key
        for group, values in _replayed(run, replay, key, wanted, num_prior).items():
            if values:
                axes = replay.likelihood_axes if group == "log_likelihood" else None
                groups[group] = labels.dataset(values, axes=axes)
    attributes = _attributes(run)
    groups["/"] = xarray.Dataset()
    return xarray.DataTree.from_dict({k: x.assign_attrs(attributes) for k, x in groups.items()})


def _replayed(
    run: FinishedRun, replay: Replay, key: Array, wanted: list[str], num_prior: int
) -> dict[str, Any]:
    if wanted and run.lacks_sites:
        raise ValueError(
            f"`{wanted[0]}` needs the draws of {run.lacks_sites}. Run again without dropping them."
        )
    with watching(run.problem.target.simulators, FailureLog()):
        found = replay.prior(jax.random.fold_in(key, 0), num_prior) if num_prior else {}
        if wanted:
            found |= replay.at_draws(run.draws, jax.random.fold_in(key, 1), wanted)
    for group in found.keys() - {"prior"}:  # ArviZ gives a single observation an axis
        found[group] = jax.tree.map(np.atleast_3d, found[group])
    return found


def _sample_stats(run: FinishedRun, labels: Labels) -> Any:
    stats = {_ARVIZ_NAMES.get(n, n): x for n, x in run.fields.items() if n in CHAIN_FIELDS}
    if "potential_energy" in stats:
        stats["lp"] = -stats.pop("potential_energy")
    shape = len(run.ensemble_of_chain), run.num_draws
    stats.setdefault("diverging", np.zeros(shape, bool))  # ArviZ's plots ask for it
    return labels.dataset(stats).assign(ensemble=(SAMPLE_DIMS[0], run.ensemble_of_chain))


def _warmup(run: FinishedRun, labels: Labels) -> dict[str, Any]:
    """The chains at each snapshot."""
    each = run.warmup_history()
    steps = np.unique(np.concatenate([own.iteration for own in each]))
    each = [own.take(latest(own.iteration, steps)) for own in each]
    count = len(run.ensemble_of_chain) // run.num_ensembles
    position = np.concatenate([own.position[:, :count].swapaxes(0, 1) for own in each])
    kept = min(count, each[0].position.shape[1])
    chains = np.flatnonzero(np.arange(len(run.ensemble_of_chain)) % count < kept)
    stats = {
        _ARVIZ_NAMES.get(name, name): np.repeat([getattr(own, name) for own in each], kept, axis=0)
        for name in ("accept_prob", "objective", "step_size")
    }
    return {
        "warmup_posterior": labels.dataset(run.sites_at(position), chain=chains, draw=steps),
        "warmup_sample_stats": labels.dataset(stats, chain=chains, draw=steps),
    }


def _attributes(run: FinishedRun) -> dict[str, Any]:
    settings = run.kernel.options | {
        "num_particles": run.ensembles.particles.position.shape[1],
        "num_ensembles": run.num_ensembles,
        "num_evaluations": int(run.ensembles.num_evaluations.sum(dtype=np.int64)),
        "exact": run.method.is_exact and not run.kernel.stops_on_objective,
        **{name: getattr(run.mcmc, name) for name in _RUN_SETTINGS if hasattr(run.mcmc, name)},
    }
    return {
        "created_at": datetime.now(UTC).isoformat(),
        "inference_library": "cbsample",
        "inference_library_version": __version__,
        "method": type(run.kernel).__name__,
        # netCDF has no booleans.
        **{name: int(x) if isinstance(x, bool) else x for name, x in settings.items()},
    }
