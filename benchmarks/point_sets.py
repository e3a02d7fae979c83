"""Ways to represent a known target by 128 points. Each gives `run(seed) -> points`.

The peers get for nothing what `KSDMFLD` has to find: exact independent draws to start from or to
thin, and whitened coordinates.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax
from scipy.spatial.distance import pdist

import cbsample

NUM_POINTS = 128
NUM_CANDIDATES = NUM_POINTS**2
SVGD_STEPS = 1000


def draws(target, seed, count=NUM_POINTS):
    return np.asarray(target.distribution.sample(jax.random.key(seed), (count,)))


class Whitened:
    def __init__(self, target):
        self.target, self.transform = target, dist.biject_to(target.distribution.support)
        free = np.asarray(self.transform.inv(draws(target, 2**30, NUM_CANDIDATES)))
        self.centre, self.factor = free.mean(axis=0), np.linalg.cholesky(np.cov(free.T))

    def draws(self, seed, count=NUM_POINTS):
        free = np.asarray(self.transform.inv(draws(self.target, seed, count)))
        return np.linalg.solve(self.factor, (free - self.centre).T).T

    def constrain(self, points):
        return self.transform(self.centre + points @ self.factor.T)

    def log_density(self, point):
        free = self.centre + self.factor @ point
        value = self.transform(free)
        jacobian = jnp.sum(self.transform.log_abs_det_jacobian(free, value))
        return self.target.distribution.log_prob(value) + jacobian


def ksd_mfld(target):
    mcmc = cbsample.MCMC(cbsample.KSDMFLD(target.model), progress_bar=False)

    def run(seed):
        mcmc.run(jax.random.key(seed))
        return mcmc.get_particles()["x"]

    return run


def svgd_optimizer():
    import optax

    return optax.adam(optax.cosine_decay_schedule(0.05, SVGD_STEPS))


def numpyro_svgd(target):
    from numpyro.contrib.einstein import SVGD, RBFKernel

    space = Whitened(target)

    def model():
        flat = dist.Normal(0 * space.centre).to_event(1).mask(False)
        numpyro.factor("density", space.log_density(numpyro.sample("y", flat)))

    optimizer = numpyro.optim.optax_to_numpyro(svgd_optimizer())
    svgd = SVGD(
        model, optimizer, RBFKernel(), NUM_POINTS, {"init_loc_fn": numpyro.infer.init_to_uniform}
    )
    state = svgd.init(jax.random.key(0))

    @jax.jit
    def descend(points):
        start = state._replace(optim_state=optimizer.init({"y_auto_loc": points}))
        end = lax.fori_loop(0, SVGD_STEPS, lambda _, state: svgd.update(state)[0], start)
        return space.constrain(svgd.get_params(end)["y_auto_loc"])

    return lambda seed: descend(space.draws(seed))


def blackjax_svgd(target):
    import blackjax

    space = Whitened(target)
    svgd = blackjax.svgd(jax.grad(space.log_density), svgd_optimizer())

    @jax.jit
    def descend(points):
        start = svgd.step(svgd.init(points))
        end = lax.fori_loop(1, SVGD_STEPS, lambda _, state: svgd.step(state), start)
        return space.constrain(end.particles)

    return lambda seed: descend(space.draws(seed))


def stein_thinning(target):
    from stein_thinning.thinning import thin

    space = Whitened(target)
    score = jax.jit(jax.vmap(jax.grad(space.log_density)))

    def run(seed):
        points = space.draws(seed, NUM_CANDIDATES)
        kept = thin(points, np.asarray(score(points)), NUM_POINTS, preconditioner="med")
        return space.constrain(points[kept])

    return run


def kernel_thinning(target):
    from goodpoints.compress import compresspp_kt

    def run(seed):
        points = draws(target, seed, NUM_CANDIDATES)
        standard = np.ascontiguousarray((points - points.mean(axis=0)) / points.std(axis=0))
        width = 2 * np.median(pdist(standard[:1000], "sqeuclidean"), keepdims=True)
        return points[compresspp_kt(standard, b"gaussian", width, g=4, seed=seed)]

    return run


METHODS = {
    "KSDMFLD": ksd_mfld,
    "NumPyro SVGD": numpyro_svgd,
    "BlackJAX SVGD": blackjax_svgd,
    "Stein thinning": stein_thinning,
    "Kernel thinning": kernel_thinning,
}
