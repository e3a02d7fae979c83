"""Traced programs compute what was traced, and compare equal exactly when code can be shared."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

from cbsample.targets import trace_cache
from cbsample.targets.blocks import all_steps
from cbsample.targets.program import Program
from cbsample.targets.target import Layout, Target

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
    "jit": lambda c, x: jax.jit(lambda x: c * x + np.array([c, 1]))(x),
    "checkpoint": lambda c, x: jax.checkpoint(lambda x: c * x)(x),
    "custom rule": lambda c, x: jax.nn.relu(x + c),
    "gradient of an ODE": lambda c, x: jax.grad(
        lambda x: odeint(lambda y, t: -c * y, x, jnp.array([0.0, 1.0])).sum()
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
        lambda c, x: x[int(c) - 1] + x,
        lambda c, x: lax.custom_linear_solve(lambda v: c * v, x, lambda _, b: b / c),
        lambda c, x: jax.pure_callback(lambda x: np.float32(c) * x, x, x),
    ],
)
def test_a_changed_computation_is_never_stale(function):
    assert trace(function, 1.0).checksum() != trace(function, 2.0).checksum()
    for c in (1.0, 2.0):
        result = jax.jit(Program.map)(trace(function, c), X[None])[0]
        np.testing.assert_allclose(result, function(c, jnp.asarray(X)), rtol=1e-6)


RATE = 1.0


def scaled(x, _=None):
    return RATE * x


def scan_body(x, _):
    return scaled(x), None


def loop_body(_, x):
    return scaled(x)


jitted = jax.jit(scaled)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.scan(scan_body, x, length=1)[0],
        lambda x: lax.fori_loop(0, 1, loop_body, x),
        lambda x: lax.cond(x[0] > 0, scaled, scaled, x),
        lambda x: jax.checkpoint(scaled)(x),
        lambda x: jitted(x),
        lambda x: x * jnp.log(odeint(scaled, 1.0, jnp.array([0.0, 1.0]))[1]),
    ],
)
@pytest.mark.parametrize("differentiation", [None, "reverse"])
def test_a_global_in_a_cached_function_is_never_stale(function, differentiation, monkeypatch):
    for rate in (1.0, 2.0):
        monkeypatch.setattr(sys.modules[__name__], "RATE", rate)
        target = Target.trace(lambda x: (function(x).sum(), x), Layout.of(X), differentiation)
        assert target.evaluate(X[None]).potential[0] == pytest.approx(rate * X.sum(), rel=1e-4)


def test_the_trace_cache_is_kept_for_local_loop_bodies_and_library_code():
    def function(x):
        return lax.scan(lambda c, y: (jax.nn.softplus(jnp.where(y > 0, c, y)), None), 0.0, x)[0]

    assert not trace_cache.may_be_stale(function, X)


@pytest.mark.parametrize(("chosen", "used"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_a_gpu_multiplies_in_full_precision_unless_the_user_chose(monkeypatch, chosen, used):
    def density(x):
        return lax.scan(lambda y, _: (jnp.outer(x, x) @ y, None), x, length=2)[0] @ x, x

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_matmul_precision(chosen):
        target = Target.trace(density, Layout.of(X), "reverse")
    steps = all_steps(target.program.structure.block)
    products = [step for step in steps if step.primitive is lax.dot_general_p]
    assert {step.params["precision"] for step in products} == {(lax.Precision[used],) * 2}
