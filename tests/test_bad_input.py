"""Bad input gets an error that names the cause and the remedy, and loses nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS, init_to_value

from cbsample import CBS, MCMC, MFLD, get_particles
from tests.helpers import KEY, Y, assert_posterior, driver, fit, model, stock

WITH_NAN = np.array([1.0, np.nan, 2.0, 0.0, 1.0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CBS(), "exactly one of"),
        (lambda: MFLD(model, jnp.sum), "exactly one of"),
        (lambda: CBS("model"), "`model` must be a function"),
        (lambda: CBS(model, init_strategy="median"), "`init_strategy` must be a function"),
        (lambda: CBS(model, num_particles=2.5), "`num_particles` must be an integer"),
        (lambda: CBS(model, adjust="no"), "`adjust` must be True or False"),
        (lambda: CBS(model, alpha=0.5), "`alpha`.*adjust=False"),
        (lambda: CBS(model, adjust=False, alpha=1), r"`alpha` must be a number in \[0, 1\)"),
        (lambda: CBS(model, adjust=False, beta=np.nan), "`beta` must be a number"),
        (lambda: MFLD(model, step_size=0.1), "`step_size`.*adjust=False"),
        (lambda: MFLD(model, adjust=False), "Pass a `step_size`"),
        (lambda: MFLD(model, adjust=False, step_size=lambda i: -1.0), "`step_size` must be"),
        (lambda: MFLD(model, adjust=False, step_size=1, temperature=-1), "`temperature` must be"),
        (lambda: MCMC(NUTS(model)), "numpyro.infer.MCMC"),
        (lambda: MCMC(CBS(model), target_ess=0), "`target_ess` must be"),
        (lambda: MCMC(CBS(model), num_warmup=-1), "`num_warmup` must be"),
        (lambda: driver(CBS(potential_fn=jnp.sum)).run(KEY, init_params=np.ones(10**4)), "`MFLD`"),
        (lambda: MCMC(CBS(model), num_chains=3, num_ensembles=2), "multiple of `num_ensembles`"),
        (lambda: fit(CBS(model), max_evaluations=10), "`max_evaluations` is 10"),
        (lambda: fit(CBS(model, num_particles=4), num_chains=20), "need at least 10"),
        (lambda: driver(CBS(model)).run(0), "`rng_key` must be one JAX key"),
        (lambda: driver(CBS(model)).run(KEY, extra_fields=("energy",)), "Choose from"),
        (lambda: driver(CBS(model)).get_particles(), "Call `mcmc.run"),
        (lambda: get_particles(stock(NUTS(model))), "NUTS has no particles"),
    ],
)
def test_options(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def no_latent():
    numpyro.sample("y", dist.Normal(), obs=1.0)


def unbounded_count():
    numpyro.sample("count", dist.Poisson(numpyro.sample("rate", dist.Exponential())))


def point_mass():
    numpyro.sample("fixed", dist.Delta(1.0))


@pytest.mark.parametrize("make", [driver, stock])
@pytest.mark.parametrize(
    ("bad_model", "message"),
    [
        (no_latent, "no continuous latent site"),
        (unbounded_count, "'count' is discrete"),
        (point_mass, "'fixed' has a Delta"),
    ],
)
def test_models(kernel, make, bad_model, message):
    with pytest.raises(ValueError, match=message):
        make(kernel(bad_model)).run(KEY)


@pytest.mark.parametrize(
    ("values", "init_params", "message"),
    [
        ({"mu": 0, "rat": 1}, None, r"names \['rat'\]"),
        ({"rate": -1}, None, "site 'rate' is outside its support"),
        ({"mu": np.zeros(3)}, None, r"site 'mu' a value of shape \(3,\)"),
        ({}, {"mu": 0.0}, "init_to_value"),
        ({}, {"mu": np.nan, "rate": 0.0}, r"\['mu'\] contains NaN"),
    ],
)
def test_starts(values, init_params, message):
    kernel = CBS(model, init_strategy=init_to_value(values=values))
    with pytest.raises(ValueError, match=message):
        driver(kernel).run(KEY, init_params=init_params)


@pytest.mark.parametrize(
    ("potential", "init_params", "message"),
    [
        (jnp.sum, None, "init_params"),
        (jnp.square, np.zeros(2), "must be a scalar"),
        (lambda x: jax.pure_callback(np.square, x, x), 0.0, "Use `CBS`"),
        (lambda x: jnp.nan * x, 0.0, "The potential is nan"),
        (lambda z: jnp.sqrt(0 * z["a"]), {"a": 1.0}, r"gradient is not finite in z\['a'\]"),
    ],
)
def test_potentials(potential, init_params, message):
    with pytest.raises(ValueError, match=message):
        driver(MFLD(potential_fn=potential)).run(KEY, init_params=init_params)


@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize("chain_method", ["sequential", "vectorized", "parallel", jax.vmap])
def test_nan_data_under_stock_mcmc(chain_method):
    with pytest.raises(ValueError, match="data of site 'y' contain NaN"):
        stock(CBS(model), num_chains=2, chain_method=chain_method).run(KEY, WITH_NAN)


def test_nan_data_that_cannot_be_inspected_still_raise():
    mcmc = stock(CBS(model), num_chains=2, chain_method=jax.vmap)
    with pytest.raises(Exception, match="not finite at any particle"):
        mcmc.run(KEY, WITH_NAN, init_params={"mu": np.zeros(2), "rate": np.zeros(2)})
        jax.block_until_ready(mcmc.last_state)


def test_nan_in_a_predictor_names_the_argument():
    def regression(y, x):
        numpyro.sample("y", dist.Normal(numpyro.sample("slope", dist.Normal()) * x), obs=y)

    with pytest.raises(ValueError, match=r"site 'y'.*argument 'x' contains NaN"):
        driver(MFLD(regression)).run(KEY, Y, x=WITH_NAN)


@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_a_refused_run_keeps_the_previous_result(kernel):
    mcmc = fit(kernel(model), Y)
    with pytest.raises(ValueError, match="data of site 'y' contain NaN"):
        mcmc.run(KEY, WITH_NAN)
    assert_posterior(mcmc)
    assert mcmc._args[0] is Y
