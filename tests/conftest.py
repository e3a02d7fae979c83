import os
from pathlib import Path

# Two devices make `chain_method="parallel"` real. The rest trades run time for compile time.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["MPLBACKEND"] = "agg"

import jax
import pytest
from hypothesis import settings

from cbsample import CBS, MFLD, blackbox
from tests import simulated

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def room_to_compile():
    """Compiled code takes memory maps, and at Linux's limit of 65,530 XLA crashes."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture(params=[CBS, MFLD])
def kernel(request):
    return request.param


@pytest.fixture
def simulate(monkeypatch):
    """Puts a function and options behind the black box of `simulated.model`, and returns its log.

    A new black box would compile the sampler again in each test.
    """

    def replace(function=simulated.solve, **options):
        new = blackbox(function, 2, **options)._simulator
        for name in ("function", "pool", "vectorized", "logs", "num_calls", "failures_in_a_row"):
            monkeypatch.setattr(simulated.BOX._simulator, name, getattr(new, name))
        return simulated.BOX

    return replace


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def compilations():
    """The name of each function that XLA compiles."""
    events = []

    def listen(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            events.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
