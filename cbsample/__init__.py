"""Exact, tuning-free interacting-particle samplers for NumPyro."""

from cbsample.driver.mcmc import MCMC
from cbsample.errors import ConvergenceWarning
from cbsample.kernels.base import get_particles
from cbsample.kernels.cbs import CBS
from cbsample.kernels.mfld import MFLD

__all__ = ["CBS", "MCMC", "MFLD", "ConvergenceWarning", "get_particles"]
