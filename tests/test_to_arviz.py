"""`cbsample.to_arviz`, and ArviZ's functions on its result."""

import warnings

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib import pyplot
from numpyro.contrib.control_flow import scan
from scipy import stats

from cbsample import CBS, MFLD, ConvergenceWarning, diagnose, plots, to_arviz
from tests import simulated
from tests.helpers import KEY, Y, assert_moments, chains, driver, fit, model, stock

ROWS = list("abcde")


def without_sampling(model, *args, kernel=MFLD):
    """A few draws are enough to check names and shapes."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return fit(kernel(model, find_modes=False), *args, num_warmup=0, num_samples=8)


@pytest.fixture(scope="module")
def whole():
    mcmc = fit(MFLD(model), Y)
    groups = dict.fromkeys(["log_likelihood", "posterior_predictive", "prior", "warmup"], True)
    return mcmc, to_arviz(mcmc, coords={"row": ROWS}, **groups)


def test_the_groups_hold_the_right_values(whole):
    mcmc, data = whole
    mu = chains(mcmc)["mu"]
    np.testing.assert_array_equal(data.posterior["mu"], mu)
    assert data.observed_data["y"].sel(row="c") == Y[2]
    np.testing.assert_array_equal(data.sample_stats["ensemble"], np.arange(16) // 8)
    fields = mcmc.get_extra_fields(group_by_chain=True)
    np.testing.assert_array_equal(data.sample_stats["lp"], -fields["potential_energy"])
    np.testing.assert_array_equal(data.sample_stats["acceptance_rate"], fields["accept_prob"])
    np.testing.assert_allclose(data.log_likelihood["y"], stats.norm.logpdf(Y, mu[..., None]), 1e-5)
    assert_moments(data.posterior_predictive["y"].sel(row="e") - mu, 0, 1)
    assert_moments(data.prior["twice"], 0, 20)
    assert_moments(data.prior_predictive["y"].sel(row="a") - data.prior["mu"], 0, 1)
    assert (data.attrs["method"], data.attrs["num_ensembles"]) == ("MFLD", 2)
    warmup = data.warmup_posterior
    assert (warmup["draw"][0], warmup["draw"][-1]) == (0, mcmc.num_warmup)
    assert np.all(warmup["rate"] > 0)


def test_arviz_works_on_it(whole, tmp_path):
    data = whole[1]
    assert list(az.summary(data).index) == ["mu", "rate", "twice"]
    assert len(az.extract(data, group="sample_stats")["lp"]) == data.posterior["mu"].size
    assert az.loo(data, pointwise=True).pareto_k.dims == ("row",)
    other = to_arviz(fit(MFLD(model), Y * 5), coords={"row": ROWS}, log_likelihood=True)
    with warnings.catch_warnings(action="ignore"):  # the model fits those data badly
        assert az.compare({"far": other, "near": data}).index[0] == "near"
    few = data.isel(draw=slice(10))
    for plot in (az.plot_dist, az.plot_ppc_dist, az.plot_pair, az.plot_trace):
        plot(few)
        assert any(ax.has_data() for ax in pyplot.gcf().axes)
        pyplot.close("all")

    data.to_netcdf(path := str(tmp_path / "run.nc"))
    again = az.from_netcdf(path)
    for group in ("posterior", "sample_stats", "observed_data", "prior", "warmup_posterior"):
        assert again[group].equals(data[group])
    assert again.posterior.attrs["method"] == "MFLD"


def test_plates_name_the_dimensions():
    def shapes(y):
        with numpyro.handlers.scope(prefix="inner"), numpyro.plate("group", 3):
            weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(2)))
            numpyro.deterministic("copy", weights)
        free = numpyro.sample("free", dist.Normal().expand([4]))
        with numpyro.plate("draw", 2, dim=-2):
            numpyro.sample("column", dist.Normal())
        numpyro.sample("logged", dist.Normal(free[0]), obs=jnp.log(y))
        numpyro.sample("single", dist.Normal(free[1]), obs=0.5)
        numpyro.sample("residual", dist.Normal(), obs=y - free[2])
        numpyro.factor("penalty", -(free[3] ** 2))

        def step(last, value):
            return numpyro.sample("series", dist.Normal(last * free[0]), obs=value), None

        scan(step, jnp.zeros(()), jnp.asarray(y))

    mcmc = without_sampling(shapes, Y)
    with warnings.catch_warnings(action="error", category=UserWarning):  # of more chains than draws
        data = to_arviz(mcmc, dims={"free": ["k"]}, log_likelihood=True, posterior_predictive=True)
    assert {name: x.dims[2:] for name, x in data.posterior.data_vars.items()} == {
        "column": ("draw_dim", "column_dim_1"),
        "free": ("k",),
        "inner.copy": ("inner.group", "inner.copy_dim_1"),
        "inner.weights": ("inner.group", "inner.weights_dim_1"),
    }
    assert set(data.observed_data.data_vars) == {"logged", "single", "series"}
    np.testing.assert_allclose(data.observed_data["logged"], np.log(Y), rtol=1e-6)
    assert set(data.log_likelihood.data_vars) == {"logged", "single", "residual", "series"}
    for name, observed in data.observed_data.data_vars.items():
        assert data.posterior_predictive[name].shape == (16, 8, *observed.shape)
    assert data.posterior_predictive["logged"].std("logged_dim_0").min() > 0


def test_events_masks_and_conditioned_scans():
    is_seen = np.array([True, False, True, True, False])

    def awkward(y):
        with numpyro.plate("school", 3, dim=-2), numpyro.plate("year", 3):
            mu = numpyro.sample("mu", dist.Normal())
            numpyro.sample("cube", dist.Normal(mu[..., None]).expand([3] * 3).to_event(1), obs=cube)
        with numpyro.plate("side", 3):
            numpyro.deterministic("square", mu)
        with numpyro.plate("row", 5):
            numpyro.sample("masked", dist.Normal(mu[0, 0]).mask(is_seen), obs=y)
            numpyro.sample("gaps", dist.Normal(mu[0, 1]), obs=y, obs_mask=is_seen)

        def step(last, _):
            return numpyro.sample("series", dist.Normal(last * mu[0, 2])), None

        with numpyro.handlers.condition(data={"series": jnp.asarray(y)}):
            scan(step, jnp.zeros(()), None, length=len(y))

    cube = np.ones((3, 3, 3))
    data = to_arviz(without_sampling(awkward, Y), log_likelihood=True, prior=5)
    assert data.log_likelihood["cube"].dims[2:] == ("school", "year")
    assert "side" not in data.posterior["square"].dims  # either axis could be the plate's
    assert data.log_likelihood["masked"].shape == (16, 8, 3)
    np.testing.assert_array_equal(np.isnan(data.observed_data["masked"]), ~is_seen)
    np.testing.assert_allclose(data.observed_data["series"], Y, rtol=1e-6)
    assert data.prior["gaps"].shape == (1, 5, 5)


def test_a_subsampled_plate_gives_all_its_rows():
    def batched(y):
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("row", len(y), subsample_size=2) as rows:
            numpyro.sample("y", dist.Normal(mu), obs=y[rows])

    mcmc = without_sampling(batched, Y)
    data, mu = to_arviz(mcmc, log_likelihood=True), chains(mcmc)["mu"]
    np.testing.assert_allclose(data.observed_data["y"], Y, rtol=1e-6)
    np.testing.assert_allclose(data.log_likelihood["y"], stats.norm.logpdf(Y, mu[..., None]), 1e-5)


def test_stock_mcmc_and_a_potential_fn():
    mcmc = stock(CBS(potential_fn=lambda z: z[0] ** 2 + jnp.sum(z[1] ** 2)), num_samples=20)
    mcmc.run(KEY, init_params=(0.0, np.zeros(2)))
    data = to_arviz(mcmc)
    assert data.posterior["1"].shape == (1, 20, 2)
    assert data.sample_stats["lp"].shape == (1, 20)
    with pytest.raises(ValueError, match="`prior` needs a NumPyro model"):
        to_arviz(mcmc, prior=True)
    with pytest.raises(ValueError, match=r"with `cbsample\.MCMC`"):
        to_arviz(mcmc, warmup=True)
    assert len(plots.bands(mcmc, "1[1]").lines) == 1
    pyplot.close("all")


def test_no_simulator_is_called_unless_it_must_be(simulate):
    box = simulate()
    mcmc = fit(CBS(simulated.model))
    calls = box.num_calls
    assert diagnose(mcmc).ok
    data = to_arviz(mcmc, warmup=True, log_likelihood=True, posterior_predictive=True)
    assert box.num_calls == calls  # its output is a deterministic site
    assert set(data.warmup_posterior.data_vars) == {"x"}
    assert to_arviz(mcmc, prior=10).prior["predicted"].shape == (1, 10, 2)
    assert box.num_calls == calls + 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coords": {"rows": ROWS}}, r"names \['rows'\], but the dimensions are"),
        ({"coords": {"row": ROWS[:3]}}, "5 values along 'row', which has length 3"),
        ({"dims": {"sigma": ["k"]}}, r"names \['sigma'\]"),
        ({"prior": -1}, "`prior` must be an integer"),
        ({"log_likelihood": "yes"}, "True or False"),
    ],
)
def test_bad_options(whole, options, message):
    with pytest.raises(ValueError, match=message):
        to_arviz(whole[0], **options)


def test_what_a_model_cannot_give():
    def summed_out():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(x + numpyro.sample("k", dist.Bernoulli(0.5))), obs=1.0)

    mcmc = without_sampling(summed_out)
    for group in ("log_likelihood", "posterior_predictive"):
        with pytest.raises(ValueError, match="'k' is summed out"):
            to_arviz(mcmc, **{group: True})
    with pytest.raises(ValueError, match="'x' has an improper prior"):
        to_arviz(mcmc, prior=True)
    mcmc = driver(MFLD(model))
    mcmc.run(KEY, Y, extra_fields=("~z.mu",))
    with pytest.raises(ValueError, match=r"needs the draws of \['mu'\]"):
        to_arviz(mcmc, log_likelihood=True)
