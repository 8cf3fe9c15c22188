"""One forward pass, from which each row's gradients are read without building a Jacobian."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import final

import torch
from torch import Tensor

from dubito.core.inputs import Inputs, count_rows, map_inputs, take_rows
from dubito.core.interception import Interception, LayerCall, probe_usage
from dubito.core.network import Network
from dubito.core.randomness import normal_like, stream
from dubito.methods.laplace.gradients import Gradient, from_calls, nothing
from dubito.methods.laplace.layers import RowAxis, WeightMatrix, as_matrices, by_row, holds_rows

Use = tuple[LayerCall, Tensor]  # a call, and its output or that output's gradients


@final
class Tape:
    """The network at `weights` on the rows x. Reverse passes stop at each layer's output, where
    the gradient and the layer's inputs say all about the weight's gradient for every row."""

    def __init__(
        self, network: Network, weights: Tensor, matrices: Sequence[WeightMatrix], x: Inputs
    ) -> None:
        self.network, self.x, self.rows = network, network.prepare(x), count_rows(x)
        self.parameters = network.unflatten(weights)
        # The handler holds these and not the tape: a cycle would keep the graph alive.
        calls: list[Use] = []
        arrived: list[Use] = []
        unseen: set[int] = set()  # weights that these rows used in a way that cannot be read
        self.calls, self._arrived, self._unseen = calls, arrived, unseen
        read = {start for matrix in matrices if matrix.row_axis for start in matrix.starts}
        record = partial(_record, self.rows, weights.new_zeros((), requires_grad=True), arrived)

        def handler(call: LayerCall) -> Tensor:
            starts = {weight.start for weight in (call.weight, call.bias) if weight}
            unseen.update(starts - read)
            if starts.isdisjoint(read):
                return call.plain()
            call, output = record(call)
            if not call.recomputed:
                calls.append((call, output))
            return output

        self._mode = Interception(
            network.layout,
            self.parameters,
            handler,
            normalization=True,
            on_other_use=lambda weight: unseen.add(weight.start),
        )
        with self._active():
            self._outputs = network.call(self.x)
        self.outputs = self._outputs.detach()

    @contextmanager
    def _active(self) -> Iterator[None]:
        with torch.enable_grad(), self.network.bound(self.parameters), self._mode:
            yield

    def backward(self, directions: Tensor) -> list[Use]:
        """The calls, with the gradients of their outputs along directions (k, rows, ...)."""
        outputs = self._outputs
        lone = len(self.calls) == 1 and self.calls[0][1] is outputs and not outputs._version
        if lone and outputs.requires_grad:  # a last layer, whose output is the network's
            return [(self.calls[0][0], directions)]
        passes = []
        if outputs.requires_grad:
            with self._active():
                for direction in directions.unbind():
                    outputs.backward(direction, retain_graph=True)
                    passes.append(self._arrived.copy())
                    self._arrived.clear()
        return [
            (each[0][0], _stacked(each).to(self.network.dtype))
            for each in zip(*passes, strict=True)
        ]

    def gradients(
        self, directions: Tensor, matrices: Sequence[WeightMatrix]
    ) -> dict[WeightMatrix, Gradient]:
        readable = [m for m in matrices if self._unseen.isdisjoint(m.starts)]
        uses = uses_by_start(self.backward(directions)) if readable else {}
        found: dict[WeightMatrix, Gradient] = {}
        for matrix in readable:
            own, axis = uses.get(matrix.start), matrix.row_axis or (0, False)
            if own is None:  # these rows took a branch that passes it by
                found[matrix] = nothing(matrix, directions)
            elif all(holds_rows(call, each[0], axis, self.rows) for call, each in own):
                found[matrix] = from_calls(matrix, own, self.rows)
        rest = [matrix for matrix in matrices if matrix not in found]
        return found | (self._row_by_row(directions, rest) if rest else {})

    def head(self, matrix: WeightMatrix) -> LayerCall | None:
        """The matrix's only call, if what that returns is the network's output as it stands."""
        own = uses_by_start(self.calls).get(matrix.start, [])
        if len(own) != 1 or not self._unseen.isdisjoint(matrix.starts) or matrix.shape[0] > 1:
            return None
        call, output = own[0]
        plain = call.kind in ("linear", "convolution") and call.weight.start == matrix.start
        same = plain and not output._version and output.shape == self.outputs.shape
        copy = same and (
            output is self._outputs or torch.equal(output.to(self.outputs), self.outputs)
        )
        return call if copy else None

    def _row_by_row(
        self, directions: Tensor, matrices: Sequence[WeightMatrix]
    ) -> dict[WeightMatrix, Gradient]:
        """The general path, in which every row has a copy of the weights to itself."""
        places = {weight.start: k for k, weight in enumerate(self.network.layout)}
        chosen = [places[start] for matrix in matrices for start in matrix.starts]
        results = {
            k: directions.new_zeros(len(directions), self.rows, self.parameters[k].numel())
            for k in chosen
        }

        def run(leaves: Sequence[Tensor], x: Inputs) -> Tensor:
            with self.network.bound(substituted(leaves)):
                return self.network.call(x)

        def substituted(leaves: Sequence[Tensor]) -> list[Tensor]:
            own = dict(zip(chosen, leaves, strict=True))
            return [own.get(k, parameter) for k, parameter in enumerate(self.parameters)]

        def collect(outputs: Tensor, leaves: Sequence[Tensor], rows: slice) -> None:
            for number, direction in enumerate(
                directions[:, rows] if outputs.requires_grad else ()
            ):
                outputs.backward(direction, retain_graph=True)
                for k, leaf in zip(chosen, leaves, strict=True):
                    if leaf.grad is not None:
                        results[k][number, rows] = leaf.grad.to_dense().reshape(len(outputs), -1)
                        leaf.grad = None

        values = [self.parameters[k].detach() for k in chosen]
        with torch.enable_grad():
            try:
                leaves = [v.expand(self.rows, *v.shape).clone().requires_grad_() for v in values]
                rows = torch.arange(self.rows, device=self.network.device)[:, None]
                self.network.trace(self.x)  # which must not be taken under vmap
                with quiet_vmap():
                    outputs = torch.vmap(
                        lambda own, row: run(own, map_inputs(lambda t: t[row], self.x))[0]
                    )(leaves, rows)
                collect(outputs, leaves, slice(None))
            except RuntimeError:  # recurrent layers, checkpointing, data-dependent control flow
                leaves = [value.requires_grad_() for value in values]
                with self.network.bound(substituted(leaves)):
                    for row in (slice(i, i + 1) for i in range(self.rows)):
                        collect(self.network.call(take_rows(self.x, row)), leaves, row)
        return {m: m.join(*(results[places[start]] for start in m.starts)) for m in matrices}


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Where `vmap` loops by itself it asks the user to report that, though we would loop too."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


def _record(rows: int, anchor: Tensor, arrived: list[Use], call: LayerCall) -> Use:
    if call.kind == "embedding" and call.inputs.ndim > 1 and len(call.inputs) == 1 < rows:
        # Positions are looked up once and broadcast, which would add up the rows' gradients.
        call = dataclasses.replace(call, inputs=call.inputs.expand(rows, *call.inputs.shape[1:]))
    output = call.plain()
    kept = dataclasses.replace(
        call, inputs=call.inputs.detach(), arguments=call.arguments | {"input": None}
    )
    if torch.is_grad_enabled():
        # A hook on a view is lost if the network then changes the view in place.
        if not output.requires_grad or output._is_view():
            output = output + anchor
        output.register_hook(lambda gradient: arrived.append((kept, gradient)))
    return kept, output


def _stacked(passes: Sequence[Use]) -> Tensor:
    """(passes, ...), stored with the passes beside the features, so that one matrix product over
    the positions serves them all."""
    (call, first), *others = passes
    if not others:
        return first[None]
    axis = call.feature_axis % first.ndim
    return torch.stack([gradient for _, gradient in passes], axis).movedim(axis, 0)


def uses_by_start(uses: Sequence[Use]) -> dict[int, list[Use]]:
    grouped: dict[int, list[Use]] = {}
    for call, tensor in uses:
        for weight in filter(None, (call.weight, call.bias)):
            grouped.setdefault(weight.start, []).append((call, tensor))
    return grouped


def find_matrices(network: Network, weights: Tensor, x: Inputs) -> list[WeightMatrix]:
    """The weights as matrices. Sending a gradient back from one row at a time shows which axis of
    each layer's output holds the rows; a layer that mixes rows takes the general path."""
    # The first row comes again last, so that a network that sorts its rows is seen to move them.
    rows, last = 4, count_rows(x) - 1
    example = take_rows(x, torch.tensor([0, last // 2, last, 0]))
    matrices = as_matrices(network.layout, probe_usage(network, x, normalization=True))
    try:
        tape = Tape(network, weights, matrices, example)
    except RuntimeError:  # the network cannot take a lookup for each row where it made one for all
        matrices = [dataclasses.replace(m, row_axis=None) if m.lookup else m for m in matrices]
        tape = Tape(network, weights, matrices, example)
    alone = torch.eye(rows).to(tape.outputs).view(rows, rows, *[1] * (tape.outputs.ndim - 1))
    uses = uses_by_start(tape.backward(alone * normal_like(tape.outputs, stream(0, "rows"))))
    if not uses and all(matrix.row_axis for matrix in matrices):
        raise ValueError(
            "No gradient reaches the uncertain weights from the network's output. Use other "
            "weights, take them out of no_grad() or detach(), or checkpoint with "
            "use_reentrant=False."
        )

    def separates(call: LayerCall, gradients: Tensor, axis: RowAxis) -> bool:
        if not holds_rows(call, gradients[0], axis, rows):
            return False
        last = gradients.movedim(call.feature_axis + (call.feature_axis > 0), -1)
        return not by_row(last, axis, rows).flatten(2).any(2).fill_diagonal_(False).any()

    def settled(matrix: WeightMatrix) -> WeightMatrix:
        own = uses.get(matrix.start, []) if matrix.row_axis else []
        if not own:  # unreadable, or cut off from the output
            return matrix
        axes = [(axis, fastest) for axis in range(3) for fastest in (False, True)]
        axis = next((a for a in axes if all(separates(*use, a) for use in own)), None)
        positions = sum(each[0].numel() // each[0].shape[c.feature_axis] for c, each in own) // rows
        return dataclasses.replace(matrix, row_axis=axis, positions=max(1, positions))

    return [settled(matrix) for matrix in matrices]
