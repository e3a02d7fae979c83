"""Mean-field objectives for `MFLD(functional=...)`."""

from cbsample.functionals.base import Functional
from cbsample.functionals.ksd import KSD
from cbsample.functionals.mmd import MMD
from cbsample.functionals.network import Network
from cbsample.functionals.stein import RadialKernel

__all__ = ["KSD", "MMD", "Functional", "Network", "RadialKernel"]
