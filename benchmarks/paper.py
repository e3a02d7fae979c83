"""The claims of Suzuki, Wu and Nitanda, measured: `python -m benchmarks.paper`.

The functional is a network of linear neurons with squared loss and r = λ₁‖x‖². Its minimiser is
Gaussian, with the ridge solution m* as mean and variance λ/2λ₁.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import cbsample
from benchmarks.tables import print_cells, print_header

ROWS, DIMENSION, BATCH_SIZE = 4096, 5, 16
DECAY, TEMPERATURE = 0.1, 1e-3
_rng = np.random.default_rng(0)
INPUTS = _rng.normal(size=(ROWS, DIMENSION)) * np.linspace(0.2, 1, DIMENSION)
TARGETS = INPUTS.sum(axis=1) + _rng.normal(size=ROWS)
GRAM = INPUTS.T @ INPUTS / ROWS
CURVATURE = GRAM + DECAY * np.eye(DIMENSION)
BEST_MEAN = np.linalg.solve(CURVATURE, INPUTS.T @ TARGETS / ROWS)
BEST_VARIANCE = TEMPERATURE / (2 * DECAY)


def loss(particles, batch):
    return jnp.mean((batch[0] @ particles.mean(axis=0) - batch[1]) ** 2)


def paths(seed, num_steps, thinning=1, **options):
    """(particle, step, d), from the paper's step."""
    functional = cbsample.functionals.Functional(
        loss,
        data=(INPUTS, TARGETS),
        regularizer=DECAY,
        init=lambda key: jax.random.normal(key, (DIMENSION,)),
    )
    kernel = cbsample.MFLD(functional=functional, temperature=TEMPERATURE, **options)
    lengths = {"num_warmup": 0, "num_samples": num_steps, "thinning": thinning}
    mcmc = cbsample.MCMC(kernel, progress_bar=False, **lengths)
    with warnings.catch_warnings(action="ignore", category=cbsample.ConvergenceWarning):
        mcmc.run(jax.random.key(seed))
    return mcmc.get_samples(group_by_chain=True)


def excess(paths):
    """The objective's excess that comes from the ensemble's mean, at each step."""
    error = paths.mean(axis=0) - BEST_MEAN
    return np.einsum("ti,ij,tj->t", error, CURVATURE, error)


def particle_error():
    step_size, spans = 0.05, [(500, 2000), (2000, 8000), (8000, 32_000)]
    rates = 2 * np.linalg.eigvalsh(CURVATURE)
    theory = np.sum(TEMPERATURE / 2 / (1 - step_size * rates / 2))
    print_header("N", *(f"N × excess / theory, steps {a:,} to {b:,}" for a, b in spans))
    for size in (4, 16, 64, 256, 1024):
        runs = [
            paths(s, spans[-1][1], 20, num_particles=size, step_size=step_size) for s in range(8)
        ]
        errors = size * np.mean([excess(run) for run in runs], axis=0) / theory
        print_cells(size, *(f"{errors[a // 20 : b // 20].mean():.2f}" for a, b in spans))


def step_size_bias():
    print_header("η", "Relative bias of the variance", "Standard error", "Bias / η", "Theory")
    for step_size in (0.05, 0.1, 0.2, 0.4, 0.8):
        run = paths(0, 40_000, 40, num_particles=1024, step_size=step_size)[:, 100:]
        biases = run.var(axis=0, ddof=1).mean(axis=1) / BEST_VARIANCE - 1
        error = biases.reshape(20, -1).mean(axis=1).std(ddof=1) / 20**0.5
        bias, theory = biases.mean(), DECAY / (1 - DECAY * step_size)
        print_cells(
            step_size, f"{bias:.4f}", f"{error:.4f}", f"{bias / step_size:.3f}", f"{theory:.3f}"
        )


def gradient_savings():
    size, period = 64, ROWS // BATCH_SIZE
    tolerance = 10 * DIMENSION * TEMPERATURE / (2 * size)  # ten times the particle error
    rows_per_step = {"full": ROWS, "sgd": BATCH_SIZE, "svrg": 2 * BATCH_SIZE}
    print_header("Estimator", "Best η", "Steps", "Row gradients", "Passes over the data")
    for estimator, per_step in rows_per_step.items():
        options = {"estimator": estimator, "num_particles": size}
        options |= {} if estimator == "full" else {"batch_size": BATCH_SIZE}
        found = []
        for step_size in 0.8 / 2 ** np.arange(12):
            num_steps = int(40 / step_size)
            try:
                runs = [paths(seed, num_steps, step_size=step_size, **options) for seed in range(8)]
            except ValueError:  # it diverged
                continue
            errors = np.mean([excess(run) for run in runs], axis=0)
            if errors[num_steps // 2 :].mean() < tolerance:  # so it stays there
                steps = np.argmax(errors < tolerance) + 1
                anchors = -(-steps // period) if estimator == "svrg" else 0
                found.append((steps * per_step + anchors * ROWS, step_size, steps))
                if found[-1] > min(found):
                    break
        cost, step_size, steps = min(found)
        print_cells(estimator, f"{step_size:.2g}", f"{steps:,}", f"{cost:,}", f"{cost / ROWS:.1f}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    particle_error()
    step_size_bias()
    gradient_savings()
