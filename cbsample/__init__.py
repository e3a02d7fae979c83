"""Exact, tuning-free interacting-particle samplers for NumPyro."""

from cbsample import functionals
from cbsample.discrepancy import ksd
from cbsample.driver.mcmc import MCMC
from cbsample.errors import ConvergenceWarning
from cbsample.kernels.base import get_particles
from cbsample.kernels.cbs import CBS
from cbsample.kernels.ksd_mfld import KSDMFLD
from cbsample.kernels.mfld import MFLD

__all__ = [
    "CBS",
    "KSDMFLD",
    "MCMC",
    "MFLD",
    "ConvergenceWarning",
    "functionals",
    "get_particles",
    "ksd",
]
