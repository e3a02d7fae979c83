"""Which coefficients of a `Transport` are fitted, and in which coordinates they start."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from cbsample.dynamics.transport import Transport
from cbsample.exploration.oracle import Oracle
from cbsample.exploration.quadratic import fit_quadratic

_MOST_COEFFICIENTS = 1500  # a fit takes their number cubed
_FEW_LEADERS = 3
_FOR_SIMULATORS = 6, 2000  # leaders and coefficients of a sparse map, since calls cost more
_TRIES = 3  # from random frames, since a fit can end in a local minimum


@dataclass(frozen=True)
class Family:
    dimension: int
    num_leaders: int
    is_dense: bool  # otherwise a coordinate depends on the leaders alone, and on no square

    @cached_property
    def _masks(self) -> Transport:
        rows, columns = np.ogrid[: self.dimension, : self.dimension]
        earlier = np.arange(self.num_leaders) < rows
        powers = np.hstack([earlier, earlier & self.is_dense])
        return Transport(
            centre=np.ones(self.dimension, bool),
            mixer=(self.is_dense | (columns < self.num_leaders)) & (columns != rows),
            unmixer=np.zeros((self.dimension, self.dimension), bool),
            bend=(np.tril_indices(self.num_leaders)[0] < rows) & self.is_dense,
            log_scale=powers,
            offset=powers,
            shape=np.ones((self.dimension, 4), bool),
        )

    @cached_property
    def is_nonlinear(self) -> np.ndarray:
        kinds = [name in ("bend", "log_scale", "offset") for name in Transport._fields]
        return np.repeat(kinds, [mask.sum() for mask in self._masks])

    @cached_property
    def is_tail(self) -> np.ndarray:
        """Whether each coefficient is a skew or a weight of tails."""
        columns = np.nonzero(self._masks.shape)[1]
        return np.append(np.zeros(self.size - len(columns), bool), columns >= 2)

    @property
    def size(self) -> int:
        return self.is_nonlinear.size

    def coefficients(self, log_scale: np.ndarray) -> np.ndarray:
        """Of the map that does nothing but this."""
        parts = Transport(*map(np.zeros, map(np.shape, self._masks)))._replace(log_scale=log_scale)
        return np.concatenate([part[mask] for part, mask in zip(parts, self._masks, strict=True)])

    def transport(self, coefficients: Array | np.ndarray) -> Transport:
        """Zeros give the identity. The `unmixer` is left out."""
        parts = jnp.split(coefficients, np.cumsum([mask.sum() for mask in self._masks])[:-1])
        filled = Transport(
            *(
                jnp.zeros(mask.shape).at[np.nonzero(mask)].set(part)
                for mask, part in zip(self._masks, parts, strict=True)
            )
        )
        return filled._replace(mixer=filled.mixer + np.eye(self.dimension))


class Frame(NamedTuple):
    """Linear coordinates in which the particles are white, with the leaders first."""

    mean: np.ndarray
    factor: np.ndarray
    log_scale: np.ndarray  # a first guess at the transport's

    def whiten(self, position: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.factor, (position - self.mean).T).T

    def colour(self, white: np.ndarray) -> np.ndarray:
        return self.mean + white @ self.factor.T

    def roughness(self, position: np.ndarray, potential: np.ndarray) -> float:
        """The spread of the potential that this first guess leaves unexplained."""
        white, count = self.whiten(position), self.log_scale.shape[1] // 2
        log_sd = np.clip(white[:, :count], -4, 4) @ self.log_scale[:, :count].T
        energy = np.sum((white * np.exp(-log_sd)) ** 2 / 2 + log_sd, axis=1)
        return np.ptp(np.quantile(potential - energy, [0.2, 0.8]))

    def absorb(self, transport: Transport) -> Transport:
        """The same map, from the positions themselves."""
        found = jax.tree.map(lambda leaf: np.asarray(leaf, float), transport)
        unmixer = self.factor @ np.linalg.inv(found.mixer)
        mixer = found.mixer @ np.linalg.inv(self.factor)
        return found._replace(centre=self.colour(found.centre), mixer=mixer, unmixer=unmixer)


def _regress(values: np.ndarray, terms: np.ndarray, leaders: np.ndarray) -> tuple:
    """Gaussian regression whose log sd is linear in the leaders, by Fisher scoring."""
    levels = np.column_stack([np.ones(len(values)), leaders])
    log_sd, used = np.zeros(levels.shape[1]), np.ones(levels.shape[1], bool)
    for step in range(16 if leaders.size else 1):
        precision = np.exp(-levels @ log_sd)
        slopes = scipy.linalg.lstsq(terms * precision[:, None], values * precision)[0]
        squares = ((values - terms @ slopes) * precision) ** 2
        change = scipy.linalg.lstsq(levels[:, used], (squares / squares.mean() - 1) / 2)[0]
        log_sd[used] += np.clip(change, -0.3, 0.3)
        log_sd[0] += np.log(squares.mean()) / 2
        if step == 10:  # keep only clear effects
            used[1:] = np.abs(log_sd[1:]) * leaders.std(axis=0) > 2.5 / np.sqrt(len(values))
            log_sd *= used
    return slopes, log_sd


def _gaussian(position: np.ndarray, order: np.ndarray, family: Family, num_leaders: int) -> Frame:
    """Each coordinate given the earlier ones. Its spread may depend on the first `num_leaders`."""
    count, dimension = position.shape
    white, factor = np.zeros((count, dimension)), np.zeros((dimension, dimension))
    mean, log_scale = np.zeros(dimension), np.zeros((dimension, 2 * family.num_leaders))
    for row, column in enumerate(order):
        earlier = row if family.is_dense else min(row, family.num_leaders)
        terms = np.column_stack([np.ones(count), white[:, :earlier]])
        leaders = np.clip(white[:, : min(row, num_leaders)], -4, 4)
        slopes, log_sd = _regress(position[:, column], terms, leaders)
        mean[column], factor[column, :earlier] = slopes[0], slopes[1:]
        factor[column, row], log_scale[row, : leaders.shape[1]] = np.exp(log_sd[0]), log_sd[1:]
        white[:, row] = (position[:, column] - terms @ slopes) / factor[column, row]
    return Frame(mean, factor, log_scale)


def _led_by_sites(
    rng: np.random.Generator,
    oracle: Oracle,
    family: Family,
    position: np.ndarray,
    potential: np.ndarray,
) -> Frame:
    """Small sites lead, as hyperparameters do, and then coordinates that the spread depends on."""
    standard = (position - position.mean(axis=0)) / position.std(axis=0)
    white = _gaussian(position, np.arange(family.dimension), family, 0).whiten(position)
    # Of signs, so that the few particles in a wide mouth do not decide.
    tamed = np.tanh(white)
    products = (tamed @ tamed.T) ** 2
    np.fill_diagonal(products, 0)
    influence = np.sum(standard * (products @ standard), axis=0)
    sizes = [int(np.prod(shape)) for shape in oracle.target.layout.shapes]
    order = np.lexsort([-influence, np.repeat(sizes, sizes)])

    # A coordinate that sets the others' spread goes first, if the potentials bear that out.
    values_and_sizes = [position, np.abs(position - np.median(position, axis=0))]
    ranks = np.argsort(values_and_sizes, axis=1).argsort(axis=1) - (len(position) - 1) / 2
    effects = (ranks[0].T @ ranks[1]) ** 2
    first = np.argmax(effects.sum(axis=1) - np.diag(effects))
    orders = order, np.append(first, order[order != first])
    usual, other = (_gaussian(position, each, family, family.num_leaders) for each in orders)
    is_better = other.roughness(position, potential) < 0.7 * usual.roughness(position, potential)
    return other if is_better else usual


def _led_by_curvature(
    rng: np.random.Generator, oracle: Oracle, family: Family, position: np.ndarray, _: np.ndarray
) -> Frame:
    """A straight line soon leaves a curved ridge, so the potential is steepest along leaders."""
    frame = _gaussian(position, np.arange(family.dimension), family, 0)
    white = 1.5 * rng.normal(size=(4 * family.dimension**2 + 16, family.dimension))
    potential = oracle.potential(frame.colour(white))
    white, potential = white[np.isfinite(potential)], potential[np.isfinite(potential)]
    curvature = fit_quadratic(white, np.sqrt(potential - potential.min()))[0]
    return frame._replace(factor=frame.factor @ np.linalg.eigh(curvature)[1][:, ::-1])


def candidates(oracle: Oracle) -> list[tuple[Family, Callable[..., Frame]]]:
    """The families to try, cheapest first, each with the function that gives its frame."""

    dimension = oracle.dimension

    def largest(counts: range, is_dense: bool, most: int = _MOST_COEFFICIENTS) -> list[Family]:
        families = (Family(dimension, n, is_dense) for n in counts)
        return [family for family in families if family.size <= most][:1]

    if dimension > _MOST_COEFFICIENTS // 8:
        return []
    few = min(_FEW_LEADERS, max(dimension - 1, 1))
    leaders, most = _FOR_SIMULATORS if oracle.target.simulators else (few, _MOST_COEFFICIENTS)
    by_sites = largest(range(few, few - 1, -1), True) or largest(range(leaders, 0, -1), False, most)
    by_curvature = largest(range(min(dimension - 1, 16), min(dimension // 2, few) - 1, -1), True)
    return [
        *((family, _led_by_sites) for family in by_sites),
        *((family, _led_by_curvature) for family in by_curvature * _TRIES if dimension > 1),
    ]
