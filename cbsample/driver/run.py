"""One run of independent ensembles, advanced in short compiled chunks from the host."""

import time
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from cbsample.driver import loops
from cbsample.kernels.ensemble import Ensemble, Trouble
from cbsample.kernels.state import EnsembleState, chain_fields, raise_if_fatal
from cbsample.methods.base import Method
from cbsample.particles import PyTree
from cbsample.targets.target import Target

UNLIMITED = 2**31 - 2**24  # evaluations; the ensembles count in int32
MAX_STARTS = 4  # for an ensemble that keeps ending in a mode without mass
_CHUNK_SECONDS = 0.2
_NEGLIGIBLE_LOG_MASS = 4.0


def _chunk_lengths() -> Iterator[int]:
    """Steps per call, timed to keep the progress bar and Ctrl-C responsive at little cost."""
    length = 8
    while True:
        began = time.perf_counter()
        yield length
        room = _CHUNK_SECONDS / max(time.perf_counter() - began, 1e-6)
        length = int(np.clip(length * min(room, 32), 1, loops.MAX_CHUNK))


class Run:
    """The ensembles, each with `num_chains` reported particles, and the draws that they gave."""

    def __init__(
        self,
        method: Method,
        target: Target,
        keys: list[Array],
        num_chains: int,
        bar: tqdm,
    ) -> None:
        self.method, self.target, self.keys = method, target, keys
        self.num_chains, self.bar = num_chains, bar
        self.ensembles: list[Ensemble] = []
        self.inherited = 0  # evaluations that earlier calls made
        self.objectives: list[np.ndarray] = []  # of the first ensemble's warm-up steps
        self.thinning = 1
        self.num_draws = 0
        self._fields: tuple[str, ...] = ()
        self._dropped: set[str] = set()
        self._blocks: list[dict[str, Any]] = []
        self._lengths = _chunk_lengths()

    @property
    def num_evaluations(self) -> int:
        return sum(int(ensemble.num_evaluations) for ensemble in self.ensembles)

    @property
    def num_particles(self) -> int:
        return len(self.ensembles[0].particles.position)

    @property
    def trouble(self) -> Trouble:
        return Trouble(int(np.bitwise_or.reduce([int(e.trouble) for e in self.ensembles])))

    @property
    def iterations(self) -> list[int]:
        return [int(ensemble.iteration) for ensemble in self.ensembles]

    @property
    def ensemble_of_chain(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.ensembles)), self.num_chains)

    def resume(self, stacked: Ensemble, num_particles: int) -> bool:
        """Take over stored ensembles, unless they were tuned for another posterior."""
        if stacked.particles.position.shape[1:] != (num_particles, self.target.layout.size):
            return False
        self.ensembles = [
            loops.check_data(self.method, self.target, jax.tree.map(itemgetter(index), stacked))
            for index in range(len(self.keys))
        ]
        if self.trouble & (Trouble.NEW_DATA | Trouble.NO_START):
            return False
        self.inherited = int(np.sum(stacked.num_evaluations))
        return True

    def warm_up(self, budget: int) -> None:
        """Tune each ensemble until it settles, or uses up its `num_warmup` or its budget."""
        share = budget // len(self.ensembles)
        for length in _chunk_lengths():
            results = [
                loops.warm_up(key, self.method, self.target, ensemble, length, share)
                for key, ensemble in zip(self.keys, self.ensembles, strict=True)
            ]
            before = self.iterations[0]
            self.ensembles = [ensemble for ensemble, *_ in results]
            self.objectives.append(np.asarray(results[0][1])[: self.iterations[0] - before])
            raise_if_fatal(self.trouble)
            self.bar.update(max(self.iterations) - self.bar.n)
            if all(finished for *_, finished in results):
                return

    def _find_lost(self) -> np.ndarray:
        """The ensembles that settled in a mode with next to no mass, compared with another's."""
        masses = np.array([loops.log_mass(self.method, ensemble) for ensemble in self.ensembles])
        settled = np.array([ensemble.warmup.settled for ensemble in self.ensembles])
        margin = _NEGLIGIBLE_LOG_MASS + self.target.layout.size**0.5  # the estimates are noisy
        most = np.max(masses, where=settled, initial=-np.inf)
        return np.flatnonzero(settled & (masses < most - margin))

    def restart_lost(self, begin: Callable[[int, int], Ensemble], budget: int) -> None:
        """Warm up `begin(index, attempt)` in each lost ensemble's place. It inherits the cost."""
        for attempt in range(1, MAX_STARTS):
            lost = self._find_lost()
            if not lost.size or 2 * self.num_evaluations > budget:
                return
            if 0 in lost:
                self.objectives = []
            for index in lost:
                new = begin(index, attempt)
                cost = np.asarray(new.num_evaluations) + np.asarray(
                    self.ensembles[index].num_evaluations
                )
                self.ensembles[index] = new._replace(num_evaluations=jax.device_put(cost))
            self.warm_up(budget)

    def _advance(self, index: int, num_draws: int, thinning: int) -> tuple[dict[str, Any], Array]:
        arguments = self.keys[index], self.method, self.target, self.ensembles[index]
        self.ensembles[index], block, count = loops.draw(
            *arguments, num_draws, thinning, self.num_chains
        )
        return block, count

    def _affordable_steps(self, budget: int) -> int:
        moving = self.num_particles if self.method.interacting else self.num_chains
        cost = sum(int(loops.max_cost(self.method, e)) for e in self.ensembles) * moving
        return (min(budget, UNLIMITED) - self.num_evaluations) // cost

    def skip_to(self, iteration: int, budget: int) -> None:
        """Take frozen steps without keeping them, for the rest of a warm-up of fixed length."""
        for index in range(len(self.ensembles)):
            for length in _chunk_lengths():
                remaining = iteration - self.iterations[index]
                num_steps = min(length, remaining, self._affordable_steps(budget))
                if num_steps <= 0:
                    break
                jax.block_until_ready(self._advance(index, 1, num_steps))
                self.bar.update(min(self.iterations) - self.bar.n)

    def begin_sampling(self, fields: tuple[str, ...], dropped: set[str], thinning: int) -> None:
        """Collect `fields` from now on, without the `dropped` sites."""
        self._fields, self._dropped, self.thinning = fields, dropped, thinning
        self.bar.set_description_str("sample", refresh=False)
        self.bar.unit = "draw"
        self.bar.reset()

    def _wanted(self, block: dict[str, Any]) -> dict[str, Any]:
        kept = {name: block[name] for name in self._fields}
        if self._dropped:
            kept["z"] = {name: x for name, x in kept["z"].items() if name not in self._dropped}
        return kept

    def draw_to(self, num_draws: int, budget: int) -> bool:
        """Draw until each chain has `num_draws`. False if the budget ended first."""
        self.bar.total = num_draws
        while self.num_draws < num_draws:
            affordable = self._affordable_steps(budget) // self.thinning
            if affordable <= 0 and self.num_draws:
                return False
            length = next(self._lengths) // self.thinning
            wanted = max(1, min(length, num_draws - self.num_draws, affordable))
            results = [self._advance(i, wanted, self.thinning) for i in range(len(self.ensembles))]
            count = int(results[0][1])
            raise_if_fatal(self.trouble)

            def join(*parts: Array, count: int = count) -> np.ndarray:
                return np.concatenate([np.asarray(p)[:count].swapaxes(0, 1) for p in parts])

            kept = [self._wanted(block) for block, _ in results]
            self._blocks.append(jax.tree.map(join, *kept))
            self.num_draws += count
            self.bar.update(self.num_draws - self.bar.n)
        return True

    def draws(self) -> dict[str, Any]:
        """Every collected field, as (chain, draw, ...) on the host."""
        if len(self._blocks) > 1:
            self._blocks = [jax.tree.map(lambda *parts: np.concatenate(parts, 1), *self._blocks)]
        return self._blocks[0]

    def final_particles(self) -> PyTree:
        """Every particle of every ensemble, constrained: (ensemble, particle, ...)."""
        each = [loops.constrain(self.target, ensemble.particles) for ensemble in self.ensembles]
        return jax.tree.map(lambda *parts: np.stack(parts), *each)

    def thin(self) -> None:
        """Keep every second draw, from now on too."""
        first = (self.num_draws + 1) % 2
        self._blocks = [jax.tree.map(lambda leaf: leaf[:, first::2].copy(), self.draws())]
        self.num_draws -= self.num_draws // 2
        self.thinning *= 2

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
