"""One run of several independent ensembles, steered from the host between compiled chunks."""

import warnings
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from cbsample.diagnostics.history import Snapshots
from cbsample.driver import loops
from cbsample.driver.pace import chunk_lengths, for_each
from cbsample.driver.progress import Block, Progress, join
from cbsample.errors import ConvergenceWarning
from cbsample.kernels.ensemble import Ensemble, Trouble, succeed
from cbsample.kernels.state import EnsembleState, chain_fields, describe, raise_if_fatal
from cbsample.methods.base import Method
from cbsample.methods.charted import matching
from cbsample.simulators.failures import FailureLog
from cbsample.simulators.simulator import watching
from cbsample.targets.target import Target

UNLIMITED = 2**31 - 2**24  # evaluations; the ensembles count in int32
MAX_STARTS = 4  # for an ensemble that keeps ending in a mode without mass
_NEGLIGIBLE_LOG_MASS = 4.0
_SUSPICIOUS_FAILURES = 16  # in a row


class OutOfTime(Exception):
    """The wall-clock limit has passed."""


class Collected(NamedTuple):
    fields: tuple[str, ...]
    dropped: tuple[str, ...]  # sites

    def of(self, block: dict[str, Any]) -> dict[str, Any]:
        kept = {name: block[name] for name in self.fields}
        if self.dropped:
            kept["z"] = {name: x for name, x in kept["z"].items() if name not in self.dropped}
        return kept


class Run:
    """The ensembles, each with `num_chains` reported particles, and the draws that they gave."""

    def __init__(
        self,
        method: Method,
        target: Target,
        keys: list[Array],
        num_chains: int,
        thinning: int,
        collected: Collected,
        bar: tqdm,
        clock: Callable[[], float],
        max_seconds: float,
    ) -> None:
        self.plain_method, self.target, self.keys = method, target, keys
        self.num_chains, self.collected, self.bar = num_chains, collected, bar
        self.first_thinning, self.progress = thinning, Progress([], thinning)
        self.superseded: Progress | None = None  # when its draws were dropped for a new warm-up
        self.inherited = 0  # evaluations that earlier calls made
        self.failures = FailureLog()
        self.after_chunk: Callable[[], None] = lambda: None
        self._clock, self.max_seconds = clock, max_seconds
        self._lengths = chunk_lengths(target, clock)
        self._has_told_of_noise = False

    @property
    def ensembles(self) -> list[Ensemble]:
        return self.progress.ensembles

    @property
    def method(self) -> Method:
        return matching(self.plain_method, self.ensembles[:1])

    @property
    def num_evaluations(self) -> int:
        return sum(int(ensemble.num_evaluations) for ensemble in self.ensembles)

    @property
    def num_particles(self) -> int:
        return len(self.ensembles[0].particles.position)

    @property
    def trouble(self) -> Trouble:
        return _trouble(self.ensembles)

    @property
    def iterations(self) -> list[int]:
        return [int(ensemble.iteration) for ensemble in self.ensembles]

    @property
    def is_warming_up(self) -> bool:
        return any(
            not np.asarray(e.warmup.settled) and int(e.iteration) < int(e.num_warmup)
            for e in self.ensembles
        )

    @property
    def ensemble_of_chain(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.ensembles)), self.num_chains)

    def update(self, **changes: Any) -> None:
        self.progress = self.progress._replace(**changes)

    def commit(self, ensembles: list[Ensemble], **changes: Any) -> None:
        """Take in a chunk's work."""
        trouble = _trouble(ensembles)
        raise_if_fatal(trouble)
        self._raise_if_out_of_service(ensembles[0])
        self.update(ensembles=ensembles, **changes)
        self.after_chunk()
        if Trouble.NOISY in trouble and not self._has_told_of_noise:  # the end may be days away
            self._has_told_of_noise = True
            warnings.warn(describe(Trouble.NOISY), ConvergenceWarning, stacklevel=1)

    def _raise_if_out_of_service(self, ensemble: Ensemble) -> None:
        """An outage would spend the budget on steps that cannot move, and store them as draws."""
        if all(s.failures_in_a_row < _SUSPICIOUS_FAILURES for s in self.target.simulators):
            return
        latest = FailureLog()
        with watching(self.target.simulators, latest):
            again = loops.potential(self.target, np.asarray(ensemble.particles.position)[:2])
            if not np.isfinite(again).any():
                raise RuntimeError(
                    "The simulator has stopped working, also at points where it worked before. "
                    "Mend it and run again: the draws so far and any checkpoint are kept. "
                    + "".join(map(str, latest.kept[:1]))
                )

    @property
    def is_late(self) -> bool:
        return self._clock() > self.max_seconds

    def check_time(self) -> None:
        if self.is_late:
            raise OutOfTime

    def _each(self, loop: Callable, *arguments: Any) -> list[Any]:
        self.check_time()
        method = self.method
        return for_each(
            lambda i: loop(self.keys[i], method, self.target, self.ensembles[i], *arguments),
            len(self.keys),
            self.target,
        )

    def resume(self, stacked: Ensemble, num_particles: int) -> bool:
        """Take over stored ensembles, unless they were tuned for another posterior."""
        _, size, dimension = stacked.particles.position.shape
        if size < num_particles or dimension != self.target.layout.size:  # a chart may add some
            return False
        if (stacked.health is None) == bool(self.target.simulators):
            return False
        count = 2 if self.target.simulators else None
        each = [jax.tree.map(itemgetter(i), stacked) for i in range(len(self.keys))]
        method = matching(self.plain_method, each[0].warmup)
        ensembles = [loops.check_data(method, self.target, ensemble, count) for ensemble in each]
        if _trouble(ensembles) & (Trouble.NEW_DATA | Trouble.NO_START):
            return False
        has_scouted = Trouble.UNSCOUTED not in _trouble(ensembles)
        self.progress = Progress(ensembles, self.first_thinning, has_scouted=has_scouted)
        self.inherited = int(np.sum(stacked.num_evaluations))
        return True

    def warm_up(self, budget: int, pause: int) -> bool:
        """Tune each ensemble until it settles, or uses up its `num_warmup` or its budget.

        False if some ensemble only stopped because it had reached the iteration `pause`.
        """
        share = min(budget, UNLIMITED) // len(self.ensembles)
        for length in chunk_lengths(self.target, self._clock) if self.is_warming_up else ():
            tuned = self._each(loops.warm_up, length, pause, share)
            ensembles, objectives, *_, finished = zip(*tuned, strict=True)
            new = np.asarray(objectives[0])[: int(ensembles[0].iteration) - self.iterations[0]]
            self.commit(
                list(ensembles),
                objectives=np.append(self.progress.objectives, new),
                history=(*self.progress.history, *_snapshots(tuned)),
            )
            self.bar.update(max(self.iterations) - self.bar.n)
            if all(done or n >= pause for done, n in zip(finished, self.iterations, strict=True)):
                return all(finished)
        return True

    def _find_lost(self) -> tuple[np.ndarray, Ensemble]:
        """The ensembles that settled in a mode with next to no mass, and the one with the most."""
        masses = np.array([loops.log_mass(self.method, ensemble) for ensemble in self.ensembles])
        settled = np.array([ensemble.warmup.settled for ensemble in self.ensembles])
        margin = _NEGLIGIBLE_LOG_MASS + self.target.layout.size**0.5  # the estimates are noisy
        best = int(np.argmax(np.where(settled, masses, -np.inf)))
        return np.flatnonzero(settled & (masses < masses[best] - margin)), self.ensembles[best]

    def restart_lost(self, begin: Callable[[int, int, Array], Ensemble], budget: int) -> bool:
        """Put `begin(index, attempt, start)` in each lost ensemble's place, if there is any."""
        (lost, best), ensembles = self._find_lost(), list(self.ensembles)
        attempt = self.progress.attempt + 1
        if not lost.size or attempt >= MAX_STARTS or 2 * self.num_evaluations > budget:
            return False
        for index in lost:
            new = begin(index, attempt, best.particles.position)
            ensembles[index] = succeed(ensembles[index], new)
        objectives = self.progress.objectives[: 0 if 0 in lost else None]
        self.commit(ensembles, attempt=attempt, objectives=objectives)
        return True

    def _affordable_steps(self, budget: int) -> int:
        moving = self.num_particles if self.method.interacting else self.num_chains
        cost = sum(int(loops.max_cost(self.method, e)) for e in self.ensembles) * moving
        return (min(budget, UNLIMITED) - self.num_evaluations) // cost

    def skip_to(self, iteration: int, budget: int) -> None:
        """Take frozen steps without keeping them, for the rest of a warm-up of fixed length."""
        for length in chunk_lengths(self.target, self._clock):
            # Those that are behind catch up first, so that the result ignores the chunks' lengths.
            behind = min(self.iterations)
            goal = min(n for n in [*self.iterations, max(iteration, behind + 1)] if n > behind)
            num_steps = min(length, goal - behind, self._affordable_steps(budget))
            if behind >= iteration or num_steps <= 0:
                return

            def skip(*arguments: Any, behind: int = behind, steps: int = num_steps) -> Ensemble:
                if int(arguments[-1].iteration) > behind:
                    return arguments[-1]
                return loops.draw(*arguments, 1, steps, self.num_chains)[0]

            self.commit(self._each(skip))
            self.bar.update(min(self.iterations) - self.bar.n)

    def draw_to(self, num_draws: int, budget: int) -> bool:
        """Draw until each chain has `num_draws`. False if the budget ended first."""
        self.bar.total, thinning = num_draws, self.progress.thinning
        while (drawn := self.progress.num_draws) < num_draws:
            affordable = self._affordable_steps(budget) // thinning
            if affordable <= 0 and drawn:
                return False
            wanted = max(1, min(next(self._lengths) // thinning, num_draws - drawn, affordable))
            ensembles, blocks, counts = zip(
                *self._each(loops.draw, wanted, thinning, self.num_chains), strict=True
            )
            count = int(counts[0])
            blocks = (*self.progress.blocks, self._by_chain(blocks, count))
            self.commit(list(ensembles), blocks=blocks, num_draws=drawn + count)
            self.bar.update(drawn + count - self.bar.n)
        return True

    def _by_chain(self, blocks: tuple[dict[str, Any], ...], count: int) -> Block:
        def stack(*parts: Array) -> np.ndarray:
            return np.concatenate([np.asarray(part)[:count].swapaxes(0, 1) for part in parts])

        return jax.tree.map(stack, *map(self.collected.of, blocks))

    def no_draws(self, ensemble: Ensemble) -> Block:
        """An empty block, with the shapes of this ensemble's draws."""
        shapes = jax.eval_shape(lambda e: loops.report(self.target, e, self.num_chains), ensemble)
        empty = jax.tree.map(lambda leaf: np.zeros((0, *leaf.shape), leaf.dtype), shapes)
        return self._by_chain((empty,) * len(self.keys), 0)

    def draws(self) -> Block:
        blocks = self.reported.blocks
        if self.reported is not self.progress:
            return join(blocks)
        if len(blocks) != 1:
            self.update(blocks=(join(blocks) if blocks else self.no_draws(self.ensembles[0]),))
        return self.progress.blocks[0]

    @property
    def reported(self) -> Progress:
        """Slow draws are better than none, should the run stop before it has new ones."""
        return self.superseded if self.superseded and not self.progress.num_draws else self.progress

    def state(self, rng_key: Array) -> EnsembleState:
        """The state in NumPyro's form: all chains on one axis, and the ensembles stacked."""
        ensembles = jax.tree.map(np.asarray, self.ensembles)
        chains = [
            chain_fields(ensemble, self.num_chains)
            | {"z": self.target.layout.unflatten(ensemble.particles.position[: self.num_chains])}
            for ensemble in ensembles
        ]
        return EnsembleState(
            **jax.tree.map(lambda *parts: np.concatenate(parts), *chains),
            rng_key=rng_key,
            ensemble=jax.tree.map(lambda *parts: np.stack(parts), *ensembles),
        )


def _snapshots(each: list[loops.Tuned]) -> Iterator[Snapshots]:
    for number, tuned in enumerate(each):
        if count := int(tuned.num_snapshots):
            yield tuned.snapshots.take(np.arange(count))._replace(ensemble=np.full(count, number))


def _trouble(ensembles: list[Ensemble]) -> Trouble:
    return Trouble(int(np.bitwise_or.reduce([int(e.trouble) for e in ensembles])))
