"""Parallel calls on local workers, executors and Dask, with crashes and hangs.

The simulators are closures, which travel by value, so that workers import neither JAX nor pytest.
"""

import importlib
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import distributed
import jax
import loky
import numpy as np
import psutil
import pytest

from cbsample import CBS, ConvergenceWarning, blackbox
from cbsample.diagnostics.convergence import assess
from tests.helpers import KEY, chains, driver, fit
from tests.simulated import assert_same_draws, model

POINTS = np.arange(6.0)
TIMEOUT = 1.0
SCALE = 1.0


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["local", "loky", "dask"])
def processes(request):
    if request.param == "loky":
        with loky.ProcessPoolExecutor(2) as executor:
            yield {"executor": executor}
    elif request.param == "dask":
        yield {"executor": request.getfixturevalue("client")}
    else:
        yield {"num_workers": 2}


def is_gone(pid):
    try:
        psutil.Process(pid).wait(20)
    except psutil.NoSuchProcess:
        pass
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_the_function_reaches_each_worker_once_and_is_never_stale(processes, tmp_path, monkeypatch):
    def note_arrival():
        with open(tmp_path / "arrivals", "a") as file:
            print(os.getpid(), file=file)

    class Tag:
        def __reduce__(self):
            return note_arrival, ()

    box = blackbox(lambda x, tag=Tag(): SCALE * x + ("jax" in sys.modules), **processes)  # noqa: B008
    for _ in range(3):
        np.testing.assert_array_equal(jax.vmap(box)(POINTS), POINTS)
    arrivals = (tmp_path / "arrivals").read_text().split()
    assert 0 < len(arrivals) == len(set(arrivals))
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0)
    np.testing.assert_array_equal(jax.vmap(box)(POINTS), 2 * POINTS)


def test_local_workers_follow_an_edited_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for factor in (1, 100):
        (tmp_path / "edited.py").write_text(f"def scale(x): return {factor} * x")
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("edited"))
        assert blackbox(module.scale, num_workers=1)(1.0) == factor


def test_a_crash_is_retried_while_nothing_else_runs(tmp_path):
    def short_of_memory(x):
        if x == 0:
            (tmp_path / "busy").touch()
            time.sleep(2)
            (tmp_path / "busy").unlink()
        return os.abort() if (tmp_path / "busy").exists() else x

    box = blackbox(short_of_memory, num_workers=2)
    with ThreadPoolExecutor(1) as other_ensemble:
        other_ensemble.submit(box, 0.0)
        while not (tmp_path / "busy").exists():
            time.sleep(0.01)
        assert box(1.0) == 1


def test_only_a_repeated_crash_or_hang_is_a_failure(tmp_path):
    def simulator(x):
        marker = tmp_path / str(x)
        is_first = not marker.exists()
        marker.write_text("")
        if x == 1 or (x == 2 and is_first):
            os.abort()
        if x == 3 or (x == 4 and is_first):
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            (tmp_path / f"pids{os.getpid()}").write_text(f"{os.getpid()} {child.pid}")
            child.wait()
        return sys.exit(1) if x == 5 else x

    box = blackbox(simulator, num_workers=2, timeout=TIMEOUT)
    np.testing.assert_array_equal(jax.vmap(box)(POINTS), [0, np.nan, 2, np.nan, 4, np.nan])
    assert [(f.cause, *f.args) for f in box.failures] == [
        ("crash", 1),
        ("timeout", 3),
        ("exception", 5),
    ]
    hung = [int(pid) for path in tmp_path.glob("pids*") for pid in path.read_text().split()]
    assert len(hung) == 6
    assert all(map(is_gone, hung))


def test_waiting_in_an_executors_queue_is_no_timeout():
    release = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(time.sleep, 2.5 * TIMEOUT)
        box = blackbox(
            lambda x: release.wait() if x == 3 else x, executor=executor, timeout=TIMEOUT
        )
        np.testing.assert_array_equal(jax.vmap(box)(POINTS), [0, 1, 2, np.nan, 4, 5])
    release.set()
    assert box.num_calls == 7


def test_an_executor_that_cannot_recover_says_what_can():
    with (
        loky.ProcessPoolExecutor(1) as executor,
        pytest.raises(BrokenExecutor, match="Pass `num_workers=`"),
    ):
        blackbox(lambda x: os._exit(1), executor=executor)(1.0)


def test_a_function_that_cannot_be_sent_says_so():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be sent to other processes"):
        blackbox(lambda x: lock.locked(), num_workers=1)(1.0)


def test_draws_ignore_the_workers_and_their_order(simulate):
    def dawdling(x):
        time.sleep(np.random.default_rng().exponential(2e-4))
        return np.array([np.exp(x[0]), x[0] * 0.5 + x[1]])

    serial = fit(CBS(model), target_ess=300, num_chains=4)
    with ThreadPoolExecutor(5) as executor:
        for options in ({"num_workers": 2}, {"executor": executor}):
            simulate(dawdling, **options)
            assert_same_draws(serial, fit(CBS(model), target_ess=300, num_chains=4))


def test_a_result_counts_if_its_dask_worker_dies_as_it_arrives(client, monkeypatch):
    gather = client._gather

    async def gather_and_lose(futures, *args, **kwargs):
        results = await gather(futures, *args, **kwargs)
        futures[0]._state.lose()
        return results

    box = blackbox(lambda x: 2 * x, executor=client)
    monkeypatch.setattr(client, "_gather", gather_and_lose)
    np.testing.assert_array_equal(jax.vmap(box)(POINTS), 2 * POINTS)


def test_a_run_survives_a_killed_and_a_hung_dask_worker(simulate, client, tmp_path):
    def simulator(x):
        for name, reached in (("killed", x[0] > 1), ("hung", x[0] < -1)):
            if reached and not (tmp_path / name).exists():
                (tmp_path / name).write_text(str(os.getpid()))
                os.kill(os.getpid(), 9) if name == "killed" else time.sleep(600)
        return np.array([np.exp(x[0]), x[0] * 0.5 + x[1]])

    options = {"num_samples": 60, "num_chains": 4}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # they are short
        serial = fit(CBS(model), **options)
        simulate(simulator, executor=client.get_executor(), timeout=TIMEOUT)
        mcmc = fit(CBS(model), **options)
    assert_same_draws(serial, mcmc)
    assert mcmc.num_failures == 0
    assert all(is_gone(int((tmp_path / name).read_text())) for name in ("killed", "hung"))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
def test_ctrl_c_keeps_the_draws_and_ends_the_calls(simulate, options, tmp_path, monkeypatch):
    parent = os.getpid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it

    def simulator(x):
        if (tmp_path / "now").exists():
            try:
                (tmp_path / "now").rename(tmp_path / "sent")
            except FileNotFoundError:
                time.sleep(600)
            os.kill(parent, 2)
            # XLA may run a call of this process on a thread that no signal reaches.
            time.sleep(600 if options else 0.2)
        return np.array([np.exp(x[0]), x[0] * 0.5 + x[1]])

    def interrupt_after_this_look(*arguments):
        (tmp_path / "now").touch()
        return assess(*arguments)._replace(problems=["unfinished"])

    whole = fit(CBS(model), target_ess=500, num_chains=4)
    monkeypatch.setattr("cbsample.driver.stopping.assess", interrupt_after_this_look)
    box = simulate(simulator, **options)
    mcmc = driver(CBS(model), target_ess=500, num_chains=4)
    with pytest.warns(ConvergenceWarning, match="Ctrl-C stopped the run after 150 draws"):
        mcmc.run(KEY)
    np.testing.assert_array_equal(chains(mcmc)["x"], chains(whole)["x"][:, :150])
    assert box.num_failures == 0
    np.testing.assert_array_equal(box(np.zeros(2)), [1, 0])
