"""Each drift against the paper's first variation, written out by hand, and Stein's identity."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from cbsample import KSDMFLD, MFLD
from cbsample.adaptation import survey
from cbsample.dynamics.metric import DenseMetric, LowRankMetric
from cbsample.functionals import KSD, MMD, Network, likeness, objective, pairs, stein
from tests.helpers import Z_LIMIT

RNG = np.random.default_rng(0)
PARTICLES, DATA, LABELS = RNG.normal(size=(7, 2)), RNG.normal(size=(11, 2)), RNG.random(11) < 0.5
DECAY = 0.3
KERNELS = ["imq", "gaussian", "light_tailed"]


@pytest.fixture(autouse=True, scope="module")
def double_precision():
    with jax.enable_x64():
        yield


def drift(functional):
    kernel = MFLD(functional=functional, num_particles=len(PARTICLES))
    target = kernel.bind((), {}, PARTICLES[0], 0).target
    return jax.jit(target.evaluate)(PARTICLES).gradient


def slopes(first_variation):
    """The gradient of δF/δμ + r at each particle, by central differences."""

    def total(x):
        return first_variation(x) + DECAY * x @ x

    return [[(total(x + e) - total(x - e)) / 2e-5 for e in 1e-5 * np.eye(2)] for x in PARTICLES]


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_network(loss, monkeypatch):
    monkeypatch.setattr(objective, "_VALUES_AT_ONCE", 30)  # so that the pass has a short chunk
    outputs = np.tanh(DATA @ PARTICLES.T).mean(axis=1)
    signs = 2 * LABELS - 1
    loss_slope = (
        2 * (outputs - LABELS) if loss == "squared" else -signs * special.expit(-signs * outputs)
    )
    network = Network(
        DATA, LABELS, neuron=lambda x, z: jnp.tanh(x @ z), loss=loss, regularizer=DECAY
    )
    expected = slopes(lambda x: np.mean(loss_slope * np.tanh(DATA @ x)))
    np.testing.assert_allclose(drift(network), expected, atol=1e-8)
    np.testing.assert_allclose(network.predict(PARTICLES, DATA), outputs)


@pytest.mark.parametrize("sd", [0.0, 0.4])
def test_mmd(sd):
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    weights = weights / weights.sum()

    def smoothed(x, centres, other_sd):
        """The mean of k(z, z') for z ~ N(x, sd²) and z' ~ N(centre, other_sd²), by quadrature."""
        gaps = (x - centres)[..., None, None] + sd * nodes[:, None] - other_sd * nodes
        return np.mean(np.prod(np.exp(-(gaps**2) / (2 * 0.9**2)) @ weights @ weights, axis=1))

    expected = slopes(lambda x: 2 * smoothed(x, PARTICLES, sd) - 2 * smoothed(x, DATA, 0))
    fit = MMD(DATA, component_sd=sd, bandwidth=0.9, regularizer=DECAY)
    np.testing.assert_allclose(drift(fit), expected, atol=1e-8)


def test_the_fitted_density_is_the_mixture():
    expected = stats.norm(PARTICLES, [0.4, 2]).pdf(DATA[:, None]).prod(axis=2).mean(axis=1)
    np.testing.assert_allclose(MMD(DATA, component_sd=[0.4, 2]).density(PARTICLES, DATA), expected)


@pytest.mark.parametrize("block_values", [2**20, 21], ids=["whole", "blocks"])
def test_ksd(block_values, monkeypatch):
    monkeypatch.setattr(pairs, "_BLOCK_VALUES", block_values)

    def stein_kernel(x, y):
        """For V = Σx⁴/4 and k = exp(−‖x − y‖²/4)."""
        s, t, gap = -(x**3), -(y**3), x - y
        return np.exp(-gap @ gap / 4) * (s @ t + (s - t) @ gap / 2 + 1 - gap @ gap / 4)

    functional = KSD(lambda x: jnp.sum(x**4) / 4, stein_kernel="gaussian", regularizer=DECAY)
    expected = slopes(lambda x: 2 * np.mean([stein_kernel(x, y) for y in PARTICLES]))
    np.testing.assert_allclose(drift(functional), expected, rtol=1e-6, atol=1e-7)
    value = np.mean([stein_kernel(x, y) for x in PARTICLES for y in PARTICLES])
    np.testing.assert_allclose(functional(PARTICLES), value + DECAY * np.sum(PARTICLES**2) / 7)


stein_block = jax.jit(stein.stein_block, static_argnums=0)


@given(st.sampled_from(KERNELS), st.integers(0, 2**32), st.floats(0.01, 10))
def test_matrix_products_give_the_stein_kernel_of_autodiff(name, seed, scale):
    x, s, y, t = scale * np.random.default_rng(seed).normal(size=(4, 5, 3))
    y[0] = x[0]
    kernel = stein.get_kernel(name)
    expected = stein_block(kernel.__call__, (x, s), (y, t))
    np.testing.assert_allclose(stein_block(kernel, (x, s), (y, t)), expected, atol=1e-9)


@pytest.mark.parametrize("name", KERNELS)
def test_stein_identity(name):
    draws = np.log(np.random.default_rng(0).gamma(3, size=(100_000, 2)))
    fixed = PARTICLES, 3 - np.exp(PARTICLES)

    def z_scores(points):
        values = stein_block(stein.get_kernel(name), (points, 3 - np.exp(points)), fixed)
        return np.abs(values.mean(axis=0)) / stats.sem(values, axis=0)

    assert z_scores(draws).max() < Z_LIMIT < z_scores(draws + 0.05).max()


@pytest.mark.parametrize("forward", [False, True])
def test_the_drift_of_ksdmfld_is_the_gradient_of_its_objective(forward):
    def model():
        scale = numpyro.sample("scale", dist.Gamma(3.0))
        numpyro.deterministic("product", scale * numpyro.sample("x", dist.StudentT(5.0, 0, scale)))

    target = KSDMFLD(model, forward_mode_differentiation=forward).bind((), {}, None, 0).target
    frame = likeness.Frame(DenseMetric(jnp.array([[1.0, 0], [0.5, 2]])), jnp.ones(2), jnp.ones(()))
    moments = likeness.Moments(np.ones(3, bool), *np.full((3, 3), 2.0), np.eye(3), np.True_)
    evaluate, value = likeness.evaluator(target, stein.get_kernel("imq"), frame, moments, 0.5)

    @jax.jit
    def energy(position):
        return 7 * value(position) / 0.5 + target.evaluate(position).potential.sum()

    shifts = 1e-6 * np.eye(14).reshape(14, 7, 2)
    expected = [(energy(PARTICLES + e) - energy(PARTICLES - e)) / 2e-6 for e in shifts]
    np.testing.assert_allclose(jax.jit(evaluate)(PARTICLES).gradient.ravel(), expected, rtol=1e-5)


@given(st.integers(0, 2**32), st.booleans())
def test_whitening_undoes_colouring(seed, dense):
    rng = np.random.default_rng(seed)
    scale, basis = 10 ** rng.uniform(-6, 6, 4), np.linalg.qr(rng.normal(size=(4, 2)))[0]
    metric = LowRankMetric(scale, basis, rng.uniform(0.1, 10, 2))
    metric = DenseMetric(metric.colour(np.eye(4)).T) if dense else metric
    points = rng.normal(size=(3, 4))
    np.testing.assert_allclose(metric.whitener()(metric.colour(points)), points, atol=1e-9)


@given(st.integers(0, 2**32), st.floats(-1e4, 1e4), st.floats(1e-3, 1e3))
def test_the_survey_gives_the_moments_of_its_draws(seed, shift, scale):
    draws = shift + scale * np.random.default_rng(seed).gamma(1, size=(4, 30, 3))
    draws[..., 2] = shift
    found = survey.begin(draws[0], 1)
    for rows in draws:
        found = jax.jit(survey.record)(found, rows, rows[:, :1], rows[:, :1], 1)
    moments, pooled = jax.jit(survey.moments)(found), draws.reshape(-1, 3)[:, :2]
    assert moments.usable.tolist() == [True, True, False]
    expected = pooled.mean(axis=0), pooled.std(axis=0), stats.kurtosis(pooled, fisher=False)
    np.testing.assert_allclose(np.array(moments[1:4])[:, :2], expected, rtol=1e-6)
    np.testing.assert_allclose(moments.correlation[:2, :2], np.corrcoef(pooled.T), atol=1e-6)
