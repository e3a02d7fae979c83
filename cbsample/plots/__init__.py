"""Pictures of the ensemble, which ArviZ lacks. Each takes a run, and accepts Matplotlib's `ax`.

A quantity is named as in ArviZ's summary, such as "mu" or "theta[3]", counting from 0.
"""

from cbsample.plots.ensemble import animate, bands, particles
from cbsample.plots.simulator import failures
from cbsample.plots.tuning import adaptation, objective

__all__ = ["adaptation", "animate", "bands", "failures", "objective", "particles"]
