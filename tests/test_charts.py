"""The maps are what they claim, and steps in poor charts are still exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cbsample.dynamics import atlas
from cbsample.exploration.descent import descend
from cbsample.exploration.families import Family
from cbsample.exploration.oracle import Oracle
from cbsample.exploration.peaks import measure
from cbsample.methods.consensus import AdjustedConsensus
from cbsample.methods.kinetic import KineticLangevin
from cbsample.targets.target import Layout, Target
from tests.test_exactness import FALSE_ALARM, NUM_DRAWS, smallest_p_value, take_steps

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
FAMILY = Family(3, 2, True)


def random_transport(rng, family, size):
    transport = family.transport(size * rng.normal(size=family.size))
    return transport._replace(unmixer=jnp.linalg.inv(transport.mixer))


@jax.jit
def round_trip(transport, white):
    position, log_volume = transport.colour(white)
    jacobians = jax.vmap(jax.jacfwd(lambda u: transport.colour(u[None])[0][0]))(white)
    return *transport.whiten(position), log_volume, jnp.linalg.slogdet(jacobians)[1]


@given(generators)
def test_a_transport_inverts_and_knows_its_volume(rng):
    white = rng.normal(size=(5, 3))
    back, there, here, true = round_trip(random_transport(rng, FAMILY, 0.1), white)
    np.testing.assert_allclose(back, white, atol=1e-3)
    np.testing.assert_allclose(there, here, atol=1e-3)
    assert np.ptp(here - true) < 1e-3


@pytest.mark.parametrize("may_compile", [False, True])
@pytest.mark.parametrize("has_gradient", [False, True])
@given(rng=generators)
def test_descent_and_differences_recover_a_gaussian(has_gradient, may_compile, rng):
    mean = 10 * rng.normal(size=4)
    root = stats.ortho_group.rvs(4, random_state=rng) * np.geomspace(0.3, 10, 4)

    def density(x):
        return jnp.sum(((x - mean) @ root) ** 2) / 2, x

    target = Target.trace(density, Layout.of(mean), "reverse" if has_gradient else None)
    oracle = Oracle(target, has_gradient)
    position, factor = np.zeros(4), np.eye(4)
    for _ in range(2):  # the first descent may underrate a direction
        ends = descend(oracle, position[None], factor[None], 5000, [], may_compile)
        peak, is_sure = measure(oracle, *(part[0] for part in ends))
        position, factor = peak.position, peak.factor
    assert is_sure and peak.potential < 0.05
    np.testing.assert_allclose(np.linalg.svdvals(root.T @ peak.factor), 1, atol=0.05)


def invariance_p_value(method, chart):
    """The target is Gumbel, and the charts have nothing to do with it."""

    def density(x):
        return jnp.sum(x + jnp.exp(-x)), x

    differentiation = None if isinstance(method, AdjustedConsensus) else "reverse"
    target = Target.trace(density, Layout.of(np.zeros(2)), differentiation)
    method = method.charted(chart)
    start = target.evaluate(jnp.asarray(stats.gumbel_r.rvs(size=(NUM_DRAWS, 2), random_state=0)))
    warmup = jax.jit(method.init)(target, start)[1]
    end, _ = take_steps(lambda key, p: method.step(key, target, p, warmup, 0)[::2], start)
    assert np.mean(start.position == end.position) < 0.1
    return smallest_p_value(stats.gumbel_r.cdf(end.position))


def overlapping_modes():
    factors = jnp.array([[[1.0, 0], [0.5, 1]], [[2.0, 0], [0, 0.7]]])
    volumes, weights = jnp.linalg.slogdet(factors)[1], jnp.log(jnp.array([0.8, 0.2]))
    return atlas.Modes(jnp.eye(2), factors, jnp.linalg.inv(factors), volumes, weights)


def bent():
    return atlas.Straightened(random_transport(np.random.default_rng(0), Family(2, 1, True), 0.2))


@pytest.mark.parametrize(
    ("method", "chart"), [(AdjustedConsensus(), bent), (KineticLangevin(), overlapping_modes)]
)
def test_steps_in_charts_are_exact_only_with_the_charts_term(method, chart, monkeypatch):
    assert invariance_p_value(method, chart()) > FALSE_ALARM
    kind, place = type(chart()), type(chart()).place
    monkeypatch.setattr(kind, "place", lambda *a: (place(*a)[0], 0 * place(*a)[1]))
    assert invariance_p_value(method, chart()) < FALSE_ALARM


@given(generators)
def test_quotas_are_as_near_as_rounding_allows(rng):
    weights = rng.dirichlet(np.ones(2))
    labels = overlapping_modes().quotas(jax.random.key(rng.integers(100)), 50, jnp.asarray(weights))
    assert np.all(np.abs(np.bincount(labels, minlength=2) - 50 * weights) < 1.001)
