"""Mean-field Langevin steps.

The drift is `Particles.gradient`, and `evaluate` sees the whole ensemble. For a posterior the
drift is ∇V(xᵢ); for a functional F of the ensemble it is N∇ᵢF.
"""

import math
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbsample.dynamics.metric import Metric
from cbsample.dynamics.noise import normal_and_uniform
from cbsample.particles import Evaluate, Particles, Separable, StepInfo, select

_MAX_LEAPFROG_STEPS = 512
_DIVERGENT_ENERGY_ERROR = 1000.0  # as in NUTS
_DURATION_JITTER = 0.35
_STEP_JITTER = 0.15
_LARGEST_ANGLE = 2.2  # towards π the kick grows without bound
_SHORT_STEP_PROB = 0.02
_REFINEMENTS = 3, 7
# Few trajectories fail at once. This divides each refinement plus one, so costs are whole numbers.
_RETRY_BATCHES = 4
FAILED_ENERGY_ERROR = 5.0


def overdamped_step(
    key: Array, evaluate: Evaluate, particles: Particles, step_size: Array, temperature: float
) -> tuple[Particles, StepInfo]:
    """X' = X − ηv + √(2λη) ξ, with step size η and temperature λ (Suzuki, Wu, Nitanda, eq. 6).

    A particle whose move would be invalid stays where it is, and is marked as diverging.
    """
    noise = jax.random.normal(key, particles.position.shape)
    shift = jnp.sqrt(2 * temperature * step_size) * noise - step_size * particles.gradient
    moved = evaluate(particles.position + shift)
    valid = jnp.isfinite(moved.potential)
    rise = (moved.potential - particles.potential) / (1 + temperature * noise.shape[1])
    info = StepInfo(valid.astype(float), rise > _DIVERGENT_ENERGY_ERROR, jnp.int32(1))
    return select(valid, moved, particles), info


class KineticTuning(NamedTuple):
    metric: Metric
    step_size: Array  # the longest leapfrog step
    duration: Array  # the mean trajectory length

    def num_steps(self, jitter: Array | float = _DURATION_JITTER) -> Array:
        """The leapfrog steps in a trajectory; by default, in the longest."""
        steps = jnp.ceil(self.duration * (1 + jitter) / self.step_size)
        return jnp.fmax(jnp.minimum(steps, _MAX_LEAPFROG_STEPS), 1).astype(jnp.int32)


class Trajectory(NamedTuple):
    end: Particles
    velocity: Array
    energy_error: Array  # at the last point before any invalid one
    blocked: Array  # whether it met an invalid point


def integrate(
    evaluate: Evaluate,
    metric: Metric,
    particles: Particles,
    velocity: Array,
    step_sizes: Array,
    num_steps: Array,
    is_whitened: Array | bool = True,
) -> Trajectory:
    """Leapfrog all particles in lockstep, each with its own step size.

    If the metric whitens the target, drifts of sin h and kicks of tan(h/2) follow its Gaussian part
    exactly, whatever its mean. Any drift and kick are reversible and keep volume.
    """
    step = step_sizes[:, None]
    angle = jnp.clip(step * is_whitened, 1e-4, _LARGEST_ANGLE)
    drift, kick = step * (jnp.sin(angle) / angle), step * (jnp.tan(angle / 2) / angle)

    def energy(point: Particles, velocity: Array) -> Array:
        return (point.potential - particles.potential) + jnp.sum(velocity**2, axis=1) / 2

    def leapfrog(_: Array, carry: tuple[Trajectory, Array]) -> tuple[Trajectory, Array]:
        path, force = carry
        halfway = path.velocity + kick * force
        end = evaluate(path.end.position + drift * metric.colour(halfway))
        force = -metric.whiten_gradient(end.gradient)
        velocity = halfway + kick * force
        error = energy(end, velocity) - initial_energy
        # A cliff in the potential with no matching force is a forbidden region in disguise.
        calm = jnp.sum(velocity**2, axis=1) / 2 < initial_energy + _DIVERGENT_ENERGY_ERROR / 2
        cliff = calm & (error > _DIVERGENT_ENERGY_ERROR + jnp.abs(path.energy_error))
        blocked = path.blocked | cliff | ~jnp.isfinite(end.potential)
        error = jnp.where(blocked, path.energy_error, jnp.where(jnp.isnan(error), jnp.inf, error))
        return Trajectory(end, velocity, error, blocked), force

    initial_energy = energy(particles, velocity)
    start = Trajectory(particles, velocity, jnp.zeros_like(step_sizes), jnp.isnan(step_sizes))
    force = -metric.whiten_gradient(particles.gradient)
    return lax.fori_loop(0, num_steps, leapfrog, (start, force))[0]


def accept_prob(energy_error: Array) -> Array:
    return jnp.exp(-jnp.maximum(energy_error, 0))


class Plan(NamedTuple):
    """The random choices of one step."""

    velocity: Array
    step_sizes: Array
    num_steps: Array  # shared, so that the particles stay in lockstep
    refinement: Array  # how many times finer a retry's steps are
    uniforms: Array  # (N, 2), for the two Metropolis tests


def draw_plan(key: Array, tuning: KineticTuning, shape: tuple[int, ...]) -> Plan:
    velocity, uniform = normal_and_uniform(key, shape, 6)
    duration_jitter = _DURATION_JITTER * (2 * uniform[0, 0] - 1)
    num_steps = tuning.num_steps(duration_jitter)
    step_size = jnp.minimum(tuning.duration * (1 + duration_jitter) / num_steps, tuning.step_size)
    jitter = 1 + _STEP_JITTER * (2 * uniform[:, 1] - 1)
    # Rare short steps free a particle from a place that is too stiff even for a retry.
    short = uniform[:, 2] / _SHORT_STEP_PROB
    jitter = jnp.where(short < 1, 0.02**short, jitter)
    refinement = jnp.where(uniform[0, 3] < 0.8, *_REFINEMENTS).astype(jnp.int32)
    return Plan(velocity, step_size * jitter, num_steps, refinement, uniform[:, 4:])


def metropolis_test(
    particles: Particles, path: Trajectory, plan: Plan
) -> tuple[Particles, StepInfo]:
    probability = jnp.where(path.blocked, 0, accept_prob(path.energy_error))
    info = StepInfo(probability, path.energy_error > _DIVERGENT_ENERGY_ERROR, plan.num_steps)
    return select(plan.uniforms[:, 0] < probability, path.end, particles), info


def _retry_prob(path: Trajectory) -> Array:
    failed = path.energy_error > FAILED_ENERGY_ERROR
    return failed * jnp.where(path.blocked, 1, 1 - accept_prob(path.energy_error))


def _retry(
    evaluate: Evaluate, metric: Metric, start: Particles, plan: Plan, first: Trajectory
) -> tuple[Particles, Array, Array]:
    """Where finer steps end, whether that is accepted, and whether they diverged too."""

    def leg(last: Trajectory, refinement: Array) -> tuple[Trajectory, Trajectory]:
        step_sizes, num_steps = plan.step_sizes / refinement, plan.num_steps * refinement
        path = integrate(evaluate, metric, last.end, -last.velocity, step_sizes, num_steps)
        return path, path

    # One scan over both legs, so that the model is compiled once for the two.
    before = first._replace(end=start, velocity=-plan.velocity)
    legs = lax.scan(leg, before, jnp.array([plan.refinement, 1], jnp.int32))[1]
    fine, back = (jax.tree.map(itemgetter(i), legs) for i in range(2))
    ratio = jnp.exp(-fine.energy_error) * _retry_prob(back) / _retry_prob(first)
    accepted = ~fine.blocked & (plan.uniforms[:, 1] < ratio)
    return fine.end, accepted, fine.energy_error > _DIVERGENT_ENERGY_ERROR


def kinetic_step(
    key: Array,
    target: Separable,
    particles: Particles,
    tuning: KineticTuning,
    may_retry: Array | bool = True,
) -> tuple[Particles, StepInfo]:
    """Refresh the velocities, follow the kinetic dynamics, and accept or reject each particle.

    A trajectory that fails is retried with finer steps, so that particles enter and leave stiff
    regions. That is delayed rejection: it is exact because the retry is only accepted as far as
    the coarse trajectory back from its end would have failed too.
    """
    plan, metric = draw_plan(key, tuning, particles.position.shape), tuning.metric
    first = integrate(
        target.evaluate, metric, particles, plan.velocity, plan.step_sizes, plan.num_steps
    )
    moved, info = metropolis_test(particles, first, plan)
    retrying = (_retry_prob(first) > 0) & (plan.uniforms[:, 0] >= info.accept_prob) & may_retry
    num_batches = math.gcd(len(retrying), _RETRY_BATCHES)

    def retry_batch(carry: tuple[Array, Particles, StepInfo]) -> tuple[Array, Particles, StepInfo]:
        waiting, moved, info = carry
        # A particle that waits has been rejected, so it is still at its start.
        rows = lax.top_k(waiting.astype(float), len(waiting) // num_batches)[1]
        is_real, start, *choices = jax.tree.map(
            lambda leaf: leaf[rows] if leaf.ndim else leaf, (waiting, moved, plan, first)
        )
        end, accepted, diverging = _retry(target.of_rows(rows).evaluate, metric, start, *choices)
        end = select(is_real & accepted, end, start)
        diverging = jnp.where(is_real, diverging, info.diverging[rows])
        cost = info.cost + plan.num_steps * (plan.refinement + 1) // num_batches
        return (
            waiting.at[rows].set(False),
            jax.tree.map(lambda old, new: old.at[rows].set(new), moved, end),
            info._replace(diverging=info.diverging.at[rows].set(diverging), cost=cost),
        )

    return lax.while_loop(lambda carry: carry[0].any(), retry_batch, (retrying, moved, info))[1:]


def max_kinetic_cost(tuning: KineticTuning) -> Array:
    return tuning.num_steps() * (max(_REFINEMENTS) + 2)
