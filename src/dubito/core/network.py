"""The only code that calls the user's module."""

import copy
import dataclasses
import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from dubito.core.copying import private_copy, unwrapped
from dubito.core.dense import dense_draws
from dubito.core.fingerprint import check_fingerprint, fingerprint
from dubito.core.inputs import (
    Inputs,
    count_rows,
    input_form,
    map_inputs,
    row_tensors,
    two_rows,
)
from dubito.core.predictive import BLOCK_VALUES
from dubito.core.randomness import borrowed_global_state
from dubito.core.shelf import keep_freed_memory
from dubito.core.storage import is_saved, saved
from dubito.core.tracing import Call, Trace, trace
from dubito.core.weights import Uncertain, Weight, lay_out, select
from dubito.fused.spec import Layer

HEAD = "the head"  # see `backbone.py`; no module has such a keyword

Statistics = Mapping[str, Tensor]  # buffers that training moves, such as batch norm's

# The user's module while a file is being loaded.
supplied_module: ContextVar[nn.Module | None] = ContextVar("supplied_module", default=None)

_ACTIVATION_VALUES = 2**23  # in the widest layer of one forward pass
_SLOW_UNDER_VMAP = ("conv", "lstm", "gru", "rnn", "attention", "batch_norm", "embedding_bag")


@dataclasses.dataclass
class _Shared:
    """What all views of one private module have in common."""

    lock: Any = dataclasses.field(default_factory=threading.RLock)
    training: bool | None = None
    vmap_works: bool = True
    heads: dict[Any, Any] = dataclasses.field(default_factory=dict)  # by the form of the inputs
    traces: dict[Any, Trace] = dataclasses.field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Shared, ()


@saved
class Network:
    """A private copy of a module, as a function of one flat vector of its uncertain weights."""

    def __init__(
        self,
        module: nn.Module,
        uncertain: Uncertain = None,
        example: Inputs = None,
        device: torch.device | str | None = None,
    ) -> None:
        keep_freed_memory()
        module = unwrapped(module)
        self.module = private_copy(module)
        if device is not None:
            self.module.to(device)
        floats = [p for p in self.module.parameters() if p.is_floating_point()]
        if not floats:
            raise ValueError("The network has no floating-point parameters.")
        self.device, self.input_dtype = floats[0].device, floats[0].dtype
        self.dtype = reduce(torch.promote_types, (p.dtype for p in floats), torch.float32)
        self.statistics: dict[str, Tensor] = {}
        self.replaced = False  # whether a posterior holds all that it needs of uncertain weights
        self.shared = _Shared()
        self.recurrent_rates = {
            m: m.dropout for m in self.module.modules() if isinstance(m, nn.RNNBase)
        }
        self._lay_out([])
        trainable = [
            n.replace("_orig_mod.", "") for n, p in module.named_parameters() if p.requires_grad
        ]
        self._lay_out(
            select(self.module, uncertain, trainable, lambda: self.trace(example).last_matrices)
        )
        # A module may define its layers in another order than it runs them.
        self.first_matrices = [] if example is None else sorted(self.trace(example).first_matrices)

    def _lay_out(self, names: Sequence[str]) -> None:
        self.layout: tuple[Weight, ...] = lay_out(self.module, names)
        self._sizes = [weight.size for weight in self.layout]
        self.size = sum(self._sizes)
        self._slots = [[self._owner(name) for name in weight.names] for weight in self.layout]
        self.shared.training = None
        present = [self.module.get_parameter(name) for name in names]
        flat = [parameter.detach().flatten().to(self.dtype) for parameter in present]
        self.weights = torch.cat(flat) if flat else torch.empty(0, device=self.device)
        for parameter, view in zip(present, self.unflatten(self.weights), strict=True):
            parameter.data = view  # on the CPU, the values are then held once

    def _owner(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self.module.get_submodule(path), attribute

    @property
    def causal(self) -> bool:
        """Whether this is a Hugging Face model that predicts each next token."""
        return any(
            kind.__module__.startswith(("transformers", "peft"))
            and kind.__name__.endswith(("ForCausalLM", "LMHeadModel"))
            for module in self.module.modules()
            for kind in type(module).__mro__
        )

    def unflatten(self, weights: Tensor) -> list[Tensor]:
        """Cut (..., size) into the uncertain parameters, each in its own shape and type."""
        parts = weights.split(self._sizes, -1) if self.layout else ()
        # CUDA's attention kernels fault on a view that starts at an odd place in its memory.
        apart = not weights.is_cpu
        return [
            part.reshape(weights.shape[:-1] + weight.shape).to(weight.dtype, copy=apart)
            for weight, part in zip(self.layout, parts, strict=True)
        ]

    def prepare(self, x: Inputs) -> Inputs:
        """Inputs on the network's device, with floating-point ones in its type."""
        return map_inputs(
            lambda t: t.to(self.device, self.input_dtype if t.is_floating_point() else None), x
        )

    def matrix(self, x: Inputs) -> Tensor:
        """The one input of a plain chain of layers, prepared and flattened to (rows, inputs)."""
        (tensor,) = row_tensors(self.prepare(x))
        return tensor.reshape(len(tensor), -1)

    @contextmanager
    def bound(
        self,
        parameters: Sequence[Tensor] | None = None,
        statistics: Statistics | None = None,
        training: bool = False,
    ) -> Iterator[None]:
        """Let `call` use these parameters (as from `unflatten`), and keep other threads out.

        Run the backward pass inside too, since activation checkpointing calls the module again,
        and with `backward()`, since its reentrant form refuses `torch.autograd.grad`.
        """
        swaps: list[tuple[dict[str, Any], str, Tensor]] = []
        for slots, tensor in zip(self._slots, parameters or (), strict=parameters is not None):
            swaps += [(owner._parameters, attribute, tensor) for owner, attribute in slots]
        for name, tensor in {**self.statistics, **(statistics or {})}.items():
            owner, attribute = self._owner(name)
            own = statistics is not None and name in statistics
            swaps.append(
                (owner._buffers, attribute, tensor if own or not training else tensor.clone())
            )
        with self.shared.lock:
            self._set_mode(training)
            before = [store[key] for store, key, _ in swaps]
            try:
                for store, key, tensor in swaps:
                    store[key] = tensor
                yield
            finally:
                for (store, key, _), tensor in zip(swaps, before, strict=True):
                    store[key] = tensor

    def _set_mode(self, training: bool) -> None:
        if self.shared.training is training:
            return
        self.shared.training = training
        self.module.train(training)
        uncertain = {owner for slots in self._slots for owner, _ in slots}
        everything = len(self.layout) == len(list(self.module.parameters()))
        for module in self.module.modules():
            # A frozen backbone keeps its statistics.
            if hasattr(module, "running_mean") and not (everything or module in uncertain):
                module.training = False
        for recurrent, dropout in self.recurrent_rates.items():
            # cuDNN differentiates recurrent layers only in training mode.
            recurrent.training, recurrent.dropout = True, dropout if training else 0.0

    def call(self, x: Inputs) -> Tensor:
        """The output for some rows, in single precision or wider. Use inside `bound`."""
        output = self._forward(self.prepare(x))
        if count_rows(x) == 1 and output.ndim <= 1:  # a bare squeeze() drops the row axis too
            return output.reshape(1, *self.trace(x).output_shape).to(self.dtype)
        return output.to(self.dtype)

    def _forward(self, x: Inputs) -> Tensor:
        if isinstance(x, dict) and HEAD in x:
            return self.run_head(x)
        if isinstance(x, dict):
            result = self.module(**x)
        else:
            result = self.module(*x) if isinstance(x, tuple) else self.module(x)
        output = (
            result.get("logits")
            if isinstance(result, Mapping)
            else getattr(result, "logits", result)
        )
        if isinstance(output, tuple | list) and output:
            output = output[0]
        if not isinstance(output, Tensor):
            raise TypeError(
                f"The network returned a {type(result).__name__}. It must return a tensor, or an "
                "object or mapping with `logits`."
            )
        return output

    def run_head(self, x: Inputs) -> Any:
        """For the inputs that `backbone.head_inputs` gives."""
        path, start, shape = json.loads(x[HEAD])
        module: Any = self.module.get_submodule(path)
        values = x["features"].clone()  # a layer may work in place
        for layer in [module] if start is None else list(module)[start:]:
            values = layer(values)
        return values if shape is None else values.reshape(-1, *shape)

    def trace(self, x: Inputs, training: bool = False) -> Trace:
        """What the module computes on inputs like these."""
        key = training, input_form(x)
        if key not in self.shared.traces:
            example = self.prepare(two_rows(x))
            with (
                torch.no_grad(),
                borrowed_global_state(0, self.device),
                self.bound(None, None, training),
            ):
                parameters = dict(self.module.named_parameters())
                try:
                    self.shared.traces[key] = trace(self._forward, example, parameters)
                except (RuntimeError, IndexError) as error:
                    seen = [f"{tuple(t.shape[1:])} {t.dtype}" for t in row_tensors(x)]
                    raise ValueError(
                        f"The network fails on rows of shape {', '.join(seen)}: {error}. "
                        "Give inputs as the network itself takes them, with the rows first."
                    ) from error
        return self.shared.traces[key]

    def dense_layers(self, x: Inputs, training: bool = False) -> list[Layer] | None:
        """The layers, if the module is a plain chain of them and all its weights are uncertain."""
        chain = self.trace(x, training).chain
        if chain is None or any(weight.dtype != self.dtype for weight in self.layout):
            return None
        starts = {weight.name: weight.start for weight in self.layout}
        if sorted(name for _, *names in chain for name in names if name) != sorted(starts):
            return None
        return [
            dataclasses.replace(layer, weight=starts[weight], bias=starts.get(bias or ""))
            for layer, weight, bias in chain
        ]

    def used_size(self, x: Inputs) -> int:
        """How many parameters a pass over such inputs reads, uncertain or not."""
        used = {name for call in self.trace(x).calls for name in call.weights}
        return sum(p.numel() for name, p in self.module.named_parameters() if name in used)

    def block_rows(self, x: Inputs, draws: int = 1) -> int:
        """How many rows to predict at a time."""
        seen = self.trace(x)
        scale = 1 if self.device.type == "cpu" else 16
        outputs = draws * torch.Size(seen.output_shape).numel()
        return max(1, scale * min(_ACTIVATION_VALUES // seen.widest, BLOCK_VALUES // outputs))

    def outputs(self, weights: Tensor, x: Inputs, statistics: Statistics | None = None) -> Tensor:
        """Map weights (draws, size) and statistics (draws, ...) to (draws, rows, ...)."""
        x, rows = self.prepare(x), count_rows(x)
        if layers := self.dense_layers(x):
            joined = dense_draws(layers, weights, self.matrix(x), self._draws_at_once(x))
            return joined.reshape(len(weights), rows, *self.trace(x).output_shape)

        def one(vector: Tensor, own: Statistics | None = None) -> Tensor:
            with self.bound(self.unflatten(vector), own):
                return self.call(x)

        if statistics:
            return torch.stack([one(w, pick(statistics, k)) for k, w in enumerate(weights)])
        return self.over_draws(one, weights, x)

    def over_draws(self, one: Callable[[Tensor], Tensor], draws: Tensor, x: Inputs) -> Tensor:
        """Stack `one(draw)`, a pass over x: vectorised where that works and pays, or in a loop."""
        at_once = min(len(draws), self._draws_at_once(x), 2**26 // self.size)
        later = self._varying_calls(x)[1:]
        slow = any(word in call.name for call in later for word in _SLOW_UNDER_VMAP)
        if at_once > 1 and self.shared.vmap_works and not slow:
            try:  # This runs the layers before the first uncertain weight only once.
                return torch.vmap(one, chunk_size=at_once)(draws)
            except RuntimeError:  # data-dependent control flow, or an operation with no rule
                self.shared.vmap_works = False
        return torch.stack([one(draw) for draw in draws])

    def _draws_at_once(self, x: Inputs) -> int:
        widest = max((call.size for call in self._varying_calls(x)), default=1)
        scale = 1 if self.device.type == "cpu" else 32
        return max(1, scale * BLOCK_VALUES // (count_rows(x) * widest or 1))

    def _varying_calls(self, x: Inputs) -> tuple[Call, ...]:
        """The calls from the first that reads an uncertain weight."""
        seen = self.trace(x)
        return seen.calls[seen.first_use({weight.name for weight in self.layout}) :]

    def for_training(self, x: Inputs) -> "Network":
        """A view whose uncertain weights a posterior will replace, with `statistics` found."""
        view = copy.copy(self)
        view.replaced = True
        if buffers := {**dict(self.module.named_buffers()), **self.statistics}:
            trial = {name: buffer.clone() for name, buffer in buffers.items()}
            noise = (
                self.weights.new_ones(self.size).cumsum(0).sin()
                * self.weights.std().nan_to_num()
                / 10
            )
            with (
                torch.no_grad(),
                self.bound(self.unflatten(self.weights + noise), trial, training=True),
            ):
                self.call(two_rows(x))
            view.statistics = {n: b for n, b in buffers.items() if not torch.equal(b, trial[n])}
        return view

    def with_statistics(self, statistics: Statistics) -> "Network":
        """A view that uses these statistics wherever a draw has none of its own."""
        view = copy.copy(self)
        view.statistics = {**self.statistics, **statistics}
        return view

    def _fingerprint(self) -> dict[str, str]:
        uncertain = [name for weight in self.layout for name in weight.names if self.replaced]
        buffers = dict(self.module.named_buffers(remove_duplicate=False))
        moved = {id(buffers[name]) for name in self.statistics if name in buffers}
        return fingerprint(
            self.module, {*uncertain, *(n for n, b in buffers.items() if id(b) in moved)}
        )

    def saved_state(self) -> dict[str, Any]:
        with self.shared.lock:
            return {
                "module": self.module if is_saved(type(self.module)) else None,
                "uncertain": [weight.name for weight in self.layout],
                "first_matrices": self.first_matrices,
                "replaced": self.replaced,
                "statistics": self.statistics,
                "expected": self._fingerprint(),
            }

    @classmethod
    def from_saved_state(
        cls,
        module: nn.Module | None,
        uncertain: list[str],
        first_matrices: list[str],
        replaced: bool,
        statistics: dict[str, Tensor],
        expected: dict[str, str],
    ) -> "Network":
        module = supplied_module.get() if module is None else module
        if module is None:
            raise ValueError(
                "This file holds a posterior over a network of your own. "
                "Give that network too: dubito.load(path, network)."
            )
        present = {name.replace("_orig_mod.", "") for name in unwrapped(module).state_dict()}
        network = cls(module, [name for name in uncertain if name in present] or "all")
        network.replaced, network.statistics = replaced, statistics
        network.first_matrices = first_matrices
        check_fingerprint(expected, network._fingerprint())
        return network


def pick(statistics: Statistics | None, index: int | slice | Tensor) -> dict[str, Tensor]:
    """One draw's statistics, or several draws', out of a stack of them."""
    return {name: stack[index] for name, stack in (statistics or {}).items()}
