"""Inverse problems whose log-likelihood is NumPy and SciPy code, with reference draws."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import sparse, stats
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import spsolve

from benchmarks import hard_targets, posteriors


class Prior(NamedTuple):
    """One distribution, for NumPyro and for the peers."""

    numpyro: dist.Distribution
    scipy: stats.rv_continuous


def normal(mean, sd):
    return Prior(dist.Normal(mean, sd), stats.norm(mean, sd))


def half_cauchy(scale):
    return Prior(dist.HalfCauchy(scale), stats.halfcauchy(0, scale))


def half_normal(sd):
    return Prior(dist.HalfNormal(sd), stats.halfnorm(0, sd))


def log_normal(mean, sd):
    return Prior(dist.LogNormal(mean, sd), stats.lognorm(sd, scale=np.exp(mean)))


def positive_normal(mean, sd):
    return Prior(
        dist.TruncatedNormal(mean, sd, low=0), stats.truncnorm(-mean / sd, np.inf, mean, sd)
    )


class Simulator(NamedTuple):
    priors: dict[str, Prior]  # of scalars, under the reference's names
    log_likelihood: Callable  # of the vector of them
    reference: dict[str, np.ndarray]
    derived: Callable = lambda x: {}  # more of the reference's quantities, from vectors in rows
    num_alike: int = 0  # the last parameters, which share a prior and form one site

    def _sites(self):
        sites = [(name, prior.numpyro) for name, prior in self.priors.items()]
        if self.num_alike:
            sites[-self.num_alike :] = [("alike", sites[-1][1].expand([self.num_alike]))]
        return dict(sites)

    def model(self, log_likelihood):
        x = jnp.hstack([numpyro.sample(name, prior) for name, prior in self._sites().items()])
        numpyro.factor("y", log_likelihood(x))

    def rows(self, draws):
        return np.column_stack([draws[name] for name in self._sites()])

    def errors(self, rows):
        """The worst errors of the means and sds of these equally weighted parameter vectors."""
        draws = dict(zip(self.priors, rows.T, strict=True)) | self.derived(rows)
        posterior = posteriors.Posterior(None, {}, self.reference)
        return posterior.errors({name: values[None] for name, values in draws.items()})


def log_normal_density(residual, sd):
    return -np.sum(0.5 * (residual / sd) ** 2 + np.log(sd) * np.ones_like(residual))


def eight_schools(root, cache):
    _, data, reference = posteriors.load(root, "eight_schools", cache)
    priors = {"mu": normal(0, 5), "tau": half_cauchy(5)}
    priors |= {f"theta_trans[{j + 1}]": normal(0, 1) for j in range(8)}
    return Simulator(
        priors,
        lambda x: log_normal_density(data["y"] - x[0] - x[1] * x[2:], data["sigma"]),
        reference,
        lambda x: {f"theta[{j + 1}]": x[:, 0] + x[:, 1] * x[:, 2 + j] for j in range(8)},
    )


def autoregression(root, cache):
    _, data, reference = posteriors.load(root, "arK", cache)
    order, y = data["K"], data["y"]
    lags = np.column_stack([y[order - k : -k] for k in range(1, order + 1)])
    priors = {"alpha": normal(0, 10), **{f"beta[{k + 1}]": normal(0, 10) for k in range(order)}}
    return Simulator(
        priors | {"sigma": half_cauchy(2.5)},
        lambda x: log_normal_density(y[order:] - x[0] - lags @ x[1:-1], x[-1]),
        reference,
    )


def lotka_volterra(root, cache):
    _, data, reference = posteriors.load(root, "lotka_volterra", cache)
    times, observed = np.append(0, data["ts"]), np.log(np.vstack([data["y_init"], data["y"]]))

    def log_likelihood(x):
        a, b, c, d = x[:4]

        def slope(_, z):
            return (a - b * z[1]) * z[0], (d * z[0] - c) * z[1]

        # The tolerances are those of the model that gave the reference draws.
        path = solve_ivp(slope, times[[0, -1]], x[4:6], t_eval=times, rtol=1e-5, atol=1e-3)
        if not path.success or np.any(path.y <= 0):
            return -np.inf
        return log_normal_density(observed - np.log(path.y.T), x[6:])

    rates = [positive_normal(1, 0.5), positive_normal(0.05, 0.05)] * 2
    priors = {f"theta[{k + 1}]": prior for k, prior in enumerate(rates)}
    priors |= {f"z_init[{k}]": log_normal(np.log(10), 1) for k in (1, 2)}
    priors |= {f"sigma[{k}]": log_normal(-1, 1) for k in (1, 2)}
    return Simulator(priors, log_likelihood, reference)


def elliptic_pressure(u1, u2):
    """The problem of Carrillo, Hoffmann, Stuart and Vaes, at x = 1/4 and 3/4."""
    x = np.array([0.25, 0.75])
    return np.multiply.outer(u2, x) + np.multiply.outer(np.exp(-u1), (x - x**2) / 2)


def elliptic(root=None, cache=None):
    y = np.array([27.5, 79.7])
    u1, u2 = (axis.ravel() for axis in np.mgrid[-3.6:-1.2:1500j, 102.5:106.5:1500j])
    energy = np.sum((elliptic_pressure(u1, u2) - y) ** 2, axis=1) / 0.02 + (u1**2 + u2**2) / 200
    weights = np.exp(energy.min() - energy)
    cells = np.random.default_rng(0).choice(len(u1), 200_000, p=weights / weights.sum())
    return Simulator(
        {"u1": normal(0, 10), "u2": normal(0, 10)},
        lambda x: log_normal_density(y - elliptic_pressure(*x), 0.1),
        {"u1": u1[cells], "u2": u2[cells]},
    )


def failing_elliptic(root=None, cache=None):
    """The solver raises on half of the prior's mass, and of NumPyro's usual starts."""
    whole = elliptic()

    def log_likelihood(x):
        if x[0] > 0:
            raise RuntimeError("The solver did not converge.")
        return whole.log_likelihood(x)

    return whole._replace(log_likelihood=log_likelihood)


def darcy(root, cache, cells=16, modes=4):
    """−∇·(a∇p) = 100 on the unit square. The log of a is a sum of 16 cosine modes.

    The pressure is observed at 49 points, with noise of about 2% of its peak.
    """
    nodes, edges = np.arange(1, cells) / cells, (np.arange(cells) + 0.5) / cells
    step = sparse.diags([1.0, -1.0], [0, -1], (cells, cells - 1)) * cells
    same = sparse.eye(cells - 1)
    gradient = sparse.vstack([sparse.kron(step, same), sparse.kron(same, step)]).tocsr()
    waves = np.arange(modes)
    along, across = (np.cos(np.pi * np.outer(points, waves)) for points in (edges, nodes))
    amplitude = 12 / (9 + np.pi**2 * np.add.outer(waves**2, waves**2).ravel())
    basis = np.vstack([np.kron(along, across), np.kron(across, along)]) * amplitude
    source, noise = np.full(len(nodes) ** 2, 100.0), 0.15
    sensors = np.arange(source.size).reshape(len(nodes), -1)[1::2, 1::2].ravel()

    def pressure(x):
        matrix = gradient.T @ gradient.multiply(np.exp(basis @ x)[:, None])
        return spsolve(matrix.tocsc(), source)[sensors]

    rng = np.random.default_rng(0)
    y = pressure(rng.normal(size=modes**2)) + noise * rng.normal(size=sensors.size)

    def differentiable_model(dense):
        x = numpyro.sample("u", dist.Normal().expand([modes**2]))
        rows, columns, edge, value = dense
        conductance = value * jnp.exp(basis @ x)[edge]
        matrix = jnp.zeros((source.size,) * 2).at[rows, columns].add(conductance)
        numpyro.sample("y", dist.Normal(jnp.linalg.solve(matrix, source)[sensors], noise), obs=y)

    kept = Path(cache) / "darcy.npz"
    if not kept.exists():
        full = gradient.toarray()
        edge, rows, columns = np.nonzero(full[:, :, None] * full[:, None, :])
        entries = rows, columns, edge, full[edge, rows] * full[edge, columns]
        draws = posteriors.long_nuts_run(differentiable_model, entries, 10_000, dense_mass=True)
        kept.parent.mkdir(parents=True, exist_ok=True)
        np.savez(kept, **draws)
    return Simulator(
        {f"u[{k + 1}]": normal(0, 1) for k in range(modes**2)},
        lambda x: log_normal_density(y - pressure(x), noise),
        dict(np.load(kept)),
    )


def bananas(dimension, root=None, cache=None):
    _, rotation, reference = hard_targets.bananas(dimension)
    return Simulator(
        dict.fromkeys(reference, normal(0, hard_targets.PRIOR_SD)),
        partial(hard_targets.banana_log_likelihood, rotation=rotation),
        reference,
    )


def gp_pois_regr(root, cache):
    _, data, reference = posteriors.load(root, "gp_pois_regr", cache)
    squared_gaps, size = np.subtract.outer(data["x"], data["x"]) ** 2, len(data["x"])

    def log_rates(x):
        kernel = x[1] ** 2 * np.exp(-squared_gaps / (2 * x[0] ** 2)) + 1e-10 * np.eye(size)
        return np.linalg.cholesky(kernel) @ x[2:]

    def log_likelihood(x):
        f = log_rates(x)
        return np.sum(data["k"] * f - np.exp(f))

    def derived(rows):
        return {f"f[{j + 1}]": f for j, f in enumerate(np.transpose([*map(log_rates, rows)]))}

    priors = {"rho": Prior(dist.Gamma(25, 4), stats.gamma(25, scale=0.25)), "alpha": half_normal(2)}
    priors |= {f"f_tilde[{j + 1}]": normal(0, 1) for j in range(size)}
    return Simulator(priors, log_likelihood, reference, derived)


def radon(root, cache):
    _, data, reference = posteriors.load(root, "radon", cache)
    priors = {"mu_alpha": normal(0, 10), "sigma_alpha": half_normal(1), "sigma_y": half_normal(1)}
    priors |= {f"beta[{k}]": normal(0, 10) for k in (1, 2)}
    priors |= {f"alpha_raw[{j + 1}]": normal(0, 1) for j in range(data["J"])}

    def log_likelihood(x):
        slopes = x[3] * data["log_uppm"] + x[4] * data["floor_measure"]
        intercepts = x[0] + x[1] * x[5:][data["county_idx"] - 1]
        return log_normal_density(data["log_radon"] - intercepts - slopes, x[2])

    return Simulator(priors, log_likelihood, reference, num_alike=data["J"])


PROBLEMS = {
    "eight_schools": eight_schools,
    "arK": autoregression,
    "lotka_volterra": lotka_volterra,
    "elliptic": elliptic,
    "darcy": darcy,
    "failing_elliptic": failing_elliptic,
    "banana": partial(bananas, 2),
    "rotated_bananas": partial(bananas, 10),
    "gp_pois_regr": gp_pois_regr,
    "radon": radon,
}
