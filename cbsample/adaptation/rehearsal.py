"""Free steps of the search, on a quadratic fit, for as long as such fits have been predicting well.

The idea of earning steps by rank correlation is from surrogate-assisted CMA-ES.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbsample.adaptation import regression, search
from cbsample.adaptation.regression import Archive
from cbsample.adaptation.search import Search
from cbsample.dynamics.consensus import Consensus
from cbsample.dynamics.metric import matmul
from cbsample.dynamics.surrogate import quadratic_features
from cbsample.particles import Inspect, Outcome, Particles, select

# Far from the posterior the potential is often exponential, so c·log(1 + V/c) is fitted for each c.
_BENDS = 1e3, 1.0, 0.05
_MOST_STEPS = 6
_REACH = 4.0  # in sds of the search that the fit was made for
_TIME_DISCOUNT = 0.5  # a free step is less evidence that the search has arrived


class Forecast(NamedTuple):
    frame: Consensus
    coefficients: Array  # a column for each bend
    lowest: Array
    scale: Array
    skill: Array  # each bend's recent rank correlation with potentials that it had not seen

    def predict(self, position: Array) -> Array:
        bent = matmul(quadratic_features(self.frame.whiten(position)), self.coefficients)
        bends = jnp.array(_BENDS)
        return self.lowest + self.scale * bends * jnp.expm1(bent / bends)


def no_forecast(frame: Consensus) -> Forecast:
    shape = regression.num_quadratic_terms(frame.mean.size), len(_BENDS)
    return Forecast(frame, jnp.zeros(shape), jnp.zeros(()), jnp.zeros(()), jnp.zeros(len(_BENDS)))


def _rank_correlations(predicted: Array, potential: Array) -> Array:
    valid = jnp.isfinite(potential)
    values = jnp.column_stack([potential, predicted])
    signs = jnp.nan_to_num(jnp.sign(values[:, None] - values))
    ranks = jnp.sum(signs * (valid[:, None] & valid)[..., None], axis=1)
    return matmul(ranks[:, 0], ranks[:, 1:]) / (1 + jnp.sum(ranks[:, 0] ** 2))


def update(old: Forecast, archive: Archive, drawn: Particles, frame: Consensus) -> Forecast:
    """Score the old forecast on the points just drawn, and fit a new one to the latest."""
    terms = len(old.coefficients)
    recent = max(3 * len(drawn.position), 5 * terms // 2)
    white, potential = frame.whiten(archive.position[:recent]), archive.potential[:recent]
    valid, lowest = jnp.isfinite(potential), jnp.min(potential)
    scale = jnp.nanmedian(jnp.where(jnp.isinf(drawn.potential), jnp.nan, drawn.potential)) - lowest
    excess = (potential - lowest) / scale
    weights = jnp.where(valid, regression.nearness(white) / (1 + (excess / 3) ** 2), 0)
    bends = jnp.array(_BENDS)
    coefficients = regression.fit(
        quadratic_features(white), bends * jnp.log1p(excess[:, None] / bends), weights
    )
    skill = (old.skill + _rank_correlations(old.predict(drawn.position), drawn.potential)) / 2
    usable = (jnp.sum(valid) >= terms) & (scale > 0) & jnp.all(jnp.isfinite(coefficients))
    # A fit knows nothing of where the simulator fails, and would lead the search there.
    usable &= jnp.mean(jnp.isinf(drawn.potential) & (drawn.outcome != Outcome.SKIPPED)) < 0.1
    return Forecast(frame, coefficients, lowest, scale, jnp.where(usable, skill, 0))


def rehearse(
    key: Array, inspect: Inspect, particles: Particles, found: Search, forecast: Forecast
) -> Search:
    bend, skill = jnp.argmax(forecast.skill), jnp.clip(jnp.max(forecast.skill), 0, 0.99)
    earned = jnp.clip(jnp.round(2 * (lax.rsqrt(1 - skill**2) - 1.2)), 0, _MOST_STEPS)

    def guess(position: Array) -> Particles:
        predicted = forecast.predict(position)[:, bend]
        valid = jnp.isfinite(inspect(position).prior) & jnp.isfinite(predicted)
        return Particles(position, jnp.where(valid, predicted, jnp.inf))

    # Free points may as well be many, since that makes a step larger and less noisy.
    rows = jnp.arange(2 * len(particles.position)) // 2
    stand_ins = Particles(particles.position, particles.potential).take(rows)

    def step(carry: tuple[Array, Search]) -> tuple[Array, Search]:
        remaining, old = carry
        new = search.step(jax.random.fold_in(key, remaining), guess, stand_ins, old)[1]
        time = old.now.time + _TIME_DISCOUNT * (new.now.time - old.now.time)
        new = new._replace(now=new.now._replace(time=time), steady_since=old.steady_since)
        # Down a slope the steps grow geometrically, and would soon leave the fitted points.
        axes = forecast.frame.whiten(forecast.frame.mean + new.factor.T)
        reach = jnp.sum(axes**2) + jnp.sum(forecast.frame.whiten(new.now.mean[None]) ** 2)
        return select(reach < len(axes) + _REACH**2, (remaining - 1, new), (0 * remaining, old))

    start = jnp.where(found.arrived, 0, earned).astype(int), found
    return lax.while_loop(lambda carry: carry[0] > 0, step, start)[1]
