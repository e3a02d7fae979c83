"""NumPyro's and BlackJAX's samplers, as functions `run(seed) -> Result`.

They get every advantage that a careful user could arrange: loops compiled whole with the data as
constants, an independent copy on each core, free convergence checks, and no overshoot.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from blackjax.adaptation import laps as late_adjusted
from blackjax.adaptation import laps_burn_in
from blackjax.eca import eca_step
from blackjax.mcmc import integrators
from jax import lax
from jax.flatten_util import ravel_pytree
from numpyro.infer import AIES, ESS, NUTS
from numpyro.infer.util import constrain_fn, initialize_model

from benchmarks.samplers import Result, min_ess, timed

ON_CPU = jax.default_backend() == "cpu"
_MOST_DRAWS, _MOST_VALUES = 256_000, 2**26


def peer(posterior, target_ess, build, num_chains=1, num_copies=None):
    """One that has not converged after `most_seconds` of sampling is rated on the draws it has.

    `build(potential, dimension)` gives `warm_up(key, starts) -> state` and
    `step(key, state) -> (state, positions of shape (chain, d), evaluations)`.
    """
    num_copies = num_copies or (len(os.sched_getaffinity(0)) if ON_CPU else 1)
    info = initialize_model(jax.random.key(0), posterior.model, model_args=(posterior.data,))
    example, unravel = ravel_pytree(info.param_info.z)
    num_chains = num_chains(example.size) if callable(num_chains) else num_chains
    length = int(np.clip(2**18 // (num_chains * example.size), 25, 250))

    def potential(position):
        return info.potential_fn(unravel(position))

    def constrain(position):
        # NumPyro's own `postprocess_fn` misses supports that depend on other sites.
        values = unravel(position)
        return constrain_fn(
            posterior.model, (posterior.data,), {}, values, return_deterministic=True
        )

    warm_up, step = build(potential, example.size)

    def start(key):
        """NumPyro's usual start, redrawn where it is invalid, and then the warm-up."""
        start_key, key = jax.random.split(key)
        shape = 2 * num_chains + 16, example.size
        points = jax.random.uniform(start_key, shape, minval=-2, maxval=2)
        invalid = ~jnp.isfinite(jax.vmap(potential)(points))
        state = warm_up(key, points[jnp.argsort(invalid)[:num_chains]])
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)

    def chunk(key, state):
        def body(state, key):
            state, *outputs = step(key, state)
            return state, outputs

        state, (positions, costs) = lax.scan(body, state, jax.random.split(key, length))
        return state, jax.vmap(jax.vmap(constrain))(positions.swapaxes(0, 1)), costs.sum()

    lowered = jax.jit(start).lower(jax.random.key(0))
    chunk = jax.jit(chunk).lower(jax.random.key(0), lowered.out_info).compile()
    start, threads = lowered.compile(), ThreadPoolExecutor(num_copies)

    def on_each_core(function, *arguments):
        def call(*each):
            return jax.block_until_ready(function(*each))

        return timed(lambda: list(threads.map(call, *arguments)))

    def run(seed, most_seconds=5.0):
        keys = (list(row) for row in jax.random.split(jax.random.key(seed), (4000, num_copies)))
        states, warmup_seconds = on_each_core(start, next(keys))
        blocks, evaluations, seconds, next_check = [], 0, 0.0, 1.0
        for row in keys:
            results, elapsed = on_each_core(chunk, row, states)
            states, parts, costs = zip(*results, strict=True)
            blocks.append(jax.tree.map(lambda *each: np.concatenate(each), *parts))
            evaluations, seconds = evaluations + int(np.sum(costs)), seconds + elapsed
            count = len(blocks) * length * num_chains * num_copies
            is_full = count >= min(_MOST_DRAWS, _MOST_VALUES // example.size)
            spent = seconds > most_seconds or is_full
            if spent or len(blocks) >= next_check:
                draws = jax.tree.map(lambda *each: np.concatenate(each, axis=1), *blocks)
                ess = np.nan_to_num(min(min_ess(draws)), posinf=1)  # no chain may have moved
                if spent or ess >= target_ess:
                    break
                next_check = len(blocks) * np.clip(target_ess / ess, 1, 8)
        return Result(draws, evaluations, warmup_seconds + seconds * target_ess / ess)

    return run


def _repeat(step, state, count):
    return lax.fori_loop(0, count, lambda _, state: step(state), state)


def numpyro_nuts(potential, dimension, **options):
    kernel = NUTS(potential_fn=potential, **options)

    def sample(state):
        return kernel.sample(state, (), {})

    def warm_up(key, points):
        keys = key if len(points) == 1 else jax.random.split(key, len(points))
        starts = points[0] if len(points) == 1 else points
        return _repeat(sample, kernel.init(keys, 1000, starts, (), {}), 1000)

    def step(key, state):
        state = sample(state)
        return state, jnp.atleast_2d(state.z), jnp.sum(state.num_steps)

    return warm_up, step


def _about_optimum(potential, points):
    """A small ball about the best of four optima, as emcee's authors start it."""
    solver = optax.lbfgs()

    def update(carry):
        position, state = carry
        value, grad = optax.value_and_grad_from_state(potential)(position, state=state)
        options = {"value": value, "grad": grad, "value_fn": potential}
        change, state = solver.update(grad, state, position, **options)
        return jnp.where(potential(position + change) < value, position + change, position), state

    ends = lax.map(lambda x: _repeat(update, (x, solver.init(x)), 60)[0], points[:4])
    return ends[jnp.nanargmin(jax.vmap(potential)(ends))] + 1e-3 * points


def numpyro_ensemble(kernel_class, num_warmup, potential, dimension):
    def started(key, points):
        """Its `init` keeps traced values, so each trace needs its own kernel."""
        # Shuffling the walkers would hide their autocorrelation from the ESS.
        kernel = kernel_class(potential_fn=potential, randomize_split=False)
        state = kernel.init(jax.random.split(key, len(points)), num_warmup, points, (), {})
        return lambda state: kernel.sample(state, (), {}), state

    def step(key, state):
        state = started(key, state.z)[0](state)
        return state, state.z, len(state.z) * (kernel_class is AIES)  # ESS does not say

    def warm_up(key, points):
        return _repeat(*started(key, _about_optimum(potential, points)), num_warmup)

    return warm_up, step


def low_rank_nuts(potential, dimension):
    def log_density(position):
        return -potential(position)

    def warm_up(key, points):
        adaptation = blackjax.window_adaptation_low_rank(
            blackjax.nuts, log_density, max_rank=min(dimension, 30), gradient_based_init=True
        )
        return tuple(adaptation.run(key, points[0], 400)[0])

    def step(key, carry):
        state, parameters = carry
        state, info = blackjax.nuts(log_density, **parameters).step(key, state)
        return (state, parameters), state.position[None], info.num_integration_steps

    return warm_up, step


def _each_chain(kernel, key, states):
    return jax.vmap(kernel)(jax.random.split(key, len(states.position)), states)


def _descended(potential, points):
    """A hundred steps of Adam, as MEADS's authors start it, with some of the spread put back."""
    adam = optax.adam(0.05)

    def update(carry):
        change, state = adam.update(jnp.nan_to_num(jax.grad(potential)(carry[0])), carry[1])
        return carry[0] + change, state

    return jax.vmap(lambda x: _repeat(update, (x, adam.init(x)), 100)[0])(points) + 0.1 * points


def chees(potential, dimension):
    functions = {}

    def log_density(position):
        return -potential(position)

    def warm_up(key, points):
        adaptation = blackjax.chees_adaptation(
            log_density, len(points), mass_matrix_estimation="diagonal", max_leapfrog_steps=512
        )
        optimizer = optax.adam(0.05, b1=0, b2=0.95)
        states, found = adaptation.run(key, _descended(potential, points), 0.1, optimizer, 400)[0]
        functions.update({name: found.pop(name) for name in list(found) if name.endswith("_fn")})
        return states, found

    def step(key, carry):
        kernel = blackjax.dynamic_hmc(log_density, **carry[1], **functions)
        states, info = _each_chain(kernel.step, key, carry[0])
        return (states, carry[1]), states.position, info.num_integration_steps.sum()

    return warm_up, step


def meads(potential, dimension, thinning=5):
    def log_density(position):
        return -potential(position)

    def warm_up(key, points):
        adaptation = blackjax.meads_adaptation(log_density, len(points))
        return tuple(adaptation.run(key, _descended(potential, points), 1000)[0])

    def step(key, carry):
        kernel = blackjax.ghmc(log_density, **carry[1])
        states = lax.scan(
            lambda states, key: (_each_chain(kernel.step, key, states)[0], None),
            carry[0],
            jax.random.split(key, thinning),
        )[0]
        return (states, carry[1]), states.position, thinning * len(states.position)

    return warm_up, step


def laps(potential, dimension, first_phase=500, second_phase=15, steps_per_sample=15):
    """`blackjax.laps` from its parts. It cannot be compiled whole, and keeps one draw a chain."""
    is_large = dimension > 200
    scheme = integrators.omelyan_coefficients if is_large else integrators.mclachlan_coefficients
    adjusted = blackjax.mcmc.adjusted_mclmc.build_kernel(
        integrator=integrators.generate_isokinetic_integrator(scheme)
    )

    def log_density(position):
        return -potential(position)

    def adjusted_step(variances, key, state, step_size):
        return adjusted(
            rng_key=key,
            state=state,
            logdensity_fn=log_density,
            step_size=step_size,
            integration_steps_params=(steps_per_sample,),
            inverse_mass_matrix=variances,
            L_proposal_factor=1.25,
        )

    def adapt(key, kernel, adaptation, states, length):
        count = len(states.position)
        step = eca_step(kernel, adaptation.summary_statistics_fn, adaptation.update, count)

        def on_device(key):
            keys = jax.random.split(key, (length, count + 1))
            inputs = jnp.arange(length), keys[:, 1:], keys[:, 0]
            return lax.scan(step, (states, adaptation.initial_state), inputs)[0]

        found = jax.vmap(on_device, axis_name="chains")(key[None])
        return jax.tree.map(lambda leaf: leaf[0], found)

    def warm_up(key, points):
        first, second = jax.random.split(key)
        values, slopes = jax.vmap(jax.value_and_grad(log_density))(points)
        signs = jnp.where(jnp.mean(-points * slopes, axis=0) < 1, -1, 1)
        velocity = signs * slopes / jnp.linalg.norm(slopes, axis=1, keepdims=True)
        states, found = adapt(
            first,
            laps_burn_in.build_kernel(log_density, dimension),
            laps_burn_in.Adaptation(dimension, True, 1.9, bias_type=3, save_num=first_phase // 5),
            integrators.IntegratorState(points, velocity, values, slopes),
            first_phase,
        )
        variances = found.inverse_mass_matrix
        found = found._replace(step_size=found.step_size / jnp.sqrt(variances.mean()))
        states, found = adapt(
            second,
            lambda key, state, tuning: adjusted_step(variances, key, state, tuning.step_size),
            late_adjusted.Adaptation(
                found, second_phase, steps_per_sample, 0.9 if is_large else 0.7
            ),
            blackjax.mcmc.hmc.HMCState(states.position, states.logdensity, states.logdensity_grad),
            second_phase,
        )
        return states, variances, found.step_size

    def step(key, carry):
        states, variances, step_size = carry
        kernel = partial(adjusted_step, variances, step_size=step_size)
        states = _each_chain(lambda key, state: kernel(key, state), key, states)[0]
        cost = len(scheme) // 2 * steps_per_sample * len(states.position)
        return (states, variances, step_size), states.position, cost

    return warm_up, step


def _walkers(dimension):
    return max(32, 2 * dimension + 2)


def _chains(on_cpu):
    return on_cpu if ON_CPU else 256


GRADIENT_PEERS = {
    "NUTS-low-rank": partial(peer, build=low_rank_nuts),
    "NUTS": partial(peer, build=numpyro_nuts),
    "NUTS-dense": partial(peer, build=partial(numpyro_nuts, dense_mass=True)),
    "NUTS-vectorized": partial(peer, build=numpyro_nuts, num_chains=_chains(8)),
    "ChEES": partial(peer, build=chees, num_chains=_chains(8)),
    "MEADS": partial(peer, build=meads, num_chains=_chains(32)),
    "LAPS": partial(peer, build=laps, num_chains=_chains(32)),
}
ENSEMBLE_PEERS = {
    "AIES": partial(peer, build=partial(numpyro_ensemble, AIES, 2000), num_chains=_walkers),
    "ESS": partial(peer, build=partial(numpyro_ensemble, ESS, 500), num_chains=_walkers),
}
