"""Arrays as `xarray.Dataset`s, under ArviZ's conventions for names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray

from cbsample.diagnostics.quantities import by_site

SAMPLE_DIMS = "chain", "draw"


def _storable(name: str) -> str:
    """A slash, as `handlers.scope` gives, would mean a group in a netCDF file."""
    return name.replace("/", ".")


class Labels:
    """The names of the sites' axes, from their plates or from the user, and their coordinates."""

    def __init__(
        self,
        axes: dict[str, dict[int, str]],
        dims: Mapping[str, Sequence[str]],
        coords: Mapping[str, Any],
    ) -> None:
        self._axes, self._dims = axes, dims
        self._coords = {_storable(name): np.asarray(values) for name, values in coords.items()}
        self._sites: set[str] = set()
        self._used: set[str] = set()

    def _dims_of(self, site: str, shape: tuple[int, ...], plates: dict[int, str]) -> list[str]:
        names = [plates.get(axis) for axis in range(-len(shape), 0)]
        names = [f"{name}_dim" if name in SAMPLE_DIMS else name for name in names]
        given = self._dims.get(site, ())
        given = [given] if isinstance(given, str) else list(given)
        if f"{site}_unmasked" not in names:
            names[: len(given)] = given[: len(shape)]
        return [_storable(name or f"{site}_dim_{i}") for i, name in enumerate(names)]

    def dataset(
        self,
        values: Any,
        leading: tuple[str, ...] = SAMPLE_DIMS,
        axes: dict[str, dict[int, str]] | None = None,
        **coords: Any,
    ) -> xarray.Dataset:
        variables, sizes = {}, dict[str, int]()
        for site, leaf in by_site(values).items():
            array = np.asarray(leaf)
            plates = (axes or self._axes).get(site, {})
            dims = [*leading, *self._dims_of(site, array.shape[len(leading) :], plates)]
            if site in dims or site in SAMPLE_DIMS:
                raise ValueError(f"Site '{site}' has the name of a dimension. Rename one of them.")
            for dim, size in zip(dims, array.shape, strict=True):
                expected = len(self._coords[dim]) if dim in self._coords else sizes.get(dim, size)
                if size != expected:
                    raise ValueError(
                        f"Site '{site}' has {size} values along '{dim}', which has length "
                        f"{expected}. Check `coords` and `dims`."
                    )
                sizes[dim] = size
            variables[_storable(site)] = dims, array
            self._sites.add(site)
        self._used.update(sizes)
        indexes = {dim: self._coords.get(dim, np.arange(size)) for dim, size in sizes.items()}
        return xarray.Dataset(variables, indexes | coords)

    def check_all_used(self) -> None:
        """A misspelt name would otherwise leave the labels out, silently."""
        if unknown := sorted(self._dims.keys() - self._sites - self._axes.keys()):
            raise ValueError(
                f"`dims` names {unknown}. Use the sites' names: {sorted(self._sites)}."
            )
        if unknown := sorted(self._coords.keys() - self._used):
            raise ValueError(
                f"`coords` names {unknown}, but the dimensions are {sorted(self._used)}. Use a "
                "plate's name, or name a site's axes with `dims={'site': ['name']}`."
            )
