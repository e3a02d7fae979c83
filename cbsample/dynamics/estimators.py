"""The full, SGD and SVRG estimators of the drift (Suzuki, Wu and Nitanda, section 2.2).

They serve any target with `evaluate`, `draw_batch` and `evaluate_batch`: a functional or a model.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.particles import Evaluate, Particles, select, when
from cbsample.targets.target import mark_invalid

KINDS = "full", "sgd", "svrg"
_OVERDUE = 2**30


class Anchor(NamedTuple):
    """Particles evaluated on all the data. SGD only keeps them to notice when the data change."""

    particles: Particles
    age: Array  # in steps, for each particle

    @classmethod
    def at(cls, particles: Particles) -> Anchor:
        return cls(particles, jnp.zeros(len(particles.position), jnp.int32))

    def expired(self) -> Anchor:
        return self._replace(age=jnp.full_like(self.age, _OVERDUE))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Estimator:
    kind: str = field(metadata={"static": True})
    period: int = _OVERDUE  # m, the steps between anchors

    @property
    def is_noisy(self) -> bool:
        return self.kind != "full"

    @property
    def cost(self) -> int:
        """Evaluations for one estimate."""
        return 2 if self.kind == "svrg" else 1

    def renew(self, target: Any, particles: Particles, anchor: Anchor) -> tuple[Particles, Anchor]:
        """Call before each step. If a new anchor is due, it and the drift are exact here."""

        def move_anchor(_: tuple) -> tuple[Particles, Anchor]:
            exact = target.evaluate(particles.position)
            valid = jnp.isfinite(exact.potential)
            return select(valid, exact, particles), Anchor.at(
                select(valid, exact, anchor.particles)
            )

        if self.is_noisy:
            particles, anchor = when(anchor.age[0] >= self.period, move_anchor, (particles, anchor))
        return particles, anchor._replace(age=jnp.minimum(anchor.age + 1, _OVERDUE))

    def on_new_batch(self, key: Array, target: Any, anchor: Anchor) -> Evaluate:
        """An unbiased estimate of the potential and the drift, as a function of the positions."""
        if not self.is_noisy:
            return target.evaluate
        batch = target.draw_batch(key, len(anchor.age))
        on_batch = partial(target.evaluate_batch, batch=batch)
        if self.kind == "sgd":
            return on_batch
        exact, rough = anchor.particles, on_batch(anchor.particles.position)

        def corrected(position: Array) -> Particles:
            here = on_batch(position)
            potential = (here.potential - rough.potential) + exact.potential
            gradient = (here.gradient - rough.gradient) + exact.gradient
            return mark_invalid(Particles(position, potential, gradient))

        return corrected
