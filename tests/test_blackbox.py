"""`blackbox` as a function, and under the samplers."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS, Predictive

from cbsample import CBS, KSDMFLD, MFLD, ConvergenceWarning, blackbox
from cbsample.particles import Outcome
from cbsample.targets.starts import find_starts
from tests.helpers import KEY, chains, driver, fit, stock
from tests.simulated import LOWEST, assert_posterior, assert_same_draws, model, solve


def fails_if(condition):
    def simulator(x):
        if condition(x):
            raise ArithmeticError("no convergence")
        return solve(x)

    return simulator


def test_arguments_and_outputs_are_pytrees_of_plain_numpy():
    seen = []

    def function(point, times, method, *, order):
        seen.append((type(point["a"]), point["a"].dtype, point["b"].dtype, method, order))
        return {"path": point["a"][0] * times**order, "total": (point["a"].sum(), point["b"])}

    box = blackbox(function, {"path": 3, "total": [(), ()]})

    def call(a, b):
        return box({"a": a, "b": b}, np.arange(3.0), "stiff", order=2)

    a, b = jnp.arange(8.0).reshape(4, 2), jnp.arange(5.0)
    with pytest.raises(ValueError, match="Give `blackbox` the output's `shape`"):
        call(a[0], b[0])  # a tuple for a list
    box = blackbox(function, {"path": 3, "total": ((), ())})
    found = jax.jit(jax.vmap(jax.vmap(call, (None, 0)), (0, None)))(a, b)
    np.testing.assert_array_equal(found["path"][:, 0], a[:, :1] * np.array([0, 1, 4]))
    np.testing.assert_array_equal(found["total"][1], np.tile(b, (4, 1)))
    assert box.num_calls == 20
    assert set(seen) == {(np.ndarray, np.dtype(float), np.dtype(float), "stiff", 2)}


def test_a_function_may_reuse_its_output_array():
    buffer = np.zeros(1)
    box = blackbox(lambda x: np.multiply(x, 2, out=buffer), 1)
    np.testing.assert_array_equal(jax.vmap(box)(jnp.arange(4.0))[:, 0], [0, 2, 4, 6])


def test_arguments_that_would_change_on_the_way_are_refused():
    box = blackbox(lambda x: 0.0)
    with pytest.raises(ValueError, match="overflow int32"):
        box(np.array([1_700_000_000_000]))
    with pytest.raises(TypeError, match=r"cannot take a set.*functools\.partial"):
        box({1, 2})


@pytest.mark.parametrize("cause", ["exception", "nan"])
def test_a_vectorized_failure_affects_its_own_rows(cause):
    batches = []

    def function(x):
        batches.append(len(x))
        if np.any(x == 5):
            return np.nan if cause == "nan" else 1 / 0
        return np.where(x == 2, np.nan, -x)

    box = blackbox(function, vectorized=True)
    found = jax.vmap(box)(jnp.arange(8.0))
    np.testing.assert_array_equal(found, [0, -1, np.nan, -3, -4, np.nan, -6, -7])
    assert batches[0] == 8
    assert [(f.cause, f.args[0].item()) for f in box.failures] == [("nan", 2), (cause, 5)]


def halve_until_small(x):
    return jax.lax.while_loop(lambda x: ~(x < 0.1), lambda x: x / 2, x)


def inside_scan(box, x):
    return jax.lax.scan(lambda total, _: (total + jnp.nan_to_num(box(x)), None), 0.0, length=2)[0]


@pytest.mark.parametrize(
    ("potential", "calls"),
    [
        (lambda box, x: box(x) + jnp.where(x < 0, jnp.inf, 0), [1, 3]),
        (lambda box, x: jnp.where(x < 0, jnp.inf, 2 * jnp.nan_to_num(box(x))), [1, 3]),
        (lambda box, x: jax.jit(lambda x: jnp.sum(box(x) - jnp.log(x)) / 2)(x), [1, 3]),
        (lambda box, x: jax.lax.cond(x < 0, lambda: jnp.inf, lambda: box(x)), [1, 3]),
        (lambda box, x: inside_scan(box, x) - jnp.log(x), [1, 3, 1]),
        (lambda box, x: halve_until_small(box(x)) - jnp.log(x) + halve_until_small(x), [1, 3]),
        # An infinite term need not make the whole infinite.
        (lambda box, x: jnp.exp(box(x) - jnp.where(x < 0, jnp.inf, 0)), [-1, 1, 3]),
    ],
)
def test_no_call_where_the_prior_is_zero_and_a_failure_cannot_be_hidden(potential, calls):
    seen = []
    box = blackbox(lambda x: seen.append(x) or (np.nan if x > 2 else x))
    target = CBS(potential_fn=partial(potential, box)).bind((), {}, 0.0, 0).target
    assert seen == []
    found = jax.jit(type(target).evaluate)(target, jnp.array([[-1.0], [1], [3], [np.nan]]))
    assert seen == calls
    assert np.isfinite(found.potential).tolist() == [-1 in calls, True, False, False]
    assert found.outcome[1:].tolist() == [Outcome.RETURNED, Outcome.FAILED, Outcome.SKIPPED]


def test_deterministic_sites_cost_one_call_and_never_change_the_posterior():
    box, forecast = blackbox(np.square), blackbox(lambda x: np.nan if x > 0 else x)

    def mixture():
        x = numpyro.sample("x", dist.Normal())
        numpyro.deterministic("forecast", forecast(x))
        square = numpyro.deterministic("square", box(x))
        numpyro.sample("y", dist.Normal(square + numpyro.sample("k", dist.Bernoulli(0.5))), obs=1)

    target = CBS(mixture).bind((), {}, None, 0).target
    found = jax.jit(type(target).evaluate)(target, jnp.array([[-2.0], [2]]))
    assert found.potential[0] == found.potential[1] < np.inf
    np.testing.assert_array_equal(found.sites["square"], [4, 4])
    np.testing.assert_array_equal(found.sites["forecast"], [-2, np.nan])
    assert box.num_calls == forecast.num_calls == 2


def test_defaults_are_right_with_few_calls_and_waste_none(simulate):
    seen = []
    box = simulate(lambda x: seen.append(tuple(x)) or solve(x))
    mcmc = fit(CBS(model))
    assert_posterior(mcmc)
    # Over 120 seeds the median is 8,500 and the largest 15,500.
    assert len(seen) == box.num_calls == mcmc.num_evaluations < 20_000
    assert min(x[1] for x in seen) > LOWEST
    assert len(seen) - len(set(seen)) <= 10  # the checks for noise
    draws = mcmc.get_samples()
    np.testing.assert_allclose(draws["predicted"], solve(draws["x"]), rtol=1e-5, atol=1e-6)
    mcmc.get_particles(), mcmc.print_summary()
    assert len(seen) == mcmc.num_evaluations

    for parallel in (False, True):
        found = Predictive(model, {"x": draws["x"][:5]}, parallel=parallel)(KEY, None)
        np.testing.assert_allclose(found["predicted"], draws["predicted"][:5])
    simulate(solve, vectorized=True)
    assert_same_draws(mcmc, fit(CBS(model)))


def test_stock_mcmc_calls_once_for_each_evaluation_and_warns(simulate):
    box = simulate(fails_if(lambda x: x[0] > 0.5))
    mcmc = stock(CBS(model), num_chains=4, chain_method="vectorized")
    with pytest.warns(ConvergenceWarning, match="fails within the posterior's bulk"):
        mcmc.run(KEY)
        jax.block_until_ready(mcmc.last_state)
    assert_posterior(mcmc, lambda x: x[:, 0] < 0.5)
    assert box.num_calls == mcmc.last_state.num_evaluations[0]


def test_failures_away_from_the_posterior_are_kept_and_harmless(simulate):
    box = simulate(fails_if(lambda x: x[0] > 1.3))
    mcmc = fit(CBS(model))
    assert_posterior(mcmc)
    assert mcmc.num_failures == box.num_failures == len(mcmc.failures) > 0
    assert all(failure.args[0][0] > 1.3 for failure in mcmc.failures)
    assert "ArithmeticError: no convergence" in mcmc.failures[0].traceback


def test_failures_in_the_bulk_have_zero_density_and_are_reported(simulate):
    simulate(lambda x: np.nan if x[0] > 0.5 else solve(x))
    with pytest.warns(ConvergenceWarning, match=r"posterior's bulk(.|\n)*returned NaN"):
        mcmc = fit(CBS(model))
    assert chains(mcmc)["x"][..., 0].max() <= 0.5
    assert_posterior(mcmc, lambda x: x[:, 0] < 0.5)
    with pytest.raises(AssertionError):
        assert_posterior(mcmc)


def test_a_noisy_simulator_is_reported_at_once(simulate):
    rng = np.random.default_rng(0)
    simulate(lambda x: solve(x) + 0.05 * rng.normal(size=2))
    mcmc = driver(CBS(model))
    with pytest.raises(ConvergenceWarning, match="not deterministic"):
        mcmc.run(KEY)
    assert mcmc.num_evaluations < 200


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (
            fails_if(lambda x: True),
            ValueError,
            r"No valid start(.|\n)*array\((.|\n)*no convergence",
        ),
        (lambda x: np.zeros(3), ValueError, r"returned shape \(3,\).*\(2,\)"),
        (lambda x: None, TypeError, "returned None"),
    ],
)
def test_a_broken_simulator_stops_the_run_at_once(simulate, function, error, message):
    box = simulate(function)
    with pytest.raises(error, match=message):
        fit(CBS(model))
    assert box.num_calls < 100


def test_an_error_late_in_a_run_keeps_the_draws(simulate):
    total = fit(CBS(model)).num_evaluations
    box = simulate(lambda x: solve(x) if box.num_calls < total - 50 else "oops")
    mcmc = driver(CBS(model))
    with pytest.raises(TypeError, match="oops"):
        mcmc.run(KEY)
    assert len(mcmc.get_samples()["x"]) > 0


@pytest.mark.parametrize("kernel", [MFLD, KSDMFLD, NUTS])
def test_gradient_kernels_point_to_cbs(simulate, kernel):
    box = simulate()
    with pytest.raises(TypeError, match=r"no gradient\. Use `cbsample\.CBS`"):
        stock(kernel(model)).run(KEY)
    assert box.num_calls <= (2 if kernel is NUTS else 0)


def test_starts_come_from_a_prior_that_rules_out_the_usual_ones():
    box = blackbox(np.square)

    def starts(prior):
        kernel = CBS(lambda: numpyro.factor("y", -box(numpyro.sample("x", prior))))
        program = kernel.start_of(kernel.bind((), {}, None, 0), None, ())
        return program.map(jax.random.split(KEY, 50))

    assert np.all(np.abs(starts(dist.Normal(1e5, 1e3)) - 1e5) < 5e3)
    assert np.all(np.abs(starts(dist.Normal(0, 1e6))) <= 2)
    assert box.num_calls == 0


def test_a_black_box_pickles_without_its_workers():
    box = pickle.loads(pickle.dumps(blackbox(solve, 2, num_workers=2)))
    np.testing.assert_array_equal(box(np.zeros(2)), [1, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": 3}, "must be a function"),
        ({"shape": (2.5,)}, "`shape` must be an integer"),
        ({"shape": None}, "`shape` must be an integer"),
        ({"num_workers": 0}, "`num_workers` must be"),
        ({"timeout": -1}, "`timeout` must be"),
        ({"executor": 4}, "pass `num_workers=`"),
        ({"executor": object(), "num_workers": 2}, "leave it out with `executor`"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        blackbox(**{"fn": solve} | options)


def test_compiled_code_grows_linearly_with_the_sites():
    box = blackbox(np.sum)

    def size(count):
        def many_sites():
            sites = [numpyro.sample(f"x{i}", dist.Normal()) for i in range(count)]
            numpyro.factor("y", box(jnp.stack(sites)))

        target = CBS(many_sites).bind((), {}, None, 0).target
        start = jax.jit(lambda points: find_starts(KEY, target, points, 8))
        return len(start.lower(np.zeros((1, count))).compile().as_text().splitlines())

    assert size(40) < 5 * size(8)
