"""`cbsample.diagnose`: each kind of problem is found, and right runs pass."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from cbsample import CBS, MFLD, ConvergenceWarning, diagnose
from cbsample.diagnostics import bias, history
from cbsample.diagnostics.convergence import assess, start_is_harmless
from cbsample.diagnostics.report import Concern, Report
from cbsample.diagnostics.statistics import statistics
from tests.helpers import KEY, Z_LIMIT, Y, driver, fit, model, stock

TWO_ENSEMBLES = np.arange(256) // 128
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def kinds(found):
    return {problem.kind for problem in found.problems}


def many_short_chains():
    return np.random.default_rng(0).normal(size=(256, 200, 3))


def test_a_default_run_is_ok_and_its_report_is_the_stopping_rule(kernel):
    mcmc = fit(kernel(model), Y)
    report = diagnose(mcmc)
    assert report.ok
    assert report.problems == mcmc.problems == report.notes == []
    assert report.statistics["mu"].bulk_ess >= 2000
    assert str(report).startswith("OK")
    assert str(diagnose(pickle.loads(pickle.dumps(mcmc)))) == str(report)


def test_the_warning_has_the_problems_of_the_report():
    with pytest.warns(ConvergenceWarning) as caught:
        mcmc = fit(CBS(model), Y, max_evaluations=20_000, target_ess=100_000, num_chains=16)
    report = diagnose(mcmc)
    assert not report.ok
    assert kinds(report) == {"ess", "stopped"}
    assert all(problem.evidence in str(caught[0].message) for problem in report.problems)
    assert str(caught[0].message).count("Raise `max_evaluations`") == 1
    assert "needs about" in report.problems[0].evidence
    assert report.problems[1].site in ("mu", "rate", "twice")
    assert "max_evaluations" in report.problems[1].remedy


def test_stock_runs():
    mcmc = stock(MFLD(model), num_chains=4, chain_method="vectorized")
    mcmc.warmup(KEY, Y)
    with pytest.raises(ValueError, match="only warmed up"):
        diagnose(mcmc)
    mcmc.run(KEY, Y)
    report = diagnose(mcmc)
    assert report.ok
    assert "modes are unchecked" in report.notes[0]

    mcmc._states["diverging"] = np.asarray(mcmc._states["z"]["rate"] < 0.7)
    (problem,) = diagnose(mcmc).problems
    assert (problem.kind, problem.site) == ("divergences", "rate")
    assert "'rate' is low" in problem.evidence


def test_stock_ensembles_in_different_modes_and_cut_short():
    kernel = CBS(potential_fn=lambda x: (jnp.abs(x) - 50) ** 2, find_modes=False)
    mcmc = stock(kernel, num_chains=2, chain_method=jax.vmap, num_warmup=2, num_samples=300)
    with pytest.warns(ConvergenceWarning):
        mcmc.run(KEY, init_params=np.array([50.0, -50.0]))
        jax.block_until_ready(mcmc.last_state)
    report = diagnose(mcmc)
    assert {"unsettled", "ensembles"} <= kinds(report)
    assert {problem.site for problem in report.problems} == {"z"}
    assert report.notes == []


def test_a_short_warmup_passes_only_if_its_start_left_no_mark():
    report = diagnose(fit(MFLD(model), Y, num_warmup=8, num_samples=2000))
    assert report.ok
    assert "before the tuning had settled" in report.notes[0]
    draws = many_short_chains()
    assert start_is_harmless(draws)
    draws[:, 0, 1] = 12
    assert assess(draws, TWO_ENSEMBLES, None).problems == []
    assert not start_is_harmless(draws)


def test_a_collapsed_ensemble():
    mcmc = fit(CBS(model), Y)
    mcmc._report, position = None, mcmc.last_state.ensemble.particles.position
    assert diagnose(mcmc).ok
    position[1, :, 1] = 0.5 * position[1, :, 0] + 3
    assert kinds(diagnose(mcmc)) == {"collapse"}
    position[0, :, 0] = 2
    assert diagnose(mcmc).problems[0].site == "mu"


def test_dropped_sites_and_old_draws_do_not_pass_for_checked():
    mcmc = driver(CBS(model))
    mcmc.run(KEY, Y, extra_fields=("~z.rate",))
    assert "['rate'] were dropped" in diagnose(mcmc).notes[0]
    mcmc.warmup(KEY, Y + 50)
    with pytest.raises(ValueError, match="only warmed up"):
        diagnose(mcmc)
    with pytest.raises(ValueError, match="drops every site"):
        mcmc.run(KEY, Y, extra_fields=("~z.rate", "~z.mu", "~z.twice"))


def test_what_is_not_a_run_is_refused():
    with pytest.raises(ValueError, match=r"Call `mcmc\.run"):
        diagnose(driver(CBS(model)))
    with pytest.raises(TypeError, match=r"got a NUTS.*from_numpyro"):
        diagnose(stock(numpyro.infer.NUTS(model)))


def test_many_short_chains_pass_when_they_agree():
    draws = signal.lfilter([1], [1, -0.6], many_short_chains(), axis=1)[:, 20:]
    found = assess(draws, TWO_ENSEMBLES, None)
    assert found.problems == []
    assert found.statistics.rhat.min() > 1.01


@pytest.mark.parametrize(
    ("kind", "where", "change"),
    [
        ("ensembles", np.s_[128:, :], lambda x: x + 0.3),
        ("drift", np.s_[:, 100:], lambda x: x + 0.3),
        ("drift", np.s_[:, 100:], lambda x: x * 1.4),
    ],
)
def test_faults_that_ordinary_rhat_misses(kind, where, change):
    draws = many_short_chains()
    draws[*where, 1] = change(draws[*where, 1])
    (problem,) = assess({"b": draws}, TWO_ENSEMBLES, None).problems
    assert (problem.kind, problem.site) == (kind, "b")
    assert "'b[1]'" in problem.evidence


def test_one_stuck_particle_among_many():
    draws = many_short_chains()
    draws[7] = 0, 0, 30
    (problem,) = assess({"b": draws}, TWO_ENSEMBLES, None).problems
    assert problem.kind == "stuck"
    assert "Chain 7" in problem.evidence
    assert "'b[2]'" in problem.evidence


def test_the_monte_carlo_error_allows_for_noise_that_particles_share():
    rng, count = np.random.default_rng(0), 400
    shared = np.repeat(rng.normal(size=(count, 2, 500)), 8, axis=1)
    draws = rng.normal(size=(count, 16, 500)) + shared
    errors = draws.mean(axis=(1, 2)) / draws.std(axis=(1, 2))
    valid, naive = (
        np.std(errors / statistics(draws, np.arange(16) // 8, interacting).mean_error)
        for interacting in (True, False)
    )
    assert abs(valid - 1) < Z_LIMIT / (2 * count) ** 0.5 < naive - 1


@given(generators, st.floats(-2, 2), st.floats(0.5, 2))
def test_gradients_give_the_exact_bias_on_a_gaussian(rng, shift, stretch):
    factor = (np.eye(3) + np.tril(rng.normal(size=(3, 3)), -1)) * 10.0 ** rng.uniform(-3, 3, (3, 1))
    sd = np.linalg.norm(factor, axis=1)
    position = shift * sd + stretch * rng.normal(size=(200, 3)) @ factor.T
    mean, spread = bias.from_gradients(position, np.linalg.solve(factor @ factor.T, position.T).T)
    np.testing.assert_allclose(mean.value, position.mean(axis=0) / sd, atol=1e-5)
    np.testing.assert_allclose(spread.value, position.std(axis=0) / sd - 1, atol=1e-5)


@pytest.mark.parametrize("shape", [(4000, 5), (512, 200)])
def test_exact_draws_of_a_skewed_target_show_no_bias_and_shifted_ones_do(shape):
    exact = np.log(np.random.default_rng(0).gamma(3, size=shape))
    for position, is_biased in ((exact, False), (exact + 0.3, True)):
        mean, sd = bias.from_gradients(position, np.exp(position) - 3)
        assert (max(mean.excess(0.15).max(), sd.excess(0.18).max()) > 1) == is_biased


def test_importance_weights_recover_a_shift():
    position = np.random.default_rng(0).normal(0.4, 1.3, size=(8000, 2))
    weights, k = bias.importance_weights(position, np.sum(position**2, axis=1) / 2)
    mean, sd = bias.reweighted(position, weights)
    error = Z_LIMIT * np.sqrt(np.mean(weights**2) / len(weights))
    np.testing.assert_allclose([mean.value, sd.value], [[0.4] * 2, [0.3] * 2], atol=error)
    assert k < 0.5


def skewed(shape):
    numpyro.sample("x", dist.Gamma(shape, shape))
    numpyro.deterministic("constant", 0.3)


def test_unadjusted_cbs_is_flagged_only_where_it_is_biased():
    assert diagnose(fit(CBS(skewed, adjust=False), 200.0)).ok
    report = diagnose(fit(CBS(skewed, adjust=False), 1.0))
    assert [(problem.kind, problem.site) for problem in report.problems] == [("bias", "x")]
    assert report.bias.sd["x"] > 0.3


def test_too_large_an_unadjusted_step():
    def run(step_size):
        mcmc = driver(MFLD(potential_fn=lambda x: x**2 / 2, adjust=False, step_size=step_size))
        mcmc.run(KEY, init_params=0.0)
        return diagnose(mcmc), mcmc.get_samples().std()

    (small, _), (large, sd) = run(0.1), run(1.2)
    assert small.ok
    assert kinds(large) == {"bias"}
    assert large.bias.sd["z"] == pytest.approx(sd - 1, abs=0.03)  # it uses some of the draws
    assert large.bias.ksd > 3 * small.bias.ksd


def test_site_names_stay_text_in_a_notebook():
    name = "<script>$a_b$</script>"
    found = assess({name: many_short_chains()[..., 0]}, TWO_ENSEMBLES, None).statistics
    html = Report("a run", [Concern("ess", name, name, name)], [name], {name: found})._repr_html_()
    assert "<script>" not in html
    assert html.count("&lt;script&gt;$a_b$") == 4
    assert "mathjax_ignore" in html


def test_the_history_of_an_ensemble_that_grew_keeps_its_first_particles():
    def snapshots(iteration, size):
        one = np.ones(1)
        return history.Snapshots(iteration * one, np.ones((1, size, 2)), one, one, one, 0 * one)

    (found,) = history.by_ensemble([snapshots(0, 16), snapshots(1, 64)])
    assert found.position.shape == (2, 16, 2)
