"""Mean-field Langevin steps.

The drift is `Particles.gradient`, and `evaluate` sees the whole ensemble. For a posterior the
drift is ∇V(xᵢ); for a functional F of the ensemble it is N∇ᵢF.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbsample.dynamics.metric import Metric
from cbsample.dynamics.noise import normal_and_uniform
from cbsample.particles import Evaluate, Particles, StepInfo, select

_MAX_LEAPFROG_STEPS = 512
_DIVERGENT_ENERGY_ERROR = 1000.0  # as in NUTS
_DURATION_JITTER = 0.35
_STEP_JITTER = 0.15
_SHORT_STEP_PROB = 0.04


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
        return jnp.clip(steps, 1, _MAX_LEAPFROG_STEPS).astype(jnp.int32)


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
) -> Trajectory:
    """Leapfrog all particles in lockstep, each with its own step size."""
    step = step_sizes[:, None]

    def energy(point: Particles, velocity: Array) -> Array:
        return (point.potential - particles.potential) + jnp.sum(velocity**2, axis=1) / 2

    def leapfrog(_: Array, carry: tuple[Trajectory, Array]) -> tuple[Trajectory, Array]:
        path, force = carry
        halfway = path.velocity + step / 2 * force
        end = evaluate(path.end.position + step * metric.colour(halfway))
        force = -metric.whiten_gradient(end.gradient)
        velocity = halfway + step / 2 * force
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


def propose(
    key: Array,
    evaluate: Evaluate,
    particles: Particles,
    tuning: KineticTuning,
    step_scales: Array | float = 1.0,
) -> tuple[Trajectory, Array, Array]:
    """A trajectory from fresh velocities, its number of steps, and a uniform for each particle."""
    velocity, uniform = normal_and_uniform(key, particles.position.shape, 4)
    duration_jitter = _DURATION_JITTER * (2 * uniform[0, 0] - 1)
    num_steps = tuning.num_steps(duration_jitter)
    step_size = jnp.minimum(tuning.duration * (1 + duration_jitter) / num_steps, tuning.step_size)
    jitter = 1 + _STEP_JITTER * (2 * uniform[:, 1] - 1)
    # Rare short steps free a particle from a region that is too stiff for the shared step.
    jitter = jnp.where(
        uniform[:, 2] < _SHORT_STEP_PROB, 0.05 ** (uniform[:, 2] / _SHORT_STEP_PROB), jitter
    )
    step_sizes = step_size * step_scales * jitter
    path = integrate(evaluate, tuning.metric, particles, velocity, step_sizes, num_steps)
    return path, num_steps, uniform[:, 3]


def metropolis_test(
    particles: Particles, path: Trajectory, num_steps: Array, uniform: Array
) -> tuple[Particles, StepInfo]:
    probability = jnp.where(path.blocked, 0, accept_prob(path.energy_error))
    diverging = path.energy_error > _DIVERGENT_ENERGY_ERROR
    info = StepInfo(probability, diverging, num_steps)
    return select(uniform < probability, path.end, particles), info


def kinetic_step(
    key: Array, evaluate: Evaluate, particles: Particles, tuning: KineticTuning
) -> tuple[Particles, StepInfo]:
    """Refresh the velocities, follow the kinetic dynamics, and accept or reject each particle."""
    return metropolis_test(particles, *propose(key, evaluate, particles, tuning))
