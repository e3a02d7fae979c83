"""Kill runs with SIGKILL at random moments, resume each, and report: `python -m tests.kill_runs DIR`.

The victims are forks of a process that has compiled the sampler, which makes twenty affordable.
"""

import json
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import jax
import numpy as np

from cbsample import CBS
from cbsample.driver import pace
from cbsample.driver.checkpoints import checkpoint
from cbsample.driver.checkpoints.store import Store
from tests.helpers import fit
from tests.simulated import BOX, assert_same_draws, model

NUM_KILLS = 20


def run(path):
    return fit(CBS(model), target_ess=500, num_chains=4, checkpoint=path)


def run_until_killed(path, write_number, delay):
    """The kill comes `delay` after that write begins. A marker file exists during each write."""
    write, count = Store.write, 0

    def marked_write(store, *arguments):
        nonlocal count
        count += 1
        path.with_suffix(".writing").touch()
        if count == write_number:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        write(store, *arguments)
        path.with_suffix(".writing").unlink()

    Store.write = marked_write
    run(path)
    time.sleep(60)


def main(folder):
    warnings.filterwarnings("ignore", "os.fork")
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # a fork has none of XLA's threads
    whole = run(None)
    run(folder / "compiles"), run(folder / "compiles")
    rng, report = np.random.default_rng(0), []
    for number in range(NUM_KILLS):
        path = folder / f"run{number}"
        write_number, delay = rng.integers(1, 45), rng.uniform(0, 0.02 if number % 2 else 0.003)
        if (victim := os.fork()) == 0:
            checkpoint._WORK_PER_WRITE, pace._CHUNK_SECONDS = 0, 0  # a write after every step
            signal.alarm(60)
            try:
                run_until_killed(path, write_number, delay)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1]) == -signal.SIGKILL
        before = BOX.num_calls
        resumed = run(path)
        assert_same_draws(whole, resumed)
        assert resumed.num_evaluations == whole.num_evaluations
        share = (BOX.num_calls - before) / whole.num_evaluations
        report.append({"in_write": path.with_suffix(".writing").exists(), "share_left": share})
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
