"""Consensus-based optimisation: `cbsample.minimize`."""
