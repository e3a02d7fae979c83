"""A job's progress, written to a store and read back. docs/checkpoints.md gives the format."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np

from cbsample.diagnostics import history
from cbsample.driver import loops
from cbsample.driver.checkpoints.identity import describe_difference, identify, named
from cbsample.driver.checkpoints.store import Record, Store
from cbsample.driver.job import Job
from cbsample.driver.progress import Block, Plan, Progress, WarmedUp, count_draws
from cbsample.dynamics.atlas import Atlas, Modes, Straightened, Whitened
from cbsample.dynamics.transport import Transport
from cbsample.errors import CheckpointError
from cbsample.exploration.oracle import Paid
from cbsample.functionals.objective import Objective
from cbsample.kernels.ensemble import rounding
from cbsample.kernels.state import USUAL_FIELDS
from cbsample.particles import PyTree
from cbsample.simulators.failures import Failure, FailureLog
from cbsample.simulators.simulator import watching

_WORK_PER_WRITE = 40  # in time, so that writing takes a fortieth
_LONGEST_WAIT = 600.0  # seconds, should one write have stalled
_SIMULATOR_WAIT = 1.0  # the longest, with a simulator
_FIRST_WAIT = 0.5
_COUNTERS = (
    "thinning",
    "attempt",
    "num_draws",
    "edition",
    "has_scouted",
    "has_whitened",
    "num_fits",
    "fitted_at",
    "misfit",
    "next_review",
)


@contextmanager
def keeping(job: Job) -> Iterator[None]:
    """Restore the job from its checkpoint, if it has one, and save it as it goes and at its end."""
    if job.settings.checkpoint is None:
        yield
        return
    with closing(Store(job.settings.checkpoint)) as store:
        checkpoint = Checkpoint(store, job)
        with watching(job.run.target.simulators, FailureLog()):
            checkpoint.restore()
        job.run.after_chunk = checkpoint.save_if_due
        try:
            yield
        except CheckpointError:
            raise
        except BaseException:
            checkpoint.save(may_evaluate=False)
            raise
        checkpoint.save()


class Checkpoint:
    def __init__(self, store: Store, job: Job) -> None:
        self._store, self._job, self._run = store, job, job.run
        self._identity = identify(job)
        self._saved: Progress | None = None
        self._num_failures = 0  # in the file
        self._probed_after_warmup: bool | None = None
        self._due = time.monotonic() + (0 if job.run.target.simulators else _FIRST_WAIT)

    def restore(self) -> None:
        """Give the job's run the stored progress, if there is any."""
        store, run = self._store, self._run
        if store.is_new:
            return
        identity, probe, state = map(self._read_one, ("identity", "probe", "state"))
        if difference := describe_difference(identity.info, self._identity):
            raise store.refusal(difference)
        self._check_probe(probe, np.max(state.arrays.get("ensembles/health/noise", 0.0)))

        info, run.num_chains = state.info, state.info["num_chains"]
        if (potentials := state.arrays.get("ensembles/particles/potential")) is not None:
            self._job.num_particles = potentials.shape[1]  # the default depends on the backend
        template = jax.eval_shape(partial(self._job.begin, 0, 0, None), _atlas(state.arrays))
        stacked = self._fill({"ensembles": template}, state.arrays, 0, 1)["ensembles"]
        ensembles = [
            jax.device_put(jax.tree.map(lambda leaf, index=index: leaf[index], stacked))
            for index in range(self._job.num_ensembles)
        ]
        empty = run.no_draws(template)
        blocks = tuple(self._fill_draws(empty, record.arrays) for record in store.read("draws"))
        if sum(map(count_draws, blocks)) != info["num_draws"]:
            raise store.damage("some of its draws are missing")
        for record in store.read("failures"):
            for failure in _decode(record.info, record.arrays):
                run.failures.add(Failure(*failure)._replace(args=tuple(failure[1])))
        run.failures.count, self._num_failures = info["num_failures"], len(run.failures.kept)
        self._probed_after_warmup = probe.info["after_warmup"]
        self._saved = run.progress = Progress(
            ensembles,
            objectives=state.arrays["objectives"],
            warmed_up=info["warmed_up"] and WarmedUp(**info["warmed_up"]),
            blocks=blocks,
            plan=Plan(**info["plan"]),
            paid=tuple(Paid(**record.arrays, cost=record.info) for record in store.read("paid")),
            history=tuple(history.Snapshots(**record.arrays) for record in store.read("history")),
            **{name: info[name] for name in _COUNTERS if name in info},
        )

    def _read_one(self, kind: str) -> Record:
        records = self._store.read(kind)
        if len(records) != 1:
            raise self._store.damage(f"it has {len(records)} records of its {kind}")
        return records[0]

    def _fill(
        self, template: PyTree, arrays: dict[str, Any], skip: int, skip_stored: int
    ) -> PyTree:
        """The stored arrays in the template's structure. Their leading axes may differ."""
        leaves = named(template)
        for name, leaf in leaves.items():
            if name not in arrays or arrays[name].shape[skip_stored:] != leaf.shape[skip:]:
                raise self._store.refusal(f"is of another model or kernel: it lacks '{name}'")
        return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in leaves])

    def _fill_draws(self, empty: Block, arrays: dict[str, np.ndarray]) -> Block:
        """The format does not require the usual fields."""
        shape = next(iter(arrays.values())).shape[:2]
        unknown = np.full(shape, np.nan, jax.dtypes.canonicalize_dtype(float))
        return self._fill(empty, dict.fromkeys(USUAL_FIELDS, unknown) | arrays, 2, 2)

    def _probe(self) -> Record:
        """Two particles and their potentials. A functional needs all the particles."""
        run = self._run
        count = None if isinstance(run.target, Objective) else 2
        position, cached = (np.asarray(x)[:count] for x in run.ensembles[0].particles[:2])
        # Evaluated as the check will be, so that both round alike. A simulator may fail by chance.
        potential = np.asarray(loops.potential(run.target, position))
        potential = np.where(np.isfinite(potential), potential, cached)
        info = {"after_warmup": run.progress.warmed_up is not None}
        return Record(info, {"position": position, "potential": potential})

    def _check_probe(self, probe: Record, noise: float) -> None:
        target, before = self._run.target, probe.arrays["potential"]
        after = np.asarray(loops.potential(target, probe.arrays["position"]))
        allowed = np.nan_to_num(rounding(target, before) + 6 * noise)
        if not np.allclose(after, before, rtol=0, atol=allowed):
            raise self._store.refusal(
                f"is of another model, simulator or data: the {target.value_name} at two stored "
                f"points was {before[:2]}, and is now {after[:2]}",
                "Undo the edit, or give `checkpoint` another path.",
            )

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self, may_evaluate: bool = True) -> None:
        """Write the state, and the draws and failures that are new."""
        run, progress, saved = self._run, self._run.progress, self._saved
        if not progress.ensembles or (saved is not None and progress.ensembles is saved.ensembles):
            return
        added = {"identity": Record(self._identity, {})} if saved is None else {}
        # Far from the posterior, an edit can hide in a huge potential. So it is probed again.
        is_warm = progress.warmed_up is not None
        if saved is None or (may_evaluate and self._probed_after_warmup != is_warm):
            added["probe"] = self._probe()
        began = time.monotonic()
        added["state"] = self._state(progress)
        cleared = list(added)
        first = saved.num_draws if saved is not None and saved.edition == progress.edition else 0
        if not first:
            cleared.append("draws")
        if progress.num_draws > first:
            added["draws"] = Record(None, named(progress.draws_from(first)))
        if snapshots := progress.history[len(saved.history) if saved else 0 :]:
            added["history"] = Record(None, history.join(snapshots)._asdict())
        same_stage = saved and saved.paid and progress.paid and saved.paid[0] is progress.paid[0]
        kept = len(saved.paid) if saved and same_stage else 0
        if not kept:
            cleared.append("paid")
        paid = [Record(n, {"position": x, "potential": v}) for x, v, n in progress.paid[kept:]]
        if failures := run.failures.kept[self._num_failures :]:
            arrays: dict[str, np.ndarray] = {}
            added["failures"] = Record(_encode(failures, arrays), arrays)
        # If Ctrl-C comes during the write, it is unknown which draws the file has.
        self._saved = saved and saved._replace(edition=-1, paid=())
        self._num_failures += len(failures)
        self._store.write([*added.items(), *(("paid", record) for record in paid)], cleared)
        self._saved = progress._replace(blocks=())
        if "probe" in added:
            self._probed_after_warmup = is_warm
        longest = _SIMULATOR_WAIT if run.target.simulators else _LONGEST_WAIT
        self._due = time.monotonic() + min(_WORK_PER_WRITE * (time.monotonic() - began), longest)

    def _state(self, progress: Progress) -> Record:
        ensembles = jax.tree.map(lambda *parts: np.stack(parts), *progress.ensembles)
        info = {
            **{name: getattr(progress, name) for name in _COUNTERS},
            "warmed_up": progress.warmed_up and progress.warmed_up._asdict(),
            "plan": progress.plan._asdict(),
            "num_chains": self._run.num_chains,
            "num_failures": self._run.failures.count,
        }
        return Record(info, named({"ensembles": ensembles, "objectives": progress.objectives}))


def _atlas(arrays: dict[str, np.ndarray]) -> Atlas | None:
    """The first ensemble's, if it has one."""
    found = {name.split("/")[-1]: x[0] for name, x in arrays.items() if "/atlas/" in name}
    if not found:
        return None
    if "factor" in found:
        return Whitened(**found)
    return Modes(**found) if "means" in found else Straightened(Transport(**found))


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """As JSON, in which {"__array__": name} stands for one of `arrays`."""
    if isinstance(value, np.ndarray | np.generic):
        arrays[name := str(len(arrays))] = np.asarray(value)
        return {"__array__": name}
    if isinstance(value, dict):
        return {str(key): _encode(part, arrays) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_encode(part, arrays) for part in value]
    return value if isinstance(value, int | str | None) else repr(value)


def _decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, dict) and "__array__" in value:
        return arrays[value["__array__"]][()]
    if isinstance(value, dict):
        return {key: _decode(part, arrays) for key, part in value.items()}
    return [_decode(part, arrays) for part in value] if isinstance(value, list) else value
