"""Warm-up for steps that have nothing to tune: wait until the ensemble has settled."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cbsample.adaptation import window
from cbsample.particles import Particles, when

_FIRST_WINDOW, _LONGEST_WINDOW = 8, 2**20


class BurnIn(NamedTuple):
    settled: Array
    window: window.Window


def init(particles: Particles) -> BurnIn:
    return BurnIn(jnp.array(False), window.open_window(particles, _FIRST_WINDOW))


def update(state: BurnIn, particles: Particles) -> BurnIn:
    def close(state: BurnIn) -> BurnIn:
        summary = window.summarize(state.window)
        length = window.next_length(state.window, _LONGEST_WINDOW)
        settled = window.has_settled(state.window, summary)
        return BurnIn(settled, window.open_window(particles, length, summary))

    state = state._replace(window=window.record(state.window, particles))
    return when(state.window.is_full, close, state)
