"""Warm-up, as pure functions: find the posterior, tune the step, notice when it has settled."""
