"""`cbsample.minimize`."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import Bounds, OptimizeResult

from cbsample import blackbox, minimize
from cbsample.dynamics import consensus
from cbsample.optimize.objective import Objective
from tests.helpers import KEY, Z_LIMIT


def ripples(x, depth):
    return jnp.sum((x - 2) ** 2 + depth * (1 - jnp.cos(2 * np.pi * x)))


def test_defaults_find_the_global_minimum_and_restarts_are_why():
    def found(seed, **options):
        key = jax.random.key(seed)
        result = minimize(ripples, np.zeros(6), key=key, scale=3, args=(10.0,), **options)
        assert isinstance(result, OptimizeResult) and result.success
        assert result.fun == pytest.approx(float(ripples(result.x, 10.0)), abs=1e-4)
        return np.abs(result.x - 2).max() < 0.01

    assert all(found(seed) for seed in range(10))
    assert not all(found(seed, max_restarts=0) for seed in range(10))


def test_a_budget_is_kept_and_reported():
    result = minimize(ripples, np.zeros(6), key=KEY, args=(0.0,), max_evaluations=200)
    assert not result.success and "max_evaluations" in result.message
    assert result.nfev <= 200 and result.fun < ripples(np.zeros(6), 0.0)


@pytest.mark.parametrize(
    "options", [{"method": "cbo"}, {"method": "cbo", "noise": "isotropic"}, {"alpha": 0.0}]
)
def test_the_papers_dynamics(options):
    result = minimize(ripples, [1, 1], key=KEY, scale=3, args=(1.0,), **options)
    assert result.success
    np.testing.assert_allclose(result.x, 2, atol=0.01)


@pytest.mark.parametrize(("is_isotropic", "squares"), [(False, [9, 16]), (True, [25, 25])])
def test_cbo_has_the_papers_drift_and_noise(is_isotropic, squares):
    count, dt, sigma = 40_000, 1e-3, 2.0
    position = jnp.tile(jnp.array([3.0, 4.0]), (count, 1))
    moved = consensus.cbo_move(KEY, position, jnp.zeros(2), np.exp(-dt), sigma, is_isotropic)
    noise = (moved - (1 - dt) * position) / np.sqrt(sigma**2 * dt * np.array(squares))
    assert np.all(np.abs(noise.mean(axis=0)) < Z_LIMIT / count**0.5)
    assert np.all(np.abs(noise.std(axis=0) - 1) < Z_LIMIT / (2 * count) ** 0.5)


def test_a_models_mode_has_no_jacobian():
    def model(counts: OnlyForTypeCheckers):  # noqa: F821
        numpyro.deterministic("twice", 2 * numpyro.sample("rate", dist.Gamma(3.0)))
        numpyro.sample("shares", dist.Dirichlet(counts))

    found = minimize(model, key=KEY, args=(np.array([2.0, 3.0, 6.0]),)).x
    np.testing.assert_allclose([found["rate"], found["twice"]], [2, 4], rtol=0.01)
    np.testing.assert_allclose(found["shares"], np.array([1, 2, 5]) / 8, atol=0.01)


def test_a_black_box_of_a_pytree_stays_in_bounds_and_may_fail():
    seen = []

    def function(point):
        seen.append([point["a"], *point["b"]])
        if point["b"][0] < -0.5:
            raise RuntimeError("no convergence")
        return (point["a"] - 5) ** 2 + np.sum((point["b"] - 0.5) ** 2)

    bounds = Bounds([-1, -np.inf, 0], [1, np.inf, np.inf])
    with ThreadPoolExecutor(2) as threads:
        box = blackbox(function, executor=threads)
        start = {"a": 0, "b": np.zeros(2)}
        result = minimize(box, start, key=KEY, bounds=bounds, max_restarts=0)
    np.testing.assert_allclose([result.x["a"], *result.x["b"]], [1, 0.5, 0.5], atol=0.01)
    assert np.all((bounds.lb <= seen) & (seen <= bounds.ub))
    assert result.nfev == len(seen)
    assert result.num_failures > 0 and "no convergence" in str(result.failures[0])


@pytest.mark.parametrize(
    ("bounds", "minimum"),
    [((np.zeros(2), np.full(2, 3.0)), 2), ((0, 1e9), 2), ([(0.1, 0.3)] * 2, 0.3)],
)
def test_forms_and_sizes_of_bounds(bounds, minimum):
    result = minimize(ripples, np.ones(2), key=KEY, args=(0.0,), bounds=bounds)
    np.testing.assert_allclose(result.x, minimum, atol=1e-3)
    assert np.all(result.x.astype(float) <= np.max(bounds))


def test_no_false_consensus():
    assert "no minimum" in minimize(jnp.sum, np.zeros(2), key=KEY).message

    def tiny_domain(x):
        return jnp.where(jnp.all(jnp.abs(x) < 0.01), jnp.sum((x - 0.005) ** 2), np.nan)

    result = minimize(tiny_domain, np.zeros(2), key=KEY, method="cbo")
    np.testing.assert_allclose(result.x, 0.005, atol=1e-4)


@given(st.floats(-1e6, 1e6), st.sampled_from([-np.inf, -1.0, 2.0]), st.sampled_from([2.0, np.inf]))
def test_reflection_ends_inside_and_leaves_the_inside_alone(x, low, high):
    x = jnp.asarray(np.float32(x) * (abs(x) > 1e-30))
    found = Objective(None, jnp.asarray(low), jnp.asarray(high)).reflect(x)
    assert low <= found <= high and np.isfinite(found)
    assert found == x or not low <= x <= high


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (np.linalg.norm, {}, "blackbox"),
        (jnp.abs, {}, "one number"),
        (lambda x: numpyro.sample("x", dist.Normal()), {}, "Leave out `x0`"),
        (jnp.sum, {"x0": None}, "`x0`"),
        (lambda x: np.nan * x[0], {}, "not finite at any"),
        (jnp.sum, {"method": "bfgs"}, '"cbs" or "cbo"'),
        (jnp.sum, {"sigma": 1.0}, "belongs to"),
        (jnp.sum, {"scale": [1, 2, 3]}, "shapes"),
        (jnp.sum, {"scale": 0}, "positive"),
        (jnp.sum, {"bounds": [(0, 1)] * 3}, "2 of them"),
        (jnp.sum, {"bounds": (1, 0)}, "Swap"),
        (jnp.sum, {"key": 0}, "JAX key"),
    ],
)
def test_bad_input(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minimize(fn, **{"x0": np.zeros(2), "key": KEY} | options)
