"""Twelve posteriors from posteriordb, written as a user would: no rescaling, no starting values.

The data and reference draws are those of https://github.com/stan-dev/posteriordb (BSD 3-Clause).
"""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro import deterministic, factor, plate, sample
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS


def flat(support=constraints.real, shape=()):
    return dist.ImproperUniform(support, (), shape)


def regression(y, columns, sigma_prior=None):
    design = np.column_stack([np.ones(len(y)), *columns])
    beta = sample("beta", flat(shape=design.shape[1:]))
    sigma = sample("sigma", sigma_prior or flat(constraints.positive))
    sample("y", dist.Normal(design @ beta, sigma), obs=y)


def eight_schools(data):
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    with plate("school", data["J"]):
        theta = deterministic("theta", mu + tau * sample("theta_trans", dist.Normal()))
        sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def kilpisjarvi(data):
    alpha = sample("alpha", dist.Normal(data["pmualpha"], data["psalpha"]))
    beta = sample("beta", dist.Normal(data["pmubeta"], data["psbeta"]))
    sigma = sample("sigma", flat(constraints.positive))
    sample("y", dist.Normal(alpha + beta * data["x"], sigma), obs=data["y"])


def kidiq(data):
    school, iq = data["mom_hs"], data["mom_iq"]
    regression(data["kid_score"], [school, iq, school * iq], dist.HalfCauchy(2.5))


def earn_height(data):
    regression(data["earn"], [data["height"]])


def logmesquite(data):
    sizes = ("diam1", "diam2", "canopy_height", "total_height", "density")
    regression(np.log(data["weight"]), [*(np.log(data[name]) for name in sizes), data["group"]])


def autoregression(data):
    order, y = data["K"], data["y"]
    lags = np.column_stack([y[order - k : -k] for k in range(1, order + 1)])
    alpha = sample("alpha", dist.Normal(0, 10))
    beta = sample("beta", dist.Normal(0, 10).expand([order]))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[order:])


def garch(data):
    mu = sample("mu", flat())
    alpha0 = sample("alpha0", flat(constraints.positive))
    alpha1 = sample("alpha1", flat(constraints.unit_interval))
    beta1 = sample("beta1", flat(constraints.interval(0, 1 - alpha1)))

    def advance(variance, y):
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, variance

    _, variances = lax.scan(advance, data["sigma1"] ** 2, data["y"])
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=data["y"])


def gauss_mix(data):
    mu = sample("mu", flat(constraints.ordered_vector, (2,)))
    factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = sample("theta", dist.Beta(5, 5))
    first, second = (dist.Normal(mu[k], sigma[k]).log_prob(data["y"]) for k in range(2))
    factor("y", jnp.logaddexp(jnp.log(theta) + first, jnp.log1p(-theta) + second).sum())


def lotka_volterra(data, substeps=4):
    prior_mean, prior_sd = np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05])
    theta = sample("theta", dist.TruncatedNormal(prior_mean, prior_sd, low=0))
    z_init = sample("z_init", dist.LogNormal(np.log(10), 1).expand([2]))
    sigma = sample("sigma", dist.LogNormal(-1, 1).expand([2]))

    def slope(z):
        u, v = z
        return jnp.stack([(theta[0] - theta[1] * v) * u, (theta[3] * u - theta[2]) * v])

    def runge_kutta(z, dt):
        k1 = slope(z)
        k2 = slope(z + dt / 2 * k1)
        k3 = slope(z + dt / 2 * k2)
        z += dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(z + dt * k3))
        return z, z

    steps = np.repeat(np.diff(data["ts"], prepend=0) / substeps, substeps)
    path = lax.scan(runge_kutta, z_init, steps)[1][substeps - 1 :: substeps]
    sample("y_init", dist.LogNormal(jnp.log(z_init), sigma), obs=data["y_init"])
    sample("y", dist.LogNormal(jnp.log(path), sigma), obs=data["y"])


def gp_pois_regr(data):
    x = data["x"]
    rho = sample("rho", dist.Gamma(25, 4))
    alpha = sample("alpha", dist.HalfNormal(2))
    white = sample("f_tilde", dist.Normal().expand([len(x)]))
    kernel = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(len(x))
    f = deterministic("f", jnp.linalg.cholesky(kernel) @ white)
    sample("k", dist.Poisson(jnp.exp(f)), obs=data["k"])


def diamonds(data):
    design = data["X"][:, 1:] - data["X"][:, 1:].mean(axis=0)
    b = sample("b", dist.Normal().expand([design.shape[1]]))
    intercept = sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("Y", dist.Normal(intercept + design @ b, sigma), obs=data["Y"])


def radon(data):
    mu_alpha = sample("mu_alpha", dist.Normal(0, 10))
    sigma_alpha = sample("sigma_alpha", dist.HalfNormal(1))
    sigma_y = sample("sigma_y", dist.HalfNormal(1))
    beta = sample("beta", dist.Normal(0, 10).expand([2]))
    with plate("county", data["J"]):
        alpha = mu_alpha + sigma_alpha * sample("alpha_raw", dist.Normal())
    slopes = beta[0] * data["log_uppm"] + beta[1] * data["floor_measure"]
    sample("y", dist.Normal(alpha[data["county_idx"] - 1] + slopes, sigma_y), obs=data["log_radon"])


MODELS = {
    "eight_schools": ("eight_schools-eight_schools_noncentered", eight_schools),
    "kilpisjarvi": ("kilpisjarvi_mod-kilpisjarvi", kilpisjarvi),
    "kidiq": ("kidiq-kidscore_interaction", kidiq),
    "earn_height": ("earnings-earn_height", earn_height),
    "logmesquite": ("mesquite-logmesquite", logmesquite),
    "arK": ("arK-arK", autoregression),
    "garch": ("garch-garch11", garch),
    "gauss_mix": ("low_dim_gauss_mix-low_dim_gauss_mix", gauss_mix),
    "lotka_volterra": ("hudson_lynx_hare-lotka_volterra", lotka_volterra),
    "gp_pois_regr": ("gp_pois_regr-gp_pois_regr", gp_pois_regr),
    "diamonds": ("diamonds-diamonds", diamonds),
    "radon": ("radon_mn-radon_hierarchical_intercept_noncentered", radon),
}


class Posterior(NamedTuple):
    model: Callable
    data: dict
    reference: dict  # {name, indexed from 1: draws}

    def errors(self, draws):
        """The worst error of a mean, in reference sds, and the worst relative error of an sd."""
        found, truth = self.columns(draws), np.column_stack([*self.reference.values()])
        return (
            np.max(np.abs(found.mean(axis=0) - truth.mean(axis=0)) / truth.std(axis=0)),
            np.max(np.abs(found.std(axis=0) / truth.std(axis=0) - 1)),
        )

    def columns(self, draws):
        """Draws as rows, with a column for each of the reference's quantities."""
        found = by_name(draws)
        return np.column_stack([found[name] for name in self.reference])


def is_right(mean_error, sd_error):
    return bool(mean_error <= 0.1 and sd_error <= 0.15)


def by_name(draws):
    """{site: (chain, draw, ...)} as one vector for each of posteriordb's names."""
    result = {}
    for site, values in draws.items():
        values = np.asarray(values, np.float64)
        for index in np.ndindex(values.shape[2:]):
            name = f"{site}[{','.join(str(i + 1) for i in index)}]" if index else site
            result[name] = values[:, :, *index].ravel()
    return result


def read_json(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(path.stem))


def long_nuts_run(model, data, num_samples=200_000, **options):
    with jax.enable_x64():
        mcmc = MCMC(
            NUTS(model, target_accept_prob=0.9, **options),
            num_warmup=2000,
            num_samples=num_samples,
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0), data)
        return by_name(mcmc.get_samples(group_by_chain=True))


def load(root, name, cache):
    """Load a posterior. One without published draws gets a long NUTS run, kept in `cache`."""
    full_name, model = MODELS[name]
    database = Path(root) / "posterior_database"
    raw = read_json(database / "data/data" / f"{full_name.split('-')[0]}.json.zip")
    data = {key: np.array(v) if isinstance(v, list) else v for key, v in raw.items()}
    published = database / "reference_posteriors/draws/draws" / f"{full_name}.json.zip"
    if published.exists():
        chains = read_json(published)
        reference = by_name({key: [chain[key] for chain in chains] for key in chains[0]})
        return Posterior(model, data, reference)
    kept = Path(cache) / f"{full_name}.npz"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        np.savez(kept, **long_nuts_run(model, data))
    return Posterior(model, data, dict(np.load(kept)))
