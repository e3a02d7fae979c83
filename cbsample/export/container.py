"""All that differs between ArviZ 0.23 and 1.x."""

import warnings
from importlib.metadata import version
from typing import Any


def assemble(groups: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """ArviZ's own container for these `xarray.Dataset`s."""
    import xarray

    if not version("arviz").startswith("0."):
        return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attributes), **groups})
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # it announces 1.x
        import arviz
    return arviz.InferenceData(attrs=attributes, **groups)
