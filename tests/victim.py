"""A run for a process that is to be killed. It imports little, since twenty of them start."""

import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

from cbsample import CBS, MCMC
from cbsample.driver import pace
from cbsample.driver.checkpoints import checkpoint
from cbsample.driver.checkpoints.store import Store


def run(path):
    kernel = CBS(potential_fn=lambda x: jnp.sum(x + jnp.exp(-x)))
    mcmc = MCMC(kernel, checkpoint=path, progress_bar=False)
    mcmc.run(jax.random.key(0), init_params=np.zeros(2))
    return mcmc


def run_until_killed(path, write_number, delay):
    """The kill comes `delay` after that write begins, and at the latest as the next is due.

    A marker file exists during each write.
    """
    jax.config.update("jax_compilation_cache_dir", str(path.parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    checkpoint._FIRST_WAIT = checkpoint._WORK_PER_WRITE = 0
    pace._CHUNK_SECONDS = 0  # a write after every step
    write, count = Store.write, 0

    def marked_write(store, *arguments):
        nonlocal count
        count += 1
        if count > write_number:
            os.kill(os.getpid(), signal.SIGKILL)
        path.with_suffix(".writing").touch()
        if count == write_number:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        write(store, *arguments)
        path.with_suffix(".writing").unlink()

    Store.write = marked_write
    run(path)
    time.sleep(5)
