"""What makes two runs the same run."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

from torch import Tensor

from dubito.core.data import Data, TensorData
from dubito.core.fingerprint import fingerprint
from dubito.core.method import Method
from dubito.core.model import Model
from dubito.core.storage import raw_bytes


def identify(model: Model, method: Method) -> dict[str, str]:
    """A few words on each part of a run, which differ if that part does."""
    network = model.network
    parts = {
        "method": (type(method).__name__, method),
        "data": (f"{model.data.rows} rows", _rows(model.data)),
        "validation data": ("rows", model.validation and _rows(model.validation)),
        "likelihood": (type(model.likelihood).__name__, model.likelihood),
        "prior": (type(model.prior).__name__, model.prior),
        "choice of uncertain weights": (f"{network.size}", [w.name for w in network.layout]),
        "network": ("weights", fingerprint(network.module, ())),
        "architecture": ("layers", _architecture(model)),
    }
    return {
        "version of dubito": version("dubito"),
        "seed": str(model.seed),
        "kind of device": network.device.type,
        "number of processes": str(model.team.size),
        **{name: f"{words} with digest {_digest(value)}" for name, (words, value) in parts.items()},
    }


def _architecture(model: Model) -> Any:
    """What the weights do not tell: the calls of a pass, and settings such as a dropout rate."""
    calls = [call.name for call in model.network.trace(model.example).calls]
    own = (m for m in model.network.module.modules() if type(m).__module__.startswith("torch.nn"))
    return calls, [module.extra_repr() for module in own]


def _rows(data: Data) -> Any:
    """Of a loader, all targets and a sample of the inputs."""
    batches = [data.whole] if isinstance(data, TensorData) else data.sample
    return data.batch_size, data.targets, [(batch.x, batch.weights) for batch in batches]


def _digest(value: Any) -> str:
    total = hashlib.sha256()
    for piece in _pieces(value):
        total.update(piece)
    return total.hexdigest()[:12]


def _pieces(value: Any) -> Iterator[bytes | memoryview]:
    """An object of an unknown kind counts by its type, since its text may hold an address."""
    yield type(value).__name__.encode()
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Tensor):
        yield f"{value.shape}{value.dtype}".encode()
        yield raw_bytes(value)
    elif isinstance(value, Mapping | list | tuple):
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from _pieces(part)
    elif isinstance(value, str) or hasattr(value, "__float__"):
        yield str(value).encode()
