"""Gradient-free samplers, each run to ESS 2,000: `(simulator, seed, cap) -> Result`.

pocoMC and nautilus have their defaults, and their ESS is that of their weights. emcee and zeus are
set up as their manuals advise, and are charged for the burn-in that suits them best in hindsight.
"""

import logging
import sys
import time
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from benchmarks import peer_shortcuts
from benchmarks.samplers import min_ess

TARGET_ESS = 2000
PROGRESS_CALLS = 25_000  # some runs take hours
MANY_DIMENSIONS = 40


class Result(NamedTuple):
    rows: np.ndarray  # equally weighted
    calls: int
    complete: bool = True  # False if the cap on calls came first


class Capped(Exception):
    pass


class Counted:
    def __init__(self, log_likelihood, cap=np.inf):
        self.log_likelihood, self.calls, self.cap = log_likelihood, 0, cap

    def __call__(self, x):
        if self.calls >= self.cap:
            raise Capped
        self.calls += 1
        if self.calls % PROGRESS_CALLS == 0:
            print(f"{time.strftime('%X')} {self.calls:,} calls", file=sys.stderr)
        with np.errstate(all="ignore"):
            value = self.log_likelihood(x)
        return -np.inf if np.isnan(value) else float(value)


def resample(rows, weights, seed):
    return np.random.default_rng(seed).choice(rows, 100_000, p=weights / weights.sum())


def run_pocomc(simulator, seed, cap):
    import pocomc

    if len(simulator.priors) > MANY_DIMENSIONS:
        peer_shortcuts.speed_up_pocomc()
    counted = Counted(simulator.log_likelihood, cap)
    prior = pocomc.Prior([p.scipy for p in simulator.priors.values()])
    sampler = pocomc.Sampler(prior, counted, random_state=seed)
    try:
        sampler.run(n_total=TARGET_ESS, n_evidence=0, progress=False)
    except Capped:
        return Result(sampler.particles.get("x", -1), counted.calls, False)
    return Result(resample(*sampler.posterior()[:2], seed), counted.calls)


def run_nautilus(simulator, seed, cap):
    import nautilus

    if len(simulator.priors) > MANY_DIMENSIONS:
        peer_shortcuts.speed_up_nautilus()
    counted, priors = Counted(simulator.log_likelihood), nautilus.Prior()
    for name, prior in simulator.priors.items():
        priors.add_parameter(name, prior.scipy)
    batched = partial(np.apply_along_axis, counted, 1)  # so that the priors are batched too
    sampler = nautilus.Sampler(priors, batched, pass_dict=False, vectorized=True, seed=seed)
    complete = sampler.run(n_eff=TARGET_ESS, n_like_max=cap)
    rows, log_weights, _ = sampler.posterior()
    return Result(resample(rows, np.exp(log_weights), seed), counted.calls, complete)


def run_walkers(make_sampler, walkers_per_dimension, simulator, seed, cap):
    """Walkers start about the best optimum of four, and move on the log of what is positive."""
    np.random.seed(seed)
    counted = Counted(simulator.log_likelihood)
    priors = [prior.scipy for prior in simulator.priors.values()]
    positive = np.array([prior.support()[0] == 0 for prior in priors])

    def constrain(z):
        return np.where(positive, np.exp(np.where(positive, z, 0)), z)

    def log_posterior(rows):
        x = constrain(rows)
        log_prior = sum(p.logpdf(column) for p, column in zip(priors, x.T, strict=True))
        return log_prior + rows[:, positive].sum(axis=1) + [counted(row) for row in x]

    starts = np.column_stack([prior.rvs(100) for prior in priors])
    starts[:, positive] = np.log(starts[:, positive])
    optima = [
        minimize(lambda z: -log_posterior(z[None])[0], start, options={"maxiter": 60})
        for start in starts[np.argsort(-log_posterior(starts))[:4]]
    ]
    best = min(optima, key=lambda found: np.nan_to_num(found.fun, nan=np.inf)).x
    size = max(16, walkers_per_dimension * len(priors))
    sampler = make_sampler(size, len(priors), log_posterior)
    state, steps = best + 1e-3 * np.random.randn(size, len(priors)), 100
    while True:
        sampler.run_mcmc(state, steps, progress=False)
        path = constrain(sampler.get_chain()).swapaxes(0, 1)
        kept = [path[:, int(share * path.shape[1]) :] for share in (0.05, 0.1, 0.25, 0.5)]
        ess, draws = max(((min_ess({"x": x})[0], x) for x in kept), key=lambda pair: pair[0])
        if ess >= TARGET_ESS or counted.calls >= cap:
            return Result(draws.reshape(-1, len(priors)), counted.calls, ess >= TARGET_ESS)
        state, steps = sampler.get_chain()[-1], max(10, path.shape[1] // 20)


def run_emcee(*arguments):
    import emcee

    return run_walkers(lambda *given: emcee.EnsembleSampler(*given, vectorize=True), 4, *arguments)


def run_zeus(*arguments):
    import zeus

    def make(*given):
        sampler = zeus.EnsembleSampler(*given, vectorize=True, verbose=False)
        logging.disable(logging.WARNING)
        return sampler

    return run_walkers(make, 4, *arguments)


PEERS = {"pocoMC": run_pocomc, "nautilus": run_nautilus, "emcee": run_emcee, "zeus": run_zeus}
