"""The ATen calls of one real run, as a graph.

PyTorch's own tracers run on fake tensors, or keep every call. Here only the calls that depend on
the inputs are kept. All else (drawing weights, filling caches) just runs, and leaves constants.
"""

import operator
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, final

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from dubito.core.errors import UnavailableError

aten = torch.ops.aten

MOST_CALLS = 20_000
Rewrites = Mapping[Any, Callable[..., Any]]  # each may answer NotImplemented

_UNSET = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_FILLED = (aten.new_zeros, aten.new_ones, aten.new_full, aten.zeros_like, aten.ones_like)
_SHAPE_ONLY = (*_UNSET, *_FILLED, aten.full_like)


def record(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    rewrites: Rewrites | None = None,
    fold: bool = True,
) -> fx.GraphModule:
    """The graph of `function(*inputs)`. Without `fold`, calls on constants are kept too."""
    with _Recorder(inputs, rewrites or {}, fold) as recorder:
        result = function(*inputs)
    recorder.graph.output(tree_map_only(Tensor, recorder.node, result))
    return fx.GraphModule(recorder.constants, recorder.graph)


class _View(NamedTuple):
    operation: Any
    arguments: Sequence[Any]  # its base comes first
    options: dict[str, Any]
    place: int | None  # among several results


@final
class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor], rewrites: Rewrites, fold: bool) -> None:
        super().__init__()
        self.graph, self.rewrites, self.fold = fx.Graph(), rewrites, fold
        self.constants: dict[str, Tensor] = {}
        self._varying, self._views = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._windows: dict[int, dict[Any, fx.Node]] = {}  # the constants, by their memory
        for number, tensor in enumerate(inputs):
            self._remember(tensor, self.graph.placeholder(f"x{number}"))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():  # or Laplace would take this for a use of a weight
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        varies = any(map(self._varies, tensors)) and func.overloadpacket not in _SHAPE_ONLY
        if self.fold and not varies:
            return self._run_on_constants(func, args, kwargs)
        if self._reads_values(func, args):
            _refuse_branch()
        if rewrite := self.rewrites.get(func) or self.rewrites.get(func.overloadpacket):
            with self:
                if (result := rewrite(*args, **kwargs)) is not NotImplemented:
                    return result
        for target in _written(func, args, kwargs):
            self._make_varying(target)
        node = self._call(func, args, kwargs)
        result = func(*args, **kwargs)
        for place, tensor in _results(result):
            self._remember(tensor, self._picked(node, place))
        return result

    def node(self, tensor: Tensor) -> fx.Node:
        if tensor in self._varying:
            return self._varying[tensor]
        if not self._varies(tensor):
            return self._constant(tensor)
        *call, place = self._views[tensor]  # taken before its base was written to
        return self._remember(tensor, self._picked(self._call(*call), place))

    def _varies(self, tensor: Tensor) -> bool:
        if tensor in self._varying:
            return True
        return tensor in self._views and self._varies(self._views[tensor].arguments[0])

    def _reads_values(self, func: Any, args: Sequence[Any]) -> bool:
        """Whether Python, or the shape of a result, would come to depend on the inputs' values."""
        if func is aten.index.Tensor:
            return any(i is not None and i.dtype == torch.bool and self._varies(i) for i in args[1])
        return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
            func.tags
        )

    def _run_on_constants(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for target in _written(func, args, kwargs):
            self._freeze(target)
        result = func(*args, **kwargs)
        if func.overloadpacket in _UNSET:
            result.zero_()  # or whatever the memory held would go into the file
        for place, tensor in _results(result) if func.is_view else ():
            if tensor is not args[0]:
                self._views[tensor] = _View(func, args, kwargs, place)
        return result

    def _make_varying(self, target: Tensor) -> None:
        """A constant that is about to be written to becomes a fresh copy of itself in the graph."""
        if self._varies(target):
            return
        while target in self._views:
            target = self._views[target].arguments[0]
        options: dict[str, Any] = {"dtype": target.dtype, "device": target.device}
        layout = (next(iter(self.graph.nodes)), target.shape, target.stride())
        fresh = self.graph.call_function(aten.new_empty_strided.default, layout, options)
        copy = self.graph.call_function(aten.copy_.default, (fresh, self._constant(target)))
        self._freeze(target)
        self._remember(target, copy)

    def _constant(self, tensor: Tensor) -> fx.Node:
        windows = self._windows.setdefault(tensor.untyped_storage().data_ptr(), {})
        key = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if key not in windows:
            name = f"constant{len(self.constants)}"
            self.constants[name], windows[key] = tensor.detach(), self.graph.get_attr(name)
            windows[key].meta["shape"] = tensor.shape
        return windows[key]

    def _freeze(self, target: Tensor) -> None:
        """Copy the constants that share memory with a tensor that is about to change."""
        for node in self._windows.pop(target.untyped_storage().data_ptr(), {}).values():
            self.constants[str(node.target)] = self.constants[str(node.target)].clone()

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> fx.Node:
        if len(self.graph.nodes) > MOST_CALLS:
            raise UnavailableError(
                f"A prediction takes more than {MOST_CALLS:,} operations, which is too many to "
                "export. Give fewer `draws`, or fit with uncertain='last_layer'."
            )
        return self.graph.call_function(
            func, *tree_map_only(Tensor, self.node, (tuple(args), kwargs))
        )

    def _picked(self, node: fx.Node, place: int | None) -> fx.Node:
        return node if place is None else self.graph.call_function(operator.getitem, (node, place))

    def _remember(self, tensor: Tensor, node: fx.Node) -> fx.Node:
        self._varying[tensor], node.meta["shape"] = node, tensor.shape
        return node


def _results(result: Any) -> list[tuple[int | None, Tensor]]:
    pairs = enumerate(result) if isinstance(result, list | tuple) else [(None, result)]
    return [(place, value) for place, value in pairs if isinstance(value, Tensor)]


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    targets = [given.get(parameter.name) for parameter in parameters if parameter.is_write]
    return [leaf for leaf in tree_leaves(targets) if isinstance(leaf, Tensor)]


def _refuse_branch() -> NoReturn:
    passed_over = (Path(torch.__file__).parent, Path(__file__))
    frames = (f for f in reversed(traceback.extract_stack()) if f.name != "__torch_function__")
    frame = next(f for f in frames if not any(map(Path(f.filename).is_relative_to, passed_over)))
    raise UnavailableError(
        f"What runs depends on the values of the inputs at {frame.filename}:{frame.lineno} "
        f"(`{frame.line}`), and a graph would keep only the example's branch. Write that step "
        "with torch.where, clamp or a mask."
    )
