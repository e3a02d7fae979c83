"""`cbsample.MCMC`: stopping, budgets, reuse of compiled code, and NumPyro's interface."""

import gc
import pickle
import subprocess
import sys
import warnings

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import Predictive

from cbsample import CBS, MFLD, ConvergenceWarning
from cbsample.diagnostics.convergence import assess
from cbsample.targets.program import _Structure
from tests.helpers import KEY, Y, assert_moments, assert_posterior, chains, driver, fit, model

SHIFT = 0.0


def unshift(value, _):
    """A loop body that lives in a module, so JAX would cache its trace."""
    return value - SHIFT, None


def test_defaults_meet_the_stopping_rule_by_arviz(kernel, capsys):
    mcmc = fit(kernel(model), Y)
    assert_posterior(mcmc)
    assert mcmc.problems == []
    converted = az.from_numpyro(mcmc)
    for site in ("mu", "rate", "twice"):
        assert az.ess(converted, method="bulk")[site] >= 2000
        assert az.ess(converted, method="tail", prob=(0.05, 0.95))[site] >= 2000
        assert az.rhat(converted)[site] <= 1.01
    assert chains(mcmc)["mu"].shape == (mcmc.num_chains, mcmc.num_samples)
    assert mcmc.get_particles()["mu"][0] == chains(mcmc)["mu"][0, -1]
    predicted = Predictive(model, mcmc.get_samples())(KEY, Y)
    assert predicted["y"].shape == (mcmc.num_chains * mcmc.num_samples, len(Y))
    mcmc.print_summary()
    assert "rate" in capsys.readouterr().out
    assert_posterior(pickle.loads(pickle.dumps(mcmc)))


def test_explicit_lengths_are_obeyed(kernel):
    mcmc = driver(kernel(model), num_warmup=333, num_samples=3000, num_chains=4, thinning=3)
    mcmc.run(KEY, Y, extra_fields=("i", "~z.twice"))
    steps = mcmc.get_extra_fields(group_by_chain=True)["i"]
    np.testing.assert_array_equal(steps, np.tile(333 + np.arange(3, 3001, 3), (4, 1)))
    assert set(mcmc.get_samples()) == {"mu", "rate"}
    mcmc.num_samples = 4500
    mcmc.run(KEY, Y)
    assert chains(mcmc)["mu"].shape == (4, 1500)


def test_a_budget_that_cuts_an_explicit_warmup_says_so():
    with pytest.warns(ConvergenceWarning, match="short of `num_warmup`"):
        fit(CBS(model), Y, num_warmup=5000, max_evaluations=30_000)


def test_each_resumed_run_has_its_own_budget():
    mcmc = fit(CBS(model), Y, num_samples=500, max_evaluations=20_000)
    for seed in (1, 2):
        mcmc.post_warmup_state = mcmc.last_state
        mcmc.run(jax.random.key(seed), Y)
        assert mcmc.num_samples == 500
    assert mcmc.num_evaluations > 3 * 500 * 16


@pytest.mark.parametrize("limit", [600, 20_000])
def test_a_spent_budget_keeps_the_draws_and_says_what_is_missing(kernel, limit):
    with pytest.warns(ConvergenceWarning, match="Raise `max_evaluations`") as caught:
        mcmc = fit(kernel(model), Y, max_evaluations=limit, target_ess=100_000, num_chains=16)
    assert mcmc.num_evaluations <= limit
    assert len(mcmc.get_samples()["mu"]) > 0
    assert ("settled" if limit == 600 else "The ESS of '") in str(caught[0].message)


def test_warmup_then_run(kernel):
    mcmc = driver(kernel(model))
    mcmc.warmup(KEY, Y)
    warm = mcmc.post_warmup_state.i
    firsts = []
    for seed in (1, 2):
        mcmc.run(jax.random.key(seed), Y, extra_fields=("i",))
        firsts.append(chains(mcmc)["mu"][:, :10])
        np.testing.assert_array_equal(mcmc.get_extra_fields(True)["i"][:, 0], warm + 1)
    assert not np.array_equal(*firsts)
    mcmc.run(KEY, Y + 1000, extra_fields=("i",))  # tuned for other data, so it warms up again
    assert_posterior(mcmc, Y + 1000)


def test_refits_compile_nothing_and_are_never_stale(kernel, compilations, monkeypatch):
    def reads_everything(table, noise, size, column, unused):
        y = np.asarray(table[column]) + SHIFT
        mu = numpyro.sample("mu", dist.Normal(0, 1e3).expand([size]))
        centre = jax.lax.scan(unshift, mu[0], length=1)[0]
        numpyro.sample("mean", dist.Normal(centre, noise), obs=float(np.mean(y)))

    def check(table, noise):
        mcmc.run(KEY, table, noise, 2, column="y", unused=None)
        assert_moments(chains(mcmc)["mu"][..., 0], table["y"].mean() + 2 * SHIFT, noise)

    mcmc, table = driver(kernel(reads_everything)), pd.DataFrame({"y": Y})
    check(table, 1.0)
    assert compilations
    compilations.clear()
    check(table + 5, 0.25)
    table["y"] -= 20
    check(table, 1.0)
    monkeypatch.setattr(sys.modules[__name__], "SHIFT", 7.0)
    mcmc = driver(kernel(reads_everything))
    check(table, 1.0)
    assert compilations == []


def test_refits_keep_no_old_traces(kernel):
    def count_after_refits():
        for seed in range(4):
            mcmc.run(jax.random.key(seed), Y + seed)
        gc.collect()
        return sum(type(each) is _Structure for each in gc.get_objects())

    mcmc = driver(kernel(model))
    assert count_after_refits() >= count_after_refits() > 0


def test_an_array_changed_in_place_is_not_stale(kernel):
    y = Y.astype(np.float32)
    mcmc = fit(kernel(model), y)
    y += 10
    mcmc.run(KEY, y)
    assert_posterior(mcmc, y)


def test_the_progress_bar_shows_and_changes_nothing(capsys):
    quiet, shown = fit(MFLD(model), Y), driver(MFLD(model))
    assert capsys.readouterr().err == ""
    shown.progress_bar = True  # NumPyro turns it off under CI
    shown.run(KEY, Y)
    output = capsys.readouterr().err
    assert "warmup" in output
    assert "sample: 100%" in output
    np.testing.assert_array_equal(chains(quiet)["mu"], chains(shown)["mu"])


def test_slow_chains_are_thinned_evenly():
    slow = MFLD(potential_fn=lambda x: x**2 / 2, adjust=False, step_size=0.005)
    mcmc = driver(slow, target_ess=400)
    mcmc.run(KEY, init_params=0.0, extra_fields=("i",))
    assert mcmc.thinning > 1
    steps = mcmc.get_extra_fields(group_by_chain=True)["i"]
    assert steps.shape[1] == mcmc.num_samples // mcmc.thinning
    assert np.all(np.diff(steps) == mcmc.thinning)
    assert_moments(chains(mcmc), 0, 1)


def test_ensembles_in_different_modes_are_reported(kernel):
    def two_modes(x):
        return -jnp.logaddexp(-((x - 50) ** 2), -((x + 50) ** 2))

    sampler = kernel(potential_fn=two_modes, find_modes=False)
    mcmc = driver(sampler, num_chains=4, max_evaluations=50_000)
    with pytest.warns(ConvergenceWarning, match="ensembles disagree"):
        mcmc.run(KEY, init_params=np.array([50.0, 50.0, -50.0, -50.0]))


def test_an_ensemble_in_a_mode_without_mass_starts_again(kernel, monkeypatch):
    def deep_and_shallow(x):
        return -jnp.logaddexp(-((x - 20) ** 2) / 2, -((x + 20) ** 2) / 2 - 15)

    sampler, modes = kernel(potential_fn=deep_and_shallow, find_modes=False), [20, -20, -20, 20]
    start = sampler.start_ensemble

    def start_at_next_mode(key, method, problem, _, *lengths):
        return start(key, method, problem, jnp.full((1, 1), float(modes.pop(0))), *lengths)

    monkeypatch.setattr(sampler, "start_ensemble", start_at_next_mode)
    mcmc = driver(sampler)
    mcmc.run(KEY, init_params=0.0)
    assert modes == []
    assert_moments(chains(mcmc), 20, 1)


def test_mfld_does_not_trade_a_wide_mode_for_a_deep_one():
    def wide_and_deep():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
        wide, deep = (dist.Normal(centre, 0.1).log_prob(x) for centre in (-1, 1))
        numpyro.factor("modes", jnp.logaddexp(wide, deep - 7))
        numpyro.sample("y", dist.Normal(0, jnp.where(x > 0, 0.02, 1)).expand([10]))

    mcmc = driver(MFLD(wide_and_deep, find_modes=False), max_evaluations=100_000)
    for seed in range(5):
        with warnings.catch_warnings(action="ignore"):
            mcmc.run(jax.random.key(seed))
        assert mcmc.problems or np.all(mcmc.get_samples()["x"] < 0)
        assert np.any(mcmc.get_samples()["x"] < 0)


def test_the_verdict_names_the_quantity_and_ignores_constants():
    draws = {"a": np.zeros((4, 1000)), "b": np.random.default_rng(0).normal(size=(4, 1000, 2, 3))}
    ensembles = np.array([0, 0, 1, 1])
    assert assess(draws, ensembles, 2000).problems == []
    draws["b"][2:, :, 1, 2] += 1
    problems = assess(draws, ensembles, 2000).problems
    assert len(problems) == 3
    assert all("'b[1, 2]'" in problem.evidence and problem.site == "b" for problem in problems)
    assert "No chain has moved" in assess({"a": draws["a"]}, ensembles, 10).problems[0].evidence


def test_a_long_visit_to_a_tail_asks_for_more_draws_but_a_cauchy_does_not():
    rng, ensembles = np.random.default_rng(0), np.arange(16) // 8
    draws = rng.normal(size=(16, 1000))
    assert assess(draws, ensembles, 2000).sd_shortfall < 1
    draws[0, :60] = 7
    assert assess(draws, ensembles, 2000).sd_shortfall > 1
    assert assess(rng.standard_cauchy((16, 1000)), ensembles, 2000).sd_shortfall < 1


@pytest.mark.parametrize(("num_chains", "num_ensembles"), [(1, 1), (3, 3)])
def test_odd_numbers_of_chains(num_chains, num_ensembles):
    mcmc = fit(CBS(model), Y, num_chains=num_chains)
    assert (len(chains(mcmc)["mu"]), mcmc.num_ensembles) == (num_chains, num_ensembles)
    assert_posterior(mcmc)


def test_float32_that_cannot_resolve_the_potential_names_the_fix():
    mcmc = driver(CBS(potential_fn=lambda x: x**2 / 2 + 1e8), max_evaluations=50_000)
    with pytest.warns(ConvergenceWarning, match="enable_x64"):
        mcmc.run(KEY, init_params=0.0)


def test_import_is_light_and_changes_no_setting():
    script = (
        "import sys, jax, numpyro; before = dict(jax.config.values); from cbsample import *;"
        "assert jax.config.values == before;"
        "assert not {'arviz', 'distributed', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
