"""What a network computes, learned by watching the PyTorch calls of one forward pass."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, get_args

from torch import Tensor
from torch.overrides import TorchFunctionMode

from dubito.core.inputs import Inputs, count_rows, row_tensors
from dubito.fused.spec import Activation, Layer

_QUERIES = {"__get__", "size", "dim", "len", "numel", "is_floating_point", "is_contiguous"}
RESHAPES = {
    "view",
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "contiguous",
    "float",
    "to",
    "clone",
}
_DEFAULT_OPTIONS: dict[str, Any] = {"approximate": "none", "alpha": 1, "beta": 1, "threshold": 20}


@dataclass(frozen=True)
class Call:
    name: str
    weights: frozenset[str]  # the parameters that it reads, directly or through views
    size: int  # of its result, for each row


@dataclass(frozen=True)
class Trace:
    calls: tuple[Call, ...]  # those that depend on the inputs
    output_shape: tuple[int, ...]  # of one row
    last_operation: str
    first_matrices: frozenset[str]  # those with no other between the inputs and them
    last_matrices: frozenset[str]  # those with no other between them and the output
    # For a plain chain of linear layers and activations: each with its weight's and bias's names.
    chain: tuple[tuple[Layer, str, str | None], ...] | None

    def first_use(self, names: Set[str]) -> int:
        """The number of the first call that reads one of these parameters, or else zero."""
        return next((k for k, call in enumerate(self.calls) if call.weights & names), 0)

    @property
    def widest(self) -> int:
        return max([1, *(call.size for call in self.calls)])

    @property
    def total(self) -> int:
        """About how many values a row keeps alive for the backward pass."""
        return max(1, sum(call.size for call in self.calls))


def trace(
    forward: Callable[[Inputs], Tensor], x: Inputs, parameters: Mapping[str, Tensor]
) -> Trace:
    with _Recorder(x, parameters) as recorder:
        output = forward(x)
    rows = count_rows(x)
    if output.ndim == 0 or len(output) != rows:
        raise ValueError(
            f"The network turned {rows} rows into an output of shape {tuple(output.shape)}. "
            "Its inputs and its output must have the rows on their first axis (batch_first=True)."
        )
    matrices, operation = recorder.flows.get(id(output), (frozenset(), ""))
    chain = recorder.chain if recorder.tip is output else None
    return Trace(
        tuple(recorder.calls),
        tuple(output.shape[1:]),
        operation,
        recorder.first,
        matrices,
        tuple(chain or ()) or None,
    )


class _Recorder(TorchFunctionMode):
    def __init__(self, x: Inputs, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.rows = count_rows(x)
        self.calls: list[Call] = []
        self.first = frozenset[str]()
        self.names = {id(tensor): name for name, tensor in parameters.items()}
        self.matrices = frozenset(name for name, tensor in parameters.items() if tensor.ndim > 1)
        # By id: the parameters behind a tensor that ignores the inputs; for one that does not, its
        # nearest matrices and the operation that made it.
        self.sources = {key: frozenset([name]) for key, name in self.names.items()}
        self.flows = {id(tensor): (frozenset[str](), "") for tensor in row_tensors(x)}
        self.alive: list[Tensor] = []  # so that no id is reused
        self.chain: list[tuple[Layer, str, str | None]] = []
        first, *others = row_tensors(x)
        self.tip = first if first.is_floating_point() and not others else None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        name = name if name == "__get__" else name.strip("_")
        outputs = list(tensors_in(result))
        if outputs or name not in _QUERIES:
            self._follow(name, list(tensors_in([args, kwargs])), outputs)
            self.tip = result if self._extends_chain(name, args, kwargs, result) else None
        return result

    def _follow(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.alive += outputs
        weights = frozenset[str]().union(*(self.sources.get(id(t), ()) for t in inputs))
        flows = [self.flows[id(t)] for t in inputs if id(t) in self.flows]
        if not flows:
            self.sources.update({id(tensor): weights for tensor in outputs})
            return
        if not flows[0][0]:
            self.first |= weights & self.matrices
        nearest = weights & self.matrices or frozenset[str]().union(*(f[0] for f in flows))
        operation = flows[0][1] if name in RESHAPES else name
        self.flows.update({id(tensor): (nearest, operation) for tensor in outputs})
        self.calls.append(Call(name, weights, sum(t.numel() for t in outputs) // self.rows))

    def _extends_chain(self, name: str, args: Sequence[Any], options: Any, result: Any) -> bool:
        if self.tip is None or not args or args[0] is not self.tip:
            return False
        if not isinstance(result, Tensor) or result.dtype != self.tip.dtype:
            return False
        if name in RESHAPES:
            return result.shape[:1] == (self.rows,)
        if name == "dropout":
            return options.get("training") is False or options.get("p") == 0
        if name == "linear" and result.ndim == 2 and not options:
            weight, bias = args[1], args[2] if len(args) > 2 else None
            if id(weight) not in self.names or not (bias is None or id(bias) in self.names):
                return False
            layer = Layer(weight.shape[1], weight.shape[0], 0, None)
            self.chain.append((layer, self.names[id(weight)], self.names.get(id(bias))))
            return True
        return self._activates(name, args[1:], options)

    def _activates(self, name: Any, arguments: Sequence[Any], options: dict[str, Any]) -> bool:
        if name not in get_args(Activation) or not self.chain:
            return False
        layer, weight, bias = self.chain[-1]
        usual = all(options.get(key, value) == value for key, value in _DEFAULT_OPTIONS.items())
        positional = (1, 20) if name == "softplus" else ()
        if layer.activation != "identity" or not usual or arguments not in ((), positional):
            return False
        slope = options.get("negative_slope", 0.01) if name == "leaky_relu" else 0.0
        self.chain[-1] = (dataclasses.replace(layer, activation=name, slope=slope), weight, bias)
        return True


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)
