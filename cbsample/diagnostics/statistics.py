"""ArviZ's ESS, R-hats and Monte Carlo error, for many quantities at once.

The definitions are those of Vehtari et al. (2021) and Margossian et al. (2024), and the tests
hold them equal to ArviZ's. ArviZ loops over quantities in Python, which takes longer than
drawing the samples does. All arrays here are (quantity, chain, draw).
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.special import ndtri

MIN_DRAWS = 8
_BLOCK_SIZE = 2**17  # values at a time, to stay in the cache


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


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    """Normal quantiles of the ranks. Ties, which every rejection makes, share their mean rank."""
    flat = draws.reshape(len(draws), -1)
    size = flat.shape[1]
    order = (np.argsort(flat, axis=1) + size * np.arange(len(flat))[:, None]).ravel()
    ordered = flat.ravel()[order]
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    is_first[::size] = True
    firsts = np.flatnonzero(is_first)
    counts = np.diff(firsts, append=ordered.size)
    by_half_rank = ndtri((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4))
    scores = np.empty(ordered.size)
    scores[order] = np.repeat(by_half_rank[2 * (firsts % size) + counts - 1], counts)
    return scores.reshape(draws.shape)


def _rhat(draws: np.ndarray) -> np.ndarray:
    within = draws.var(axis=2, ddof=1).mean(axis=1)
    return np.sqrt(1 - 1 / draws.shape[2] + draws.mean(axis=2).var(axis=1, ddof=1) / within)


def _nested_rhat(draws: np.ndarray, ensemble_of_chain: np.ndarray) -> np.ndarray:
    groups = [draws[:, ensemble_of_chain == e] for e in np.unique(ensemble_of_chain)]
    if len(groups) == 1:
        return np.full(len(draws), np.nan)
    means = [group.mean(axis=2) for group in groups]
    within = [
        mean.var(axis=1, ddof=1) + group.var(axis=2, ddof=1).mean(axis=1)
        for mean, group in zip(means, groups, strict=True)
    ]
    between = np.var([mean.mean(axis=1) for mean in means], axis=0, ddof=1)
    return np.sqrt(1 + between / np.mean(within, axis=0))


def _ess(draws: np.ndarray) -> np.ndarray:
    """The effective sample size, by Geyer's initial monotone sequence."""
    _, num_chains, length = draws.shape
    means = draws.mean(axis=2, keepdims=True)
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(draws - means, padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = fft.irfft(power, padded)[:, :length] / length
    variance = covariance[:, :1] + means.var(axis=1, ddof=1)
    correlation = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / variance
    correlation[:, 0] = 1

    num_pairs = (length - 1) // 2
    even = correlation[:, : 2 * num_pairs : 2]
    pairs = even + correlation[:, 1 : 2 * num_pairs : 2]
    rows = np.arange(len(draws))
    stop = np.minimum(np.cumprod(pairs > 0, axis=1).sum(axis=1), num_pairs - 1)
    summed = np.sum(
        np.minimum.accumulate(pairs, axis=1), 1, where=np.arange(num_pairs) < stop[:, None]
    )
    last = np.where(pairs[rows, stop] >= 0, even[rows, stop], np.maximum(even[rows, stop], 0))
    total = num_chains * length
    ess = total / np.maximum(2 * summed - 1 + last, 1 / np.log10(total))
    return np.where(variance[:, 0] == 0, total, ess)


def _joint_ess(halves: np.ndarray, num_ensembles: int) -> np.ndarray:
    """For particles that interact: the ESS that goes with the error of the ensembles' means."""
    means = halves.reshape(len(halves), 2 * num_ensembles, -1, halves.shape[2]).mean(axis=2)
    gain = halves.var(axis=(1, 2)) / means.var(axis=(1, 2))
    return np.fmin(_ess(halves), gain * _ess(means))


def _drift(*scores: np.ndarray) -> np.ndarray:
    """The largest mean change from the first halves to the second, and its error over chains."""
    first, second = np.split(np.mean(scores, axis=3), 2, axis=2)
    size = np.abs(np.mean(second - first, axis=2))
    variance = np.var(second - first, axis=2) / np.float64(first.shape[2] - 1)
    return np.stack([size, np.sqrt(variance)])[:, size.argmax(axis=0), np.arange(size.shape[1])]


def _block_statistics(
    draws: np.ndarray, ensemble_of_chain: np.ndarray, interacting: bool
) -> Statistics:
    ess = partial(_joint_ess, num_ensembles=ensemble_of_chain[-1] + 1) if interacting else _ess
    halves = _split(draws)
    scores = _normal_scores(halves)
    folded = _normal_scores(np.abs(halves - np.median(halves, axis=(1, 2), keepdims=True)))
    tails = np.quantile(draws, [0.05, 0.95], axis=(1, 2), keepdims=True)
    ensemble_of_half = np.tile(ensemble_of_chain, 2)
    squares = (draws - draws.mean(axis=(1, 2), keepdims=True)) ** 2
    squares /= squares.mean(axis=(1, 2), keepdims=True)
    kurtosis = np.mean(squares**2, axis=(1, 2))
    drift, drift_error = _drift(scores, folded)
    return Statistics(
        bulk_ess=ess(scores),
        tail_ess=np.minimum(*(ess((halves <= tail).astype(float)) for tail in tails)),
        rhat=np.fmax(_rhat(scores), _rhat(folded)),
        nested_rhat=np.fmax(*(_nested_rhat(x, ensemble_of_half) for x in (scores, folded))),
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
    rows = max(1, _BLOCK_SIZE // draws[0].size)
    with np.errstate(all="ignore"):
        blocks = [
            _block_statistics(
                np.ascontiguousarray(draws[i : i + rows], float), ensemble_of_chain, interacting
            )
            for i in range(0, len(draws), rows)
        ]
    return Statistics(*map(np.concatenate, zip(*blocks, strict=True)))
