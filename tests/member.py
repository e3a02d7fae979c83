"""One of two processes that share a run. JAX must not compute before they have met."""

import jax
import pytest

from cbsample import MFLD


def run(number, port):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)
    from tests.helpers import chains, driver, fit, model

    devices = [jax.local_devices(process)[0] for process in range(2)]
    with pytest.raises(ValueError, match="cannot share a `checkpoint`"):
        driver(MFLD(model), devices=devices, checkpoint="never-written")
    draws = chains(fit(MFLD(model), devices=devices))
    jax.distributed.shutdown()
    return draws
