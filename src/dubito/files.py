"""`dubito.save` and `dubito.load`."""

import importlib
import os
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dubito.core.network import supplied_module
from dubito.core.storage import SavedFile, write

_MARKED = re.compile(rb"\n@saved\s.*?^class (\w+)", re.MULTILINE | re.DOTALL)
_METHODS_HOME = "dubito.tables.choices"  # registers every method, for estimators' settings


@cache
def _homes() -> dict[str, str]:
    """The module of each class that the library marks with `@saved`.

    The source is searched and not imported, which takes milliseconds in place of seconds. A file's
    kinds are only keys into this table, so it never chooses what is imported by name.
    """
    package = Path(__file__).parent
    return {
        name.decode(): ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for path in package.rglob("*.py")
        for name in _MARKED.findall(path.read_bytes())
    }


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model to one safetensors file, whole or not at all.

    Args:
        model: A posterior, a fitted estimator, a classical or generative model, or a calibration.
            Lists, tuples and mappings of these, with tensors, arrays and plain values, work too.
        path: The file to write. One that is already there is replaced.
    """
    if isinstance(model, str | os.PathLike):
        raise TypeError("The model comes first: dubito.save(model, path).")
    write(model, path)


def load(path: str | os.PathLike[str], network: nn.Module | None = None) -> Any:
    """Read what `save` wrote. No code from the file is run, and a damaged one raises ValueError.

    Args:
        path: A file from `dubito.save` or `dubito fit`.
        network: Your own network, for a model that was fitted with one. It is left as it is, and
            the model lives on its device.
    """
    if not isinstance(network, nn.Module | None):
        raise TypeError(f"The network must be a torch.nn.Module, got {type(network).__name__}.")
    parameter = None if network is None else next(network.parameters(), None)
    token = supplied_module.set(network)
    try:
        return load_unbuilt(path, (), "cpu" if parameter is None else parameter.device)
    finally:
        supplied_module.reset(token)


def load_unbuilt(
    path: str | os.PathLike[str], kinds: Collection[str], device: torch.device | str = "cpu"
) -> Any:
    """As `load`, but objects of these kinds come back as `Unbuilt`, with no import for them."""
    file = SavedFile.open(path)
    for kind in sorted(file.unknown_kinds().difference(kinds)):
        importlib.import_module(_homes().get(kind, _METHODS_HOME))
    with torch.inference_mode(False):
        return file.build(device, kinds)
