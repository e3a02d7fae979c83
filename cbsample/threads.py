"""Independent pieces of work on all cores. Compiled code and NumPy both release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np


def side_by_side[T](
    function: Callable[[Any], T],
    items: Sequence[Any],
    num_threads: int | None = None,
    on_leaving: Callable[[], None] = lambda: None,
) -> list[T]:
    """`function` of each item. `on_leaving` may hurry the threads, should one of them fail."""
    if len(items) == 1:
        return [function(items[0])]
    # These may be set in the caller's thread alone.
    is_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def in_thread(item: Any) -> T:
        with jax.enable_x64(is_x64), jax.default_device(device):
            return jax.block_until_ready(function(item))

    threads = ThreadPoolExecutor(num_threads or os.cpu_count())
    try:
        return list(threads.map(in_thread, items))
    finally:
        on_leaving()
        threads.shutdown(cancel_futures=True)
