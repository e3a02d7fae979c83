"""The unadjusted dynamics behave as the papers say."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from cbsample import CBS, MFLD
from cbsample.dynamics import consensus
from cbsample.particles import Particles
from tests.helpers import KEY, Z_LIMIT, assert_moments, chains, driver, stock

pytestmark = pytest.mark.usefixtures("x64")


def cbs_step(potential, key, position, alpha, beta):
    def evaluate(position):
        return Particles(position, jax.vmap(potential)(position))

    return consensus.unadjusted_step(key, evaluate, evaluate(position), alpha, beta)[0].position


def z_scores(replicates, expected):
    replicates = np.asarray(replicates)
    return np.abs(replicates.mean(axis=0) - expected) / stats.sem(replicates, axis=0)


def t_limit(num_replicates):
    return stats.t(num_replicates - 1).isf(stats.norm.sf(Z_LIMIT))


def gaussian(x):
    return jnp.sum(x**2) / 2


@pytest.mark.parametrize("diagonal_noise", [False, True])
def test_cbs_step_is_affine_equivariant_in_law(diagonal_noise, monkeypatch):
    if diagonal_noise:  # a step that is not equivariant, which the test must catch
        monkeypatch.setattr(
            consensus, "triangular_factor", lambda rows: jnp.diag(jnp.linalg.norm(rows, axis=0))
        )
    matrix, shift = np.array([[2.0, 30.0], [-0.1, -0.5]]), np.array([100.0, -3.0])
    inverse = np.linalg.inv(matrix)
    start = np.random.default_rng(0).normal(size=(20, 2))

    def banana(x):
        return x[0] ** 2 / 2 + (x[1] - x[0] ** 2) ** 2

    def first_particle(potential, start, seed):
        keys = jax.random.split(jax.random.key(seed), 5000)
        return jax.jit(jax.vmap(lambda key: cbs_step(potential, key, start, 0.5, 1.0)[0]))(keys)

    plain = first_particle(banana, start, 0)
    mapped = first_particle(lambda y: banana(inverse @ (y - shift)), start @ matrix.T + shift, 1)
    directions = np.array([[1, 0], [0, 1], [1, 1], [1, -1]]).T
    samples = np.asarray([plain, (mapped - shift) @ inverse.T]) @ directions
    assert (stats.ks_2samp(*samples).pvalue.min() > 1e-5) != diagonal_noise


@pytest.mark.parametrize(("alpha", "beta"), [(0.0, 1.0), (0.5, 0.5), (0.8, 3.0)])
def test_cbs_contracts_at_the_gaussian_rates(alpha, beta):
    @jax.jit
    @jax.vmap
    def rates(key):
        start_key, key = jax.random.split(key)
        start = jax.random.normal(start_key, (50_000, 1))

        def moved(position):
            return cbs_step(gaussian, key, position, alpha, beta)

        # Central differences about the fixed point.
        mean_rate = (moved(start + 0.1).mean() - moved(start - 0.1).mean()) / 0.2
        variance_rate = (moved(start * 1.02**0.5).var() - moved(start * 0.98**0.5).var()) / 0.04
        return jnp.array([mean_rate, variance_rate, moved(start).var()])

    found = rates(jax.random.split(KEY, 20))
    expected = [(1 + alpha * beta) / (1 + beta), (1 + alpha**2 * beta) / (1 + beta), 1]
    assert np.all(z_scores(found, expected) < t_limit(20))
    assert np.all(z_scores(found, np.array(expected) * 1.05) > t_limit(20))


def elliptic(u):
    """The inverse problem of Carrillo, Hoffmann, Stuart and Vaes."""
    x = np.array([0.25, 0.75])
    pressure = u[1] * x + jnp.exp(-u[0]) * (x - x**2) / 2
    return gaussian((pressure - np.array([27.5, 79.7])) / 0.1) + gaussian(u / 10)


# The two means, then C11, C12 and C22: by quadrature, and the mean-field fixed point at beta = 1/2.
POSTERIOR = [-2.71385, 104.34576, 0.012911, 0.028824, 0.080781]
FIXED_POINT = [-2.72060, 104.33576, 0.012023, 0.027391, 0.078482]


@pytest.mark.parametrize(
    ("options", "right", "wrong"),
    [
        ({"adjust": False, "beta": 0.5, "num_particles": 20_000}, FIXED_POINT, POSTERIOR),
        ({"num_particles": 4000}, POSTERIOR, FIXED_POINT),
    ],
)
def test_elliptic_problem(options, right, wrong):
    mcmc = stock(
        CBS(potential_fn=elliptic, **options),
        num_samples=1000,
        num_chains=4000,
        chain_method="vectorized",
    )
    mcmc.run(KEY, init_params=np.zeros((4000, 2)))
    batches = [batch.reshape(-1, 2) for batch in np.split(np.asarray(chains(mcmc)), 20, axis=1)]
    found = [[*batch.mean(axis=0), *np.cov(batch.T)[np.triu_indices(2)]] for batch in batches]
    assert np.all(z_scores(found, right) < t_limit(20))
    assert np.all(z_scores(found, wrong)[:3] > t_limit(20))


def test_unadjusted_cbs_finds_a_distant_gaussian_with_adaptive_beta():
    mcmc = driver(CBS(potential_fn=lambda x: gaussian((x - 500) / 0.01), adjust=False, alpha=0.3))
    mcmc.run(KEY, init_params=np.zeros(2))
    assert_moments(chains(mcmc)[..., 0], 500, 0.01)


@pytest.mark.parametrize(
    "step_size", [0.5, lambda step: jnp.where(step < 5, 0.1, 0.5)], ids=["number", "schedule"]
)
def test_overdamped_step_has_the_known_bias(step_size):
    kernel = MFLD(potential_fn=gaussian, adjust=False, step_size=step_size, temperature=2.0)
    mcmc = driver(kernel, target_ess=4000)
    mcmc.run(KEY, init_params=np.zeros(2))
    draws = chains(mcmc)[..., 0]
    assert_moments(draws, 0, (2.0 / (1 - 0.5 / 2)) ** 0.5)
    with pytest.raises(AssertionError):
        assert_moments(draws, 0, 2.0**0.5)


def test_a_diverging_overdamped_run_names_the_step_size():
    kernel = MFLD(potential_fn=gaussian, adjust=False, step_size=2.5)
    with pytest.raises(ValueError, match="`step_size` is too large"):
        driver(kernel).run(KEY, init_params=np.zeros(2))
