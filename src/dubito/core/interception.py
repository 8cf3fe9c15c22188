"""Layer calls on uncertain weights, caught as they happen, so that no module is ever swapped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType
from typing import Any, Literal, final

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dubito.core.inputs import Inputs, two_rows
from dubito.core.network import Network
from dubito.core.randomness import borrowed_global_state
from dubito.core.tracing import tensors_in
from dubito.core.weights import Weight

Kind = Literal["linear", "convolution", "transposed_convolution", "embedding", "normalization"]


@dataclass(frozen=True)
class _Rule:
    kind: Kind
    names: tuple[str, ...]  # of the leading arguments, in order
    feature_axis: int = -1
    inputs: str = "input"
    weight: str = "weight"
    bias: str = "bias"
    transposed: bool = False


_LAYER = ("input", "weight", "bias")
_FORWARD = (*_LAYER, "stride", "padding", "dilation", "groups")
_TRANSPOSED = (*_LAYER, "stride", "padding", "output_padding", "groups", "dilation")
_ADDMM = _Rule("linear", ("input", "mat1", "mat2"), -1, "mat1", "mat2", "input", transposed=True)
_MATMUL = _Rule("linear", ("input", "other"), weight="other", transposed=True)
_MATRIX_RULES: dict[Any, _Rule] = {
    functional.linear: _Rule("linear", _LAYER),
    functional.embedding: _Rule("embedding", ("input", "weight", "padding_idx"), transposed=True),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _ADDMM),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _MATMUL),
    **{getattr(torch, f"conv{n}d"): _Rule("convolution", _FORWARD, -n - 1) for n in (1, 2, 3)},
    **{
        getattr(torch, f"conv_transpose{n}d"): _Rule(
            "transposed_convolution", _TRANSPOSED, -n - 1, transposed=True
        )
        for n in (1, 2, 3)
    },
}
_ALL_RULES = _MATRIX_RULES | {
    functional.layer_norm: _Rule("normalization", ("input", "normalized_shape", "weight", "bias")),
    functional.group_norm: _Rule("normalization", ("input", "num_groups", "weight", "bias"), 1),
    functional.batch_norm: _Rule(
        "normalization", ("input", "running_mean", "running_var", "weight", "bias"), 1
    ),
}
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@final
@dataclass(frozen=True, eq=False)
class LayerCall:
    """One use of an uncertain weight. The rows need not be on the first axis of `inputs`:
    attention puts time first, GPT-2 flattens rows and time, and positions may have no rows."""

    kind: Kind
    weight: Weight
    bias: Weight | None  # None if the layer has no bias, or a fixed one
    inputs: Tensor  # for an embedding, the indices
    weight_value: Tensor
    bias_value: Tensor | None  # a fixed bias too
    feature_axis: int  # of the outputs, and of the inputs unless they are indices
    transposed: bool  # whether the weight has its inputs, not its outputs, on the first axis
    recomputed: bool  # whether checkpointing is repeating an earlier call, during `backward`
    arguments: dict[str, Any] = field(repr=False)  # by name: stride, groups, padding_idx...
    _function: Callable[..., Tensor] = field(repr=False)

    def apply(self, inputs: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
        """The same operation on other values."""
        rule = _ALL_RULES[self._function]
        if rule.transposed and rule.kind == "linear":
            assert weight is not None
            return functional.linear(inputs, weight.T, bias)
        given = {rule.inputs: inputs, rule.weight: weight}
        if rule.bias in rule.names:
            given[rule.bias] = bias
        return self._function(**self.arguments | given)

    def plain(self) -> Tensor:
        """What the call would have returned."""
        return self.apply(self.inputs, self.weight_value, self.bias_value)


@final
class Interception(TorchFunctionMode):
    """Inside this, `handler` gives the result of each layer call on one of `parameters`.

    `parameters` are the tensors given to `Network.bound`, one for each of `layout`; any subset
    will do. Run `backward` inside too: activation checkpointing then repeats calls, marked
    `recomputed`, and the handler must answer as it did before (keep its noise by weight).
    Normalisation layers are handed over only if asked for.
    """

    def __init__(
        self,
        layout: Sequence[Weight],
        parameters: Sequence[Tensor],
        handler: Callable[[LayerCall], Tensor],
        normalization: bool = False,
        on_other_use: Callable[[Weight], None] | None = None,
    ) -> None:
        super().__init__()
        self._parameters = parameters  # held, so that their ids are not reused
        self._weights = {id(p): weight for weight, p in zip(layout, parameters, strict=True)}
        self._rules = _ALL_RULES if normalization else _MATRIX_RULES
        self._handler, self._on_other_use = handler, on_other_use
        self._in_backward = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in self._rules and (call := self._layer_call(func, args, kwargs)):
            self._report([call.inputs])
            return self._handler(call)
        if func is functional.multi_head_attention_forward or func in _BACKWARD:
            # PyTorch suspends a mode while it runs a function for it.
            before, self._in_backward = self._in_backward, self._in_backward or func in _BACKWARD
            try:
                with self:
                    return _without_dispatch(func)(*args, **kwargs)
            finally:
                self._in_backward = before
        result = func(*args, **kwargs)
        # Reading a shape, or a cast that returns the weight itself, is no use of its values.
        if self._on_other_use and any(id(t) not in self._weights for t in tensors_in(result)):
            self._report([*args, *kwargs.values()])
        return result

    def _layer_call(self, func: Any, args: Sequence[Any], kwargs: Any) -> LayerCall | None:
        rule = self._rules[func]
        arguments = dict(zip(rule.names, args, strict=False)) | kwargs
        value, bias = arguments.get(rule.weight), arguments.get(rule.bias)
        weight = self._weights.get(id(value))
        if weight is None or value is None or len(args) > len(rule.names):
            return None
        if rule.kind in ("linear", "normalization") and value.ndim != 1 + (rule.kind == "linear"):
            return None
        if (rule is _ADDMM and kwargs) or (bias is not None and bias.ndim != 1):
            return None
        return LayerCall(
            rule.kind,
            weight,
            self._weights.get(id(bias)),
            arguments[rule.inputs],
            value,
            bias,
            rule.feature_axis,
            rule.transposed,
            self._in_backward,
            arguments,
            func,
        )

    def _report(self, values: Sequence[Any]) -> None:
        if self._on_other_use:
            for tensor in tensors_in(values):
                if id(tensor) in self._weights:
                    self._on_other_use(self._weights[id(tensor)])


@cache
def _without_dispatch(function: FunctionType) -> FunctionType:
    """A copy of one of PyTorch's functions that runs its own body although a mode is active."""
    never = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    twin = FunctionType(
        function.__code__,
        function.__globals__ | never,
        None,
        function.__defaults__,
        function.__closure__,
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


@dataclass
class Usage:
    """How one forward pass uses a weight."""

    calls: list[LayerCall] = field(default_factory=list)  # as their weight or their bias
    elsewhere: bool = False  # in any operation that a handler would not see

    @property
    def once(self) -> bool:
        """Whether one call is all the use that there is."""
        return len(self.calls) == 1 and not self.elsewhere


def probe_usage(
    network: Network, x: Inputs, training: bool = False, normalization: bool = False
) -> dict[str, Usage]:
    """The usage of each uncertain weight, by name, on two rows like those of x."""
    usage = {weight.name: Usage() for weight in network.layout}

    def record(call: LayerCall) -> Tensor:
        for weight in filter(None, (call.weight, call.bias)):
            usage[weight.name].calls.append(call)
        return call.plain()

    def mark(weight: Weight) -> None:
        usage[weight.name].elsewhere = True

    parameters = network.unflatten(network.weights)
    example = two_rows(x)
    with (
        torch.no_grad(),
        borrowed_global_state(0, network.device),
        network.bound(parameters, None, training),
        Interception(network.layout, parameters, record, normalization, mark),
    ):
        network.call(example)
    return usage
