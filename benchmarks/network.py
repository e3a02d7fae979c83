"""The mean-field network beside one of the same width under Adam: `python -m benchmarks.network`.

The data sets ship with scikit-learn, which credits their authors.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from sklearn import datasets

import cbsample
from benchmarks.samplers import timed
from benchmarks.tables import print_cells, print_header

WIDTH, SPLITS = 256, 3
ADAM_STEPS = 2000
DATA = {
    "diabetes": (datasets.load_diabetes, "squared"),
    "breast cancer": (datasets.load_breast_cancer, "logistic"),
}


def mean_loss(loss, outputs, targets):
    if loss == "squared":
        return jnp.mean((outputs - targets) ** 2)
    return jnp.mean(optax.sigmoid_binary_cross_entropy(outputs, targets))


def mean_field(key, loss, x, y, x_test, **options):
    network = cbsample.functionals.Network(x, y, loss=loss)
    kernel = cbsample.MFLD(functional=network, num_particles=WIDTH, **options)
    mcmc = cbsample.MCMC(kernel, progress_bar=False)
    mcmc.run(key)
    return network.predict(mcmc.get_particles(), x_test)


@jax.jit(static_argnums=1)
def adam(key, loss, x, y, x_test):
    """Standard scaling and initialisation, stopped early on a fifth of the training rows."""
    keys, held = jax.random.split(key), len(y) // 5
    weights = {
        "w": jax.random.normal(keys[0], (x.shape[1], WIDTH)) / x.shape[1] ** 0.5,
        "a": jax.random.normal(keys[1], (WIDTH,)) / WIDTH**0.5,
        "b": jnp.zeros(WIDTH),
        "c": 0.0,
    }

    def predict(weights, rows):
        return jnp.tanh(rows @ weights["w"] + weights["b"]) @ weights["a"] + weights["c"]

    def risk(weights, rows):
        return mean_loss(loss, predict(weights, x[rows]), y[rows])

    optimizer = optax.adam(3e-3)

    def step(carry, _):
        updates, state = optimizer.update(jax.grad(risk)(carry[0], slice(held, None)), carry[1])
        weights = optax.apply_updates(carry[0], updates)
        return (weights, state), (risk(weights, slice(held)), predict(weights, x_test))

    risks, predictions = lax.scan(step, (weights, optimizer.init(weights)), length=ADAM_STEPS)[1]
    return predictions[jnp.argmin(risks)]


TRAINERS = {
    "MFLD": mean_field,
    "MFLD, SVRG": lambda *args: mean_field(*args, estimator="svrg"),
    "Adam": adam,
}


def main():
    print_header("Data", "Training", "Test loss", "Test errors", "Seconds")
    for title, (load, loss) in DATA.items():
        x, y = load(return_X_y=True)
        x = (x - x.mean(axis=0)) / np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
        y = (y - y.mean()) / y.std() if loss == "squared" else y * 1.0
        for name, train in TRAINERS.items():
            records = []
            for seed in range(SPLITS):
                test, rest = np.split(
                    np.random.default_rng(seed).permutation(len(y)), [len(y) // 4]
                )
                outputs, seconds = timed(
                    train, jax.random.key(seed), loss, x[rest], y[rest], x[test]
                )
                wrong = np.mean((outputs > 0) != y[test])
                records.append((mean_loss(loss, outputs, y[test]), wrong, seconds))
            test_loss, wrong, _ = np.mean(records, axis=0)
            errors = f"{wrong:.1%}" if loss == "logistic" else "-"
            print_cells(title, name, f"{test_loss:.3f}", errors, f"{np.median(records, 0)[2]:.1f}")


if __name__ == "__main__":
    main()
