"""Calling code that JAX cannot trace: in parallel, and whatever goes wrong with it."""
