"""An epidemic, solved by SciPy on all cores. Stop the script at any time, and run it again."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.integrate import odeint

from cbsample import CBS, MCMC, blackbox

POPULATION, DAYS = 1000, np.arange(15.0)


def infected(contact_rate, recovery_rate):
    def slope(state, _):
        susceptible, ill = state
        new_cases = contact_rate * susceptible * ill / POPULATION
        return -new_cases, new_cases - recovery_rate * ill

    path, report = odeint(slope, [POPULATION - 1, 1], DAYS, full_output=True)
    if "successful" not in report["message"]:
        raise RuntimeError(report["message"])  # this point then has zero density
    return path[1:, 1]


solve = blackbox(infected, shape=len(DAYS) - 1, num_workers=-1, timeout=10)


def model(counts):
    contact_rate = numpyro.sample("contact_rate", dist.LogNormal(0, 1))
    recovery_rate = numpyro.sample("recovery_rate", dist.LogNormal(-1, 1))
    numpyro.deterministic("R0", contact_rate / recovery_rate)
    numpyro.sample("counts", dist.Poisson(solve(contact_rate, recovery_rate)), obs=counts)


if __name__ == "__main__":
    counts = np.random.default_rng(0).poisson(infected(1.6, 0.5))  # so R0 is 3.2
    mcmc = MCMC(kernel=CBS(model), checkpoint="epidemic.ckpt")
    mcmc.run(jax.random.key(0), counts)
    mcmc.print_summary(exclude_deterministic=False)
    print(f"{mcmc.num_evaluations:,} calls, of which {mcmc.num_failures} failed")
