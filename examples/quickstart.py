"""Eight schools (Rubin, 1981) with both kernels, summarised by ArviZ."""

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from cbsample import CBS, MCMC, MFLD, diagnose, to_arviz

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
STANDARD_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def eight_schools(standard_errors, effects):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(standard_errors)):
        offset = numpyro.sample("offset", dist.Normal())
        theta = numpyro.deterministic("theta", mu + tau * offset)
        numpyro.sample("effect", dist.Normal(theta, standard_errors), obs=effects)


for kernel in (CBS, MFLD):
    mcmc = MCMC(kernel=kernel(eight_schools))
    mcmc.run(jax.random.key(0), STANDARD_ERRORS, EFFECTS)
    print(f"{kernel.__name__}: {mcmc.num_evaluations:,} evaluations")
    print(diagnose(mcmc))
    print(az.summary(to_arviz(mcmc), var_names=["mu", "tau", "theta"]))
