"""Several devices and processes, chunked evaluation, and requests that are too large."""

import multiprocessing
import pickle
import socket
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from cbsample import CBS, KSDMFLD, MFLD, compiling
from cbsample.driver.devices import mesh_of, spread
from cbsample.targets import batching
from tests import member, simulated
from tests.helpers import KEY, assert_posterior, chains, driver, fit, model


def assert_same_start(draws, others, tolerance=1e-4):
    """Rounding differs between batch shapes, and grows along a chain."""
    np.testing.assert_allclose(draws["mu"][:, :4], others["mu"][:, :4], atol=tolerance)


def regression(x, y):
    slopes = numpyro.sample("slopes", dist.Normal().expand([x.shape[1]]))
    numpyro.deterministic("total", slopes.sum())
    numpyro.sample("y", dist.Normal(x @ slopes), obs=y)


def regression_target():
    rng = np.random.default_rng(0)
    return MFLD(regression).bind((rng.normal(size=(500, 7)), np.ones(500)), {}, None, 0).target


def test_two_devices_give_the_draws_of_one(kernel):
    mcmc = fit(kernel(model), devices=jax.devices())
    assert_posterior(mcmc)
    assert_same_start(chains(mcmc), chains(fit(kernel(model))))
    assert pickle.loads(pickle.dumps(mcmc)).get_samples().keys() == mcmc.get_samples().keys()


def test_two_devices_give_the_small_ensemble_of_one():
    both, one = (
        fit(KSDMFLD(model, find_modes=False), devices=devices, num_ensembles=1).get_particles()
        for devices in (jax.devices(), None)
    )
    np.testing.assert_allclose(both["mu"], one["mu"], atol=0.02)


def test_each_device_evaluates_its_share():
    target, position = spread(regression_target(), mesh_of(jax.devices())), jnp.ones((46, 7))
    code = jax.jit(type(target).evaluate).lower(target, position).compile().as_text()
    assert "[23,500]" in code and "[46,500]" not in code


def test_two_processes_give_the_draws_of_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    try:
        first, second = processes.map(member.run, range(2), [port] * 2, timeout=240)
    finally:
        processes.kill_workers()  # a deadlock must fail this test, and not hang the suite
    np.testing.assert_array_equal(first["mu"], second["mu"])
    assert_same_start(first, chains(fit(MFLD(model))))


def test_devices_that_cannot_work_are_refused():
    with pytest.raises(TypeError, match="list of different devices"):
        driver(MFLD(model), devices=2)
    with pytest.raises(ValueError, match="give the `blackbox` an `executor`"):
        fit(CBS(simulated.model), devices=jax.devices())


def test_chunks_bound_the_memory_and_keep_the_values(monkeypatch):
    def evaluate(position):
        return target.evaluate(position), target.program.map(position).sites

    target, position = regression_target(), np.random.default_rng(1).normal(size=(203, 7))
    assert target.program.row_values == 500  # not the data's 3,500, which all particles share
    whole = jax.jit(evaluate).lower(position).compile()
    monkeypatch.setattr(batching, "CPU_VALUES", 5000)
    with jax.numpy_rank_promotion("warn"):  # a context of its own, so that it is traced again
        chunked = jax.jit(evaluate).lower(position).compile()
    sizes = [code.memory_analysis().temp_size_in_bytes for code in (chunked, whole)]
    assert sizes[0] < sizes[1] / 5
    for found, expected in zip(
        *(jax.tree.leaves(f(position)) for f in (chunked, whole)), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)


def wide(size):
    numpyro.sample("x", dist.Normal().expand([size]))


def test_requests_that_are_too_large_are_refused_before_compiling(compilations):
    with pytest.raises(ValueError, match=r"draws take 64,000\.0 GB.*Lower `num_samples`"):
        driver(MFLD(wide), num_samples=10**7).run(KEY, 100_000)
    with pytest.raises(ValueError, match="need 20,000,000,000 values"):
        driver(CBS(wide, num_particles=64)).run(KEY, 50_000)
    assert not {"jit(start)", "jit(warm_up)"} & {*compilations}


def test_xla_takes_our_options_also_from_inside_a_trace(monkeypatch):
    """The other tests turn optimisation off, and the options with it."""
    monkeypatch.setattr(compiling, "_is_debugging", lambda: False)
    double = compiling.compiled(lambda x: 2 * x)

    def as_in_a_kernels_init(x):
        with jax.core.eval_context():
            found = float(double(1.0))
        return x + found

    assert jax.jit(as_in_a_kernels_init)(1.0) == 3
