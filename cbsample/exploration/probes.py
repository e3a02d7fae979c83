"""Where to look for modes: over the prior's range, at growing scales, and about those known."""

from dataclasses import dataclass

import jax
import numpy as np
from scipy.special import expit

from cbsample.compiling import compiled
from cbsample.exploration.peaks import Peak
from cbsample.keys import EXAMPLE_KEY, new_key
from cbsample.targets.problem import Problem
from cbsample.targets.program import Program

_PRIOR_BATCH = 256


@compiled
def draw_points(draw: Program, seed: int) -> jax.Array:
    return draw.map(jax.random.split(new_key(seed), _PRIOR_BATCH))


@dataclass
class Range:
    """What is known of where the posterior may lie, before any evaluation."""

    prior: Program | None  # a key gives a flat point
    is_flat: np.ndarray  # for each coordinate, whether its prior is improper or unknown
    is_bounded: np.ndarray  # whether it is the logit of a value in an interval
    is_delicate: bool  # whether an absurd point could hang or crash the potential

    @classmethod
    def of(cls, problem: Problem) -> Range:
        model, layout, prior = problem.model, problem.target.layout, None
        is_flat, is_bounded = np.ones(layout.size, bool), np.zeros(layout.size, bool)
        if model is not None:
            if model.latent_shapes.keys() - model.improper:
                prior = Program.trace(model.draw_prior, EXAMPLE_KEY)
            for name, entries in layout.unflatten(np.arange(layout.size)).items():
                is_flat[entries], is_bounded[entries] = (
                    name in model.improper,
                    name in model.bounded,
                )
        structure = problem.target.program.structure
        is_delicate = structure.calls_host or structure.loops_freely
        return cls(prior, is_flat, is_bounded, is_delicate)

    def unbent(self, points: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Linear in the bounded values themselves, and tangent to the logits at `origin`."""
        if not self.is_bounded.any():
            return points
        share = expit(origin)
        linear = origin + (expit(points) - share) / (share * (1 - share))
        return np.where(self.is_bounded, linear, points)

    def _from_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        if self.prior is None:
            return np.zeros((count, self.is_flat.size))
        seeds = rng.integers(2**31, size=-(-count // _PRIOR_BATCH)).tolist()
        return np.concatenate([draw_points(self.prior, seed) for seed in seeds], dtype=float)[
            :count
        ]

    def draw(
        self, rng: np.random.Generator, count: int, peaks: list[Peak], is_focused: bool
    ) -> np.ndarray:
        shape = count, self.is_flat.size

        def scales(low: float, high: float) -> np.ndarray:
            return np.exp(rng.uniform(np.log(low), np.log(high), (count, 1)))

        noise, from_prior = rng.normal(size=shape), self._from_prior(rng, count)
        widest = 16 if self.is_delicate else 200
        growing = noise * scales(1, widest)
        broad = np.where(self.is_flat, growing, from_prior)
        if not peaks:
            return broad

        # Other modes tend to be about as far out as the known ones.
        own = rng.integers(len(peaks), size=count)
        position = np.array([peak.position for peak in peaks])[own]
        distance = np.sqrt(np.mean(position**2, axis=1, keepdims=True))
        if self.is_delicate:  # one coordinate's large unit must not spill into another
            distance = np.minimum(distance, np.abs(position) + 4)
        as_far = noise * distance * scales(0.7, 1.8)
        at_origin = np.array([peak.rise(0 * position[:1])[0] < 4 * shape[1] for peak in peaks])
        as_far = np.where(at_origin[own, None], broad, as_far)
        spread = np.empty(shape)
        for index, peak in enumerate(peaks):
            spread[own == index] = noise[own == index] @ peak.factor.T
        around = position + spread * scales(2, widest / 4)
        # Many models cannot tell a sign.
        signs = np.where(rng.random(shape) < rng.uniform(0, 1.3, (count, 1)), -1, 1)
        mirrored = signs * (position + spread)

        shares = [0.35, 0.47, 0.15, 0.03] if self.is_flat.any() else [0.55, 0.25, 0.15, 0.05]
        if is_focused and self.is_flat.any():  # on small basins, which a wrong scale cannot hit
            shares = [0.1, 0.85, 0.05, 0]
        kind = rng.choice(4, (count, 1), p=shares)
        points = np.choose(kind, [broad, as_far, around, mirrored])
        if self.is_delicate:
            low, high = np.nanquantile(np.vstack([broad, position]), [0, 1], axis=0)
            points = np.where(self.is_flat, points, np.clip(points, low, high))
        return points
