"""How the outputs move when the weights do, to first order."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dubito.core.inputs import Inputs, count_rows, take_rows
from dubito.core.network import Network
from dubito.methods.laplace.gradients import dense
from dubito.methods.laplace.layers import WeightMatrix
from dubito.methods.laplace.planning import count_outputs
from dubito.methods.laplace.tape import Tape, quiet_vmap

_JACOBIAN_VALUES = 2**22
# In the widest layer, over the offsets that go through together: as many as there are weights.
_MOVED_VALUES = (2**19, 2**23)  # at least and at most
_BACKENDS = threading.Lock()  # the choice of kernels is global, and is put back by one at a time


def push_forward(
    network: Network,
    weights: Tensor,
    matrices: Sequence[WeightMatrix],
    x: Inputs,
    offsets: Iterable[Tensor],
    count: int,
) -> Iterator[Tensor]:
    """J v for `count` offsets v of the matrices, given as stacks (k, size): (k, rows, ...).

    The gradient J'u is linear in u, so its own gradient along v is J v. That is one pass for each
    v, and unlike forward mode it works on recurrent layers.
    """
    outputs = count_outputs(network, x)
    small = outputs < count and outputs * network.size <= _JACOBIAN_VALUES
    graph = None if small else _transposed_graph(network, weights, matrices, x)
    room = min(max(_MOVED_VALUES[0], network.used_size(x)), _MOVED_VALUES[1])
    at_once = max(1, room // (count_rows(x) * network.trace(x).widest))
    for stack in offsets:
        if graph is None:
            yield _output_by_output(network, weights, matrices, x, stack)
            continue
        for part in stack.split(at_once):
            try:
                moves = _through_graph(network, graph, part)
            except RuntimeError:  # an operation that has no second derivative
                moves = _output_by_output(network, weights, matrices, x, part)
            yield moves


_Graph = tuple[Tensor, dict[int, Tensor]]  # u, and J'u by place in the layout


def _transposed_graph(
    network: Network, weights: Tensor, matrices: Sequence[WeightMatrix], x: Inputs
) -> _Graph | None:
    starts = {start for matrix in matrices for start in matrix.starts}
    parameters = [part.detach() for part in network.unflatten(weights)]
    places = [k for k, weight in enumerate(network.layout) if weight.start in starts]
    leaves = [parameters[k].requires_grad_() for k in places]
    cudnn = torch.backends.cudnn
    # Fused attention and cuDNN's recurrent layers have no second derivative.
    with torch.enable_grad(), network.bound(parameters), _BACKENDS, sdpa_kernel(SDPBackend.MATH):
        recurrent = any(isinstance(module, torch.nn.RNNBase) for module in network.module.modules())
        before, cudnn.enabled = cudnn.enabled, cudnn.enabled and not recurrent
        try:
            outputs = network.call(x)
            cotangent = torch.zeros_like(outputs, requires_grad=True)
            gradients = torch.autograd.grad(
                outputs, leaves, cotangent, create_graph=True, allow_unused=True
            )
        except RuntimeError:  # reentrant checkpointing
            return None
        finally:
            cudnn.enabled = before
    pairs = zip(places, gradients, strict=True)
    return cotangent, {k: g for k, g in pairs if g is not None and g.requires_grad}


def _through_graph(network: Network, graph: _Graph, offsets: Tensor) -> Tensor:
    """Offsets that go through together read each fixed weight once, which is most of the time that
    a large network takes on a few rows."""
    cotangent, gradients = graph

    def one(offset: Tensor) -> Tensor:
        parts = network.unflatten(offset)
        along = [parts[k] for k in gradients]
        return torch.autograd.grad(list(gradients.values()), cotangent, along, retain_graph=True)[0]

    if len(offsets) > 1:
        with suppress(RuntimeError), quiet_vmap():
            return torch.vmap(one)(offsets)
    return torch.stack([one(offset) for offset in offsets])


def _output_by_output(
    network: Network, weights: Tensor, matrices: Sequence[WeightMatrix], x: Inputs, offsets: Tensor
) -> Tensor:
    shape = torch.Size(network.trace(x).output_shape)
    at_once = max(1, min(shape.numel(), _JACOBIAN_VALUES // network.size))
    rows = max(1, _JACOBIAN_VALUES // (at_once * network.size))
    moved = offsets.new_zeros(len(offsets), count_rows(x), shape.numel())
    for first in range(0, count_rows(x), rows):
        tape = Tape(network, weights, matrices, take_rows(x, slice(first, first + rows)))
        for start in range(0, shape.numel(), at_once):
            directions = unit_directions(tape.outputs, start, at_once)
            for matrix, gradient in tape.gradients(directions, matrices).items():
                moved[:, first : first + rows, start : start + at_once] += torch.einsum(
                    "drgoi,kgoi->krd", dense(gradient, matrix), matrix.take(offsets)
                )
    return moved.view(*moved.shape[:2], *shape)


def unit_directions(outputs: Tensor, start: int, count: int) -> Tensor:
    """(at most count, rows, ...), each picking one of a row's outputs, from `start` on."""
    index = torch.arange(outputs[0].numel(), device=outputs.device)
    units = (index[start : start + count, None] == index).to(outputs.dtype)
    return units.view(-1, 1, *outputs.shape[1:]).expand(-1, *outputs.shape)
