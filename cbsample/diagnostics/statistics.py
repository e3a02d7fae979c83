"""ArviZ's ESS, R-hats and Monte Carlo error, for many quantities at once.

The definitions are those of Vehtari et al. (2021) and Margossian et al. (2024), and the tests
hold them equal to ArviZ's. ArviZ loops over quantities in Python, which takes longer than
drawing the samples does. All arrays here are (quantity, chain, draw).
"""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.special import ndtri

from cbsample.threads import side_by_side

MIN_DRAWS = 8
_BLOCK_SIZE = 2**17  # values at a time, to stay in the cache
_DIRECT_LAGS = 12, 40


class Statistics(NamedTuple):
    bulk_ess: np.ndarray
    tail_ess: np.ndarray
    rhat: np.ndarray
    nested_rhat: np.ndarray  # across ensembles
    sd_error: np.ndarray  # the Monte Carlo error of the sd, over the sd
    kurtosis: np.ndarray
    mean_error: np.ndarray  # the Monte Carlo error of the mean, over the sd
    drift: np.ndarray  # between the chains' halves, in the ranks' mean or spread
    drift_error: np.ndarray


def _split(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[2] // 2
    return np.concatenate([draws[:, :, :half], draws[:, :, -half:]], axis=1)


@lru_cache(2)
def _scores_by_half_rank(size: int) -> np.ndarray:
    lower = ndtri((np.arange(size) / 2 + 5 / 8) / (size + 1 / 4))
    return np.append(lower, -lower[-2::-1])


def _scores(ordered: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Normal quantiles of sorted rows' ranks, each at its flat place.

    Ties, which every rejection makes, share their mean rank.
    """
    size, flat = ordered.shape[1], ordered.ravel()
    is_first = np.append(True, flat[1:] != flat[:-1])
    is_first[::size] = True
    firsts = np.flatnonzero(is_first)
    counts = np.diff(firsts, append=flat.size)
    half_ranks = 2 * (firsts - firsts // size * size) + counts - 1
    scores = np.empty(flat.size)
    scores[places.ravel()] = np.repeat(_scores_by_half_rank(size)[half_ranks], counts)
    return scores


def _normal_scores(halves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the draws, and of their distances from the median."""
    flat = halves.reshape(len(halves), -1)
    starts, middle = flat.shape[1] * np.arange(len(flat))[:, None], flat.shape[1] // 2
    places = np.argsort(flat, axis=1) + starts
    ordered = flat.ravel()[places]
    # The distances are two sorted runs, which a stable sort only has to merge.
    outward = np.append(np.arange(middle)[::-1], np.arange(middle, 2 * middle))
    median = ordered[:, middle - 1 : middle + 1].mean(axis=1, keepdims=True)
    distances = np.abs(ordered - median)
    merged = outward[np.argsort(np.take(distances, outward, 1), axis=1, kind="stable")] + starts
    folded = _scores(distances.ravel()[merged], places.ravel()[merged])
    return _scores(ordered, places).reshape(halves.shape), folded.reshape(halves.shape)


class _Chains(NamedTuple):
    """Each chain's mean and variance, as (quantity, chain)."""

    means: np.ndarray
    variances: np.ndarray
    length: int

    @classmethod
    def of(cls, scores: np.ndarray) -> _Chains:
        means, length = np.einsum("qcd->qc", scores) / scores.shape[2], scores.shape[2]
        centred = scores - means[..., None]
        return cls(means, np.vecdot(centred, centred) / (length - 1), length)


def _rhat(chains: _Chains) -> np.ndarray:
    between, within = chains.means.var(axis=1, ddof=1), chains.variances.mean(axis=1)
    return np.sqrt(1 - 1 / chains.length + between / within)


def _nested_rhat(chains: _Chains, ensemble_of_chain: np.ndarray) -> np.ndarray:
    groups = [ensemble_of_chain == e for e in np.unique(ensemble_of_chain)]
    if len(groups) == 1:
        return np.full(len(chains.means), np.nan)
    within = [
        chains.means[:, own].var(axis=1, ddof=1) + chains.variances[:, own].mean(axis=1)
        for own in groups
    ]
    between = np.var([chains.means[:, own].mean(axis=1) for own in groups], axis=0, ddof=1)
    return np.sqrt(1 + between / np.mean(within, axis=0))


def _autocovariance(draws: np.ndarray, means: np.ndarray, num_lags: int) -> np.ndarray:
    """The mean over the chains, at the first lags."""
    count, num_chains, length = draws.shape
    if num_lags > _DIRECT_LAGS[-1]:
        padded = fft.next_fast_len(2 * length, real=True)
        spectrum = fft.rfft(draws - means, padded)
        power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
        return fft.irfft(power, padded)[:, :num_lags] / length
    apart = np.zeros((count, num_chains, length + num_lags))
    np.subtract(draws, means, out=apart[..., :length])
    apart = apart.reshape(count, -1)
    shifted = sliding_window_view(apart, apart.shape[1] - num_lags + 1, axis=1)
    return np.einsum("qlt,qt->ql", shifted, shifted[:, 0]) / (num_chains * length)


def _ess(draws: np.ndarray, tries: tuple[int, ...] = _DIRECT_LAGS) -> np.ndarray:
    """The effective sample size, by Geyer's initial monotone sequence.

    That mostly ends within a few lags, so it `tries` so many before it transforms the chains.
    """
    _, num_chains, length = draws.shape
    num_pairs = min(length - 1, tries[0] if tries else length) // 2
    means = np.einsum("qcd->qc", draws)[..., None] / length
    covariance = _autocovariance(draws, means, 2 * num_pairs)
    variance = covariance[:, :1] + means.var(axis=1, ddof=1)
    correlation = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / variance
    correlation[:, 0] = 1

    even = correlation[:, ::2]
    pairs = even + correlation[:, 1::2]
    rows, positive = np.arange(len(draws)), np.cumprod(pairs > 0, axis=1).sum(axis=1)
    stop = np.minimum(positive, num_pairs - 1)
    summed = np.sum(
        np.minimum.accumulate(pairs, axis=1), 1, where=np.arange(num_pairs) < stop[:, None]
    )
    last = np.where(pairs[rows, stop] >= 0, even[rows, stop], np.maximum(even[rows, stop], 0))
    total = num_chains * length
    ess = total / np.maximum(2 * summed - 1 + last, 1 / np.log10(total))
    if num_pairs < (length - 1) // 2 and (goes_on := positive == num_pairs).any():
        ess[goes_on] = _ess(draws[goes_on], tries[1:])
    return np.where(variance[:, 0] == 0, total, ess)


def _joint_ess(halves: np.ndarray, num_ensembles: int) -> np.ndarray:
    """For particles that interact: the ESS that goes with the error of the ensembles' means."""
    means = halves.reshape(len(halves), 2 * num_ensembles, -1, halves.shape[2]).mean(axis=2)
    gain = halves.var(axis=(1, 2)) / means.var(axis=(1, 2))
    return np.fmin(_ess(halves), gain * _ess(means))


def _drift(*scores: _Chains) -> np.ndarray:
    """The largest mean change from the first halves to the second, and its error over chains."""
    first, second = np.split(np.array([each.means for each in scores]), 2, axis=2)
    size = np.abs(np.mean(second - first, axis=2))
    variance = np.var(second - first, axis=2) / np.float64(first.shape[2] - 1)
    return np.stack([size, np.sqrt(variance)])[:, size.argmax(axis=0), np.arange(size.shape[1])]


def _block_statistics(
    draws: np.ndarray, ensemble_of_chain: np.ndarray, interacting: bool
) -> Statistics:
    ess = partial(_joint_ess, num_ensembles=ensemble_of_chain[-1] + 1) if interacting else _ess
    halves = _split(draws)
    scores, folded = _normal_scores(halves)
    both = _Chains.of(scores), _Chains.of(folded)
    ordered = np.sort(draws.reshape(len(draws), -1))  # sorting first is quicker than selecting
    tails = np.quantile(ordered, [0.05, 0.95], axis=1, overwrite_input=True)[..., None, None]
    ensemble_of_half = np.tile(ensemble_of_chain, 2)
    squares = (draws - draws.mean(axis=(1, 2), keepdims=True)) ** 2
    squares /= squares.mean(axis=(1, 2), keepdims=True)
    kurtosis = np.mean(squares**2, axis=(1, 2))
    drift, drift_error = _drift(*both)
    return Statistics(
        bulk_ess=ess(scores),
        tail_ess=np.minimum(*(ess((halves <= tail).astype(float)) for tail in tails)),
        rhat=np.fmax(*map(_rhat, both)),
        nested_rhat=np.fmax(*(_nested_rhat(x, ensemble_of_half) for x in both)),
        sd_error=np.sqrt((kurtosis - 1) / ess(_split(squares))) / 2,
        kurtosis=kurtosis,
        mean_error=ess(halves) ** -0.5,
        drift=drift,
        drift_error=drift_error,
    )


def statistics(
    draws: np.ndarray, ensemble_of_chain: np.ndarray, interacting: bool = False
) -> Statistics:
    """Each quantity's statistics. The R-hats of a constant quantity are NaN."""

    def of_block(block: np.ndarray) -> Statistics:
        with np.errstate(all="ignore"):
            values = np.ascontiguousarray(block, float)
            return _block_statistics(values, ensemble_of_chain, interacting)

    count = min(-(-draws.size // _BLOCK_SIZE), len(draws))
    blocks = side_by_side(of_block, np.array_split(draws, count))
    return Statistics(*map(np.concatenate, zip(*blocks, strict=True)))
