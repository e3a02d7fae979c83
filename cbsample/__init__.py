"""Exact, tuning-free interacting-particle samplers for NumPyro."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from cbsample import functionals as functionals
    from cbsample import plots as plots
    from cbsample.diagnostics.verdict import diagnose as diagnose
    from cbsample.discrepancy import ksd as ksd
    from cbsample.driver.mcmc import MCMC as MCMC
    from cbsample.errors import CheckpointError as CheckpointError
    from cbsample.errors import ConvergenceWarning as ConvergenceWarning
    from cbsample.export.conversion import to_arviz as to_arviz
    from cbsample.kernels.base import get_particles as get_particles
    from cbsample.kernels.cbs import CBS as CBS
    from cbsample.kernels.ksd_mfld import KSDMFLD as KSDMFLD
    from cbsample.kernels.mfld import MFLD as MFLD
    from cbsample.optimize.minimize import minimize as minimize
    from cbsample.simulators.blackbox import blackbox as blackbox

# Loaded on first use, so that a simulator's workers, which import this package, skip JAX.
_MODULES = {
    "CBS": "kernels.cbs",
    "KSDMFLD": "kernels.ksd_mfld",
    "MCMC": "driver.mcmc",
    "MFLD": "kernels.mfld",
    "CheckpointError": "errors",
    "ConvergenceWarning": "errors",
    "blackbox": "simulators.blackbox",
    "diagnose": "diagnostics.verdict",
    "functionals": "functionals",
    "get_particles": "kernels.base",
    "ksd": "discrepancy",
    "minimize": "optimize.minimize",
    "plots": "plots",
    "to_arviz": "export.conversion",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'cbsample' has no attribute {name!r}")
    module = importlib.import_module(f"cbsample.{_MODULES[name]}")
    return module if name == _MODULES[name] else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
