"""Matrix products in the user's functions, which a GPU would round to three digits by default."""

from contextlib import AbstractContextManager, nullcontext

import jax


def full_precision() -> AbstractContextManager:
    """TF32 turns a narrow posterior into a staircase. A precision that the user chose stands."""
    is_chosen = jax.config.values["jax_default_matmul_precision"] is not None
    if is_chosen or jax.default_backend() == "cpu":
        return nullcontext()
    return jax.default_matmul_precision("highest")
