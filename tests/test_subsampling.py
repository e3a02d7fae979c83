"""Models with `plate(..., subsample_size=...)`."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

from cbsample import CBS, KSDMFLD, MFLD, ConvergenceWarning, diagnose
from cbsample.adaptation import pacing
from cbsample.adaptation.kinetic import KineticWarmup
from tests.helpers import KEY, Z_LIMIT, assert_moments, chains, driver, fit, stock

ROWS = 20_011


def make_data(seed, num_rows=ROWS):
    """Badly scaled, sorted by outcome, and with a feature that is rarely set."""
    rng = np.random.default_rng(seed)
    x = np.column_stack(
        [np.ones(num_rows), rng.normal(500, 100, num_rows), rng.random(num_rows) < 0.01]
    )
    y = x @ [2.0, 0.01, -3.0] + rng.normal(size=num_rows)
    return x[np.argsort(y)], np.sort(y)


def regression(x, y, batch_size=50):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([3]).to_event(1))
    numpyro.deterministic("total", beta.sum())
    # Work on all the rows, in NumPy and in JAX, which must not be repeated at each step.
    y = y - 0 * jnp.std(y)
    if isinstance(x, np.ndarray):
        x = x + 0 * int(x.max())
    with numpyro.plate("rows", len(y), subsample_size=batch_size) as rows:
        mean = numpyro.deterministic("mean", x[rows] @ beta)
        numpyro.sample("y", dist.Normal(mean), obs=y[rows])


def assert_regression(mcmc, x, y):
    covariance = np.linalg.inv(x.T @ x + np.eye(3) / 100)
    for i, mean in enumerate(covariance @ x.T @ y):
        assert_moments(chains(mcmc)["beta"][..., i], mean, covariance[i, i] ** 0.5)


def test_defaults_are_right_and_the_chains_are_independent(compilations):
    mcmc = driver(MFLD(regression))
    for seed in range(2):
        compilations.clear()
        mcmc.run(jax.random.key(seed), *make_data(seed))
        assert_regression(mcmc, *make_data(seed))
    assert not compilations
    assert set(chains(mcmc)) == {"beta", "total"}
    assert mcmc.get_particles()["beta"].shape == (32, 3)
    assert "beta" in az.from_numpyro(mcmc, log_likelihood=False).posterior
    assert diagnose(mcmc).ok
    assert np.abs(diagnose(mcmc).bias.sd["beta"]).max() < 0.1

    # If the particles of an ensemble shared their batch noise, their moves would be correlated.
    moves = np.diff(chains(mcmc)["beta"][:8, :, 2])
    products = (moves.sum(axis=0) ** 2 - (moves**2).sum(axis=0))[::3]
    assert abs(products.mean()) < Z_LIMIT * stats.sem(products)

    mcmc.warmup(KEY, *make_data(0))
    mcmc.run(KEY, *make_data(1))
    assert_regression(mcmc, *make_data(1))


def test_a_step_that_ignores_batch_noise_is_wrong(monkeypatch):
    monkeypatch.setattr(pacing, "_FINAL_HEAT", 100.0)
    data = make_data(0, ROWS + 1)  # another shape, so that the patched code is compiled
    with pytest.raises((AssertionError, ConvergenceWarning)):
        assert_regression(fit(MFLD(regression), *data, num_samples=300), *data)


def test_each_particle_has_its_own_batch_and_a_step_reads_only_that():
    def cost(num_rows):
        target = MFLD(regression).bind(make_data(0, num_rows), {}, None, 0).target

        def step(target):
            batch = target.draw_batch(KEY, 4)
            return batch, target.evaluate_batch(jnp.zeros((4, 3)), batch), target.checksum()

        compiled = jax.jit(step).lower(target).compile()
        assert len({tuple(rows.tolist()) for rows in compiled(target)[0][0]}) == 4
        return compiled.cost_analysis()["flops"]

    assert cost(50 * ROWS) < 1.5 * cost(ROWS)


def test_stock_mcmc_and_new_data():
    mcmc = stock(MFLD(regression), num_warmup=200, num_samples=500, jit_model_args=True)
    mcmc.progress_bar = True  # so that the second run reuses the compiled step
    mcmc.run(KEY, *make_data(0))
    assert_regression(mcmc, *make_data(0))

    mcmc.post_warmup_state = mcmc.last_state
    with pytest.warns(ConvergenceWarning, match="data or the model changed"):
        mcmc.run(KEY, *make_data(1))
        jax.block_until_ready(mcmc.last_state)
    assert_regression(mcmc, *make_data(1))


def test_few_batches_or_adjusting_use_every_row():
    data = make_data(0, 603)
    mcmc = fit(MFLD(regression), *data)
    assert_regression(mcmc, *data)
    assert isinstance(mcmc.last_state.ensemble.warmup, KineticWarmup)
    for adjust in (None, True):
        kernel = MFLD(regression, adjust=adjust)
        assert kernel.method(kernel.bind(make_data(0), {}, None, 0).target).is_exact == bool(adjust)


def local_latent():
    with numpyro.plate("rows", 5, subsample_size=2):
        numpyro.sample("effect", dist.Normal())


def nested():
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("a", 5, subsample_size=2), numpyro.plate("b", 5, subsample_size=2):
        numpyro.sample("y", dist.Normal(mu), obs=0.0)


def inside_scan():
    mu = numpyro.sample("mu", dist.Normal())

    def body(_, y):
        with numpyro.plate("rows", 5, subsample_size=2) as rows:
            return None, numpyro.sample("y", dist.Normal(mu), obs=y[rows])

    scan(body, None, jnp.zeros((3, 5)))


def numpy_global():
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("rows", 5, subsample_size=2) as rows:
        numpyro.sample("y", dist.Normal(mu), obs=np.zeros(5)[rows])


@pytest.mark.parametrize(
    ("kernel", "args", "message"),
    [
        (MFLD(local_latent), (), "site 'effect' is inside the subsampled plate 'rows'"),
        (MFLD(nested), (), "Subsample only one"),
        (MFLD(inside_scan), (), "'rows' subsamples inside `scan`"),
        (MFLD(numpy_global), (), "can only index JAX arrays"),
        (MFLD(regression), (*make_data(0, 10), 11), "10 rows and `subsample_size` 11"),
        (CBS(regression), make_data(0, 100), "Plate 'rows' subsamples"),
        (KSDMFLD(regression), make_data(0, 100), "Plate 'rows' subsamples"),
    ],
)
def test_refusals(kernel, args, message):
    with pytest.raises(ValueError, match=message):
        fit(kernel, *args)
