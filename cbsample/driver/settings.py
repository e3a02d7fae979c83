"""The options of `cbsample.MCMC`, checked, and what follows from them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cbsample.driver.devices import mesh_of
from cbsample.driver.run import UNLIMITED
from cbsample.errors import check_count, check_number, check_optional_count

_ESS_PER_CHAIN = 125  # ordinary R-hat needs about this many to fall to 1.01


@dataclass
class Settings:
    """What the user asked for. None leaves the choice to the run."""

    num_warmup: int | None
    num_samples: int | None
    target_ess: int
    max_evaluations: int | None
    num_chains: int | None
    num_ensembles: int | None
    thinning: int
    max_seconds: float | None
    checkpoint: str | os.PathLike | None
    devices: Sequence[Any] | None

    def __post_init__(self) -> None:
        self.thinning = check_count("thinning", self.thinning, 1)
        self.target_ess = check_count("target_ess", self.target_ess, 1)
        self.num_warmup = check_optional_count("num_warmup", self.num_warmup, 0)
        self.num_samples = check_optional_count("num_samples", self.num_samples, self.thinning)
        for name in ("max_evaluations", "num_chains", "num_ensembles"):
            setattr(self, name, check_optional_count(name, getattr(self, name), 1))
        if self.max_seconds is not None:
            self.max_seconds = check_number("max_seconds", self.max_seconds, allow_zero=False)
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(f"`checkpoint` must be a file's path, but it is {self.checkpoint!r}.")
        mesh = mesh_of(self.devices)
        if self.checkpoint is not None and mesh is not None and mesh.is_multi_process:
            raise ValueError(
                "Several processes cannot share a `checkpoint`. Leave it out, or pass "
                "`devices=jax.local_devices()`."
            )
        if self.num_chains and self.num_chains % (self.num_ensembles or 1):
            raise ValueError(
                f"{self.num_chains} chain(s) cannot be shared among {self.num_ensembles} "
                "ensembles. Make `num_chains` a multiple of `num_ensembles`, or leave it out."
            )

    def ensembles(self, default: int) -> int:
        if self.num_ensembles or default == 1:
            return self.num_ensembles or 1
        chains = self.num_chains or default
        return next((n for n in range(default, chains) if chains % n == 0), chains)

    def chains_per_ensemble(self, num_ensembles: int, num_particles: int, report_all: bool) -> int:
        if self.num_chains is not None:
            return self.num_chains // num_ensembles
        enough = max(2, self.target_ess // (_ESS_PER_CHAIN * num_ensembles))
        return num_particles if report_all else min(enough, num_particles)

    def _budget(self, length: int | None, default: int) -> int:
        """The default budget does not cut short a length that the user gave."""
        return min(self.max_evaluations or (default if length is None else UNLIMITED), UNLIMITED)

    def warmup_budget(self, default: int) -> int:
        return self._budget(self.num_warmup, default) // (2 if self.num_warmup is None else 1)

    def sampling_budget(self, default: int, warmup_cost: int) -> int:
        """What is left for sampling."""
        shared = self.max_evaluations is not None or self.num_warmup is None
        return self._budget(self.num_samples, default) - (warmup_cost if shared else 0)
