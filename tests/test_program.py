"""Traced programs compute what was traced, and compare equal exactly when code can be shared."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

from cbsample.targets.program import Program

pytestmark = pytest.mark.integration
X = np.array([0.3, -0.7], np.float32)

# Each uses its number `c` as data.
USES_OF_DATA = {
    "number": lambda c, x: c * x,
    "integer": lambda c, x: int(c) + x,
    "array": lambda c, x: np.array([c, -c]) * x,
    "key": lambda c, x: x + jax.random.normal(jax.random.key(int(c))),
    "scan": lambda c, x: lax.scan(lambda a, b: (c * a + b * x[0], a), 1.0, x, reverse=True)[1],
    "while": lambda c, x: lax.while_loop(lambda a: a[0] < 5 * c, lambda a: a + c + x, x),
    "cond": lambda c, x: lax.cond(x[0] > 0, lambda: c * x, lambda: x - c),
    "custom rule": lambda c, x: jax.nn.relu(x + c),
    "gradient of an ODE": lambda c, x: jax.grad(
        lambda x: odeint(lambda y, t, c: -c * y, x, jnp.array([0.0, 1.0]), c).sum()
    )(x),
}


def trace(function, c):
    return Program.trace(lambda x: function(c, x), X)


@pytest.mark.parametrize("name", USES_OF_DATA)
def test_new_data_shares_the_structure_and_changes_the_result(name):
    function = USES_OF_DATA[name]
    first, second = trace(function, 1.0), trace(function, 2.0)
    assert first.structure == second.structure
    assert first.checksum() != second.checksum()
    assert first.checksum() == trace(function, 1.0).checksum()
    rows = np.stack([X, -X])
    for c, program in ((1.0, first), (2.0, second)):
        expected = [function(c, jnp.asarray(row)) for row in rows]
        np.testing.assert_allclose(jax.jit(Program.map)(program, rows), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda c, x: x ** int(c + 1),
        lambda c, x: jnp.sin(x) if c > 1 else jnp.cos(x),
        lambda c, x: jax.jit(lambda x: c * x)(x),
        lambda c, x: jax.jit(lambda x: np.array([c, 1]) * x)(x),
        lambda c, x: jax.pure_callback(lambda x: np.float32(c) * x, x, x),
    ],
)
def test_a_changed_computation_is_never_stale(function):
    for c in (1.0, 2.0):
        result = jax.jit(Program.map)(trace(function, c), X[None])[0]
        np.testing.assert_allclose(result, function(c, jnp.asarray(X)), rtol=1e-6)
