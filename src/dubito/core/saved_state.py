"""Checks on the state from which a saved kind is built."""

import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
_RANGES = {torch.arange, torch.randperm}
_ALLOWED_VALUES = 2**26
_ALLOWED_TENSORS = 2**12  # which bounds a stack of tiny layers
_SPARE = 16  # times the saved weights, on top of both


def constructor(kind: type) -> Callable[..., Any]:
    return getattr(kind, "from_saved_state", kind)


@cache
def _annotations(kind: type) -> dict[str, Any]:
    if not kind.__module__.startswith("dubito."):  # No type checker vouches for users' own.
        return {}
    parameters = inspect.signature(constructor(kind)).parameters
    return {name: parameter.annotation for name, parameter in parameters.items()}


def _fits(value: Any, annotation: Any) -> bool:
    """Strict about tensors and the library's classes. Settings come in too many forms for that."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, option) for option in inner)
    if origin in (Sequence, list, tuple) and _is_strict(inner[0]) and inner[1:] in ((), (...,)):
        return isinstance(value, Sequence) and all(isinstance(item, inner[0]) for item in value)
    if origin in (Mapping, dict):
        return isinstance(value, Mapping) and all(_fits(item, inner[1]) for item in value.values())
    if annotation in (int, float):
        return not isinstance(value, str | Mapping)
    return not _is_strict(annotation) or isinstance(value, annotation)


def _is_strict(annotation: Any) -> bool:
    return annotation in (Tensor, nn.Module, types.NoneType) or (
        inspect.isclass(annotation)
        and annotation.__module__.startswith("dubito.")
        and not issubclass(annotation, tuple)  # A named tuple comes back as a plain one.
    )


def check_state(kind: type, state: Mapping[str, Any]) -> None:
    for name, annotation in _annotations(kind).items():
        if name in state and not _fits(state[name], annotation):
            raise TypeError(
                f"{kind.__name__}.{name} must be {inspect.formatannotation(annotation)}, "
                f"got a {type(state[name]).__name__}."
            )


class _Allowance(TorchFunctionMode):
    """Refuses new tensors, on this thread, once they are too many or too large in all."""

    def __init__(self, tensors: int, values: int) -> None:
        super().__init__()
        self.tensors, self.values = tensors, values

    def __torch_function__(
        self, function: Any, kinds: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function in _FACTORIES:
            first = options.get("size", arguments[0] if arguments else ())
            self._spend(math.prod(first if isinstance(first, Sequence) else arguments))
        elif function is torch.eye:
            self._spend(arguments[0] * arguments[-1])
        elif function in _RANGES:
            self._spend(max(map(abs, arguments), default=0))
        return function(*arguments, **options)

    def _spend(self, values: float) -> None:
        self.tensors -= 1
        self.values -= int(values)
        if min(self.tensors, self.values) < 0:
            raise RuntimeError("Its settings describe a far larger network than its weights fill.")


def allowance(state: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """A kind that saves a module's `weights` builds the module from its settings, and only then
    finds out whether they fit. Meanwhile it may allocate only in proportion to those weights."""
    if not isinstance(weights := state.get("weights"), Mapping):
        return nullcontext()
    values = sum(tensor.numel() for tensor in set(weights.values()))
    return _Allowance(_ALLOWED_TENSORS + _SPARE * len(weights), _ALLOWED_VALUES + _SPARE * values)
