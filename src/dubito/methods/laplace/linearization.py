"""The Gaussian over the outputs that a Gaussian over the weights gives, to first order
(Immer, Korzepa and Bauer 2021)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import final

import torch
from torch import Tensor

from dubito.core.gaussian_forecast import GaussianOutputs
from dubito.core.inputs import Inputs, map_inputs
from dubito.core.network import Network
from dubito.core.randomness import derive, stream
from dubito.methods.laplace.bases import times
from dubito.methods.laplace.curvature import Block, Curvature
from dubito.methods.laplace.gradients import layer_inputs
from dubito.methods.laplace.kronecker import KroneckerBlock
from dubito.methods.laplace.planning import EXACT_OUTPUTS, batch_rows, count_outputs, row_work
from dubito.methods.laplace.tangents import push_forward, unit_directions
from dubito.methods.laplace.tape import Tape

JOINT_OUTPUTS = 32  # up to here, a row's outputs get their whole covariance
_EXACT_WORK = 2**24  # multiplications a row, for a reverse pass from each of more outputs
_STACK_VALUES = 2**22

Spread = Callable[[float], Tensor]  # from the prior's scale


@final
@dataclass(frozen=True, eq=False)
class Linearization:
    """With a `softmax_axis`, spreads are of the logits less their mean under the probabilities.
    That changes no prediction, and drops a common shift that only the prior bounds."""

    network: Network
    weights: Tensor
    curvature: Curvature
    softmax_axis: int | None
    seed: int
    draws: int  # that estimate the variance where a row has too many outputs to take one by one
    exact_work: int = _EXACT_WORK
    _kept: dict[tuple[float, int], list[Tensor]] = field(default_factory=dict, init=False)

    def block_rows(self, x: Inputs) -> int:
        blocks, outputs = self.curvature.blocks, count_outputs(self.network, x)
        passes = min(outputs, JOINT_OUTPUTS) if self._is_exact(blocks, outputs) else 2
        joint = passes > 2 or outputs <= 2
        dense = joint and any(len(b.matrices) > 1 or b.form == "low_rank" for b in blocks)
        return batch_rows(self.network, self.curvature.matrices, x, passes, dense)

    def gaussian(self, x: Inputs) -> Callable[[float], GaussianOutputs]:
        """For a block of rows, as a function of the prior's scale."""
        with torch.inference_mode(False):
            x = map_inputs(torch.clone, x)
        mean, spread = self.moments(x)

        def at(scale: float) -> GaussianOutputs:
            def draw(n: int, seed: int) -> Tensor:
                with torch.inference_mode(False), torch.no_grad():
                    offsets = self.offsets(n, seed, scale, self.curvature.blocks)
                    moves = push_forward(
                        self.network, self.weights, self.curvature.matrices, x, offsets, n
                    )
                    return torch.cat(list(moves)).add_(mean)

            values = spread(scale)
            if mean[0].numel() <= JOINT_OUTPUTS:
                variance = values.diagonal(0, 1, 2).reshape(mean.shape)
                root = _root(values).permute(2, 0, 1).reshape(-1, *mean.shape)
                return GaussianOutputs(mean, variance, draw, root if len(root) > 1 else None)
            if (probs := self._probs(mean)) is not None:
                # Independent logits with these variances have the right differences between two
                # classes, and between a leader and many others.
                values = values / (1 - probs).clamp_min_(1e-3)
            return GaussianOutputs(mean, values, draw)

        return at

    def moments(self, x: Inputs) -> tuple[Tensor, Spread]:
        """The outputs, and their covariance (rows, k, k) if they are few, or else variance."""
        with torch.inference_mode(False), torch.no_grad():
            tape = Tape(self.network, self.weights, self.curvature.matrices, x)
            mean, blocks = tape.outputs, self.curvature.blocks
            probs, outputs = self._probs(mean), mean[0].numel()
            if outputs <= JOINT_OUTPUTS:
                return mean, self._exact(tape, blocks, probs, 0, True)
            heads = {b: head for b in blocks if (head := self._head(tape, b, probs))}
        rest = [block for block in blocks if block not in heads]

        def spread(scale: float) -> Tensor:
            with torch.inference_mode(False), torch.no_grad():
                variance = sum((head(scale) for head in heads.values()), torch.zeros_like(mean))
                if rest and self._is_exact(rest, outputs):
                    tape = Tape(self.network, self.weights, self.curvature.matrices, x)
                    starts = range(0, outputs, JOINT_OUTPUTS)
                    parts = [self._exact(tape, rest, probs, at, False)(scale) for at in starts]
                    variance += torch.cat(parts, 1).view(mean.shape)
                elif rest:
                    variance += self._sampled(x, rest, probs, scale)
                return variance

        return mean, spread

    def offsets(self, n: int, seed: int, scale: float, blocks: Sequence[Block]) -> Iterator[Tensor]:
        """n draws of the weights less their mean, in stacks. Only those of `blocks` are valid."""
        generator = stream(seed, "weights", device=self.network.device)
        at_once = max(1, _STACK_VALUES // self.network.size)
        for first in range(0, n, at_once):
            stack = self.weights.new_empty(min(at_once, n - first), self.network.size)
            yield _colored(stack.normal_(generator=generator), blocks, scale)

    def _is_exact(self, blocks: Sequence[Block], outputs: int) -> bool:
        matrices = [matrix for block in blocks for matrix in block.matrices]
        cheap = outputs <= EXACT_OUTPUTS and outputs * row_work(matrices) <= self.exact_work
        return cheap or outputs <= max(JOINT_OUTPUTS, self.draws)

    def _probs(self, mean: Tensor) -> Tensor | None:
        if self.softmax_axis is None:
            return None
        return torch.nn.functional.hardshrink(mean.softmax(self.softmax_axis), 1e-9)

    def _summed(self, stack: Tensor) -> Tensor:
        """Over the classes of (k, rows, ...)."""
        assert self.softmax_axis is not None
        return stack.sum(self.softmax_axis + (self.softmax_axis > 0), keepdim=True)

    def _exact(
        self, tape: Tape, blocks: Sequence[Block], probs: Tensor | None, start: int, joint: bool
    ) -> Spread:
        directions = unit_directions(tape.outputs, start, JOINT_OUTPUTS)
        if probs is not None:
            directions = directions - probs * self._summed(directions)
        gradients = tape.gradients(directions, [m for block in blocks for m in block.matrices])
        projected = [(block, block.project(gradients)) for block in blocks]
        return lambda scale: torch.stack(
            [block.covariance(each, scale, joint) for block, each in projected]
        ).sum(0)

    def _head(self, tape: Tape, block: Block, probs: Tensor | None) -> Spread | None:
        """A last layer's share needs no reverse pass."""
        if not isinstance(block, KroneckerBlock) or not (call := tape.head(block.matrices[0])):
            return None
        axis = call.feature_axis % tape.outputs.ndim
        if self.softmax_axis is not None and self.softmax_axis % tape.outputs.ndim != axis:
            return None
        inputs = layer_inputs(call, block.matrices[0].bias_start is not None, self.network.dtype)
        inputs = times(inputs, block.right).flatten(0, -2)
        shape = tape.outputs.movedim(axis, -1).shape
        flat = None if probs is None else probs.movedim(axis, -1).flatten(0, -2)
        return lambda scale: (
            block.output_variance(inputs, scale, flat).view(shape).movedim(-1, axis)
        )

    def _sampled(
        self, x: Inputs, blocks: Sequence[Block], probs: Tensor | None, scale: float
    ) -> Tensor:
        matrices = [matrix for block in blocks for matrix in block.matrices]
        count, offsets = self._fixed_offsets(blocks, scale)
        squares = self.weights.new_zeros(())
        for moves in push_forward(self.network, self.weights, matrices, x, offsets, count):
            moves = moves if probs is None else moves - self._summed(moves * probs)
            squares = squares + moves.square_().sum(0)
        return squares / count

    def _fixed_offsets(self, blocks: Sequence[Block], scale: float) -> tuple[int, Iterator[Tensor]]:
        """The same draws for every block of rows, or for a few weights a whole basis of them."""
        size = self.network.size
        if size <= 2 * self.draws:
            basis = math.sqrt(size) * torch.eye(size).to(self.weights)
            return size, iter([_colored(basis, blocks, scale)])
        offsets = self.offsets(self.draws, derive(self.seed, "variance"), scale, blocks)
        if self.draws * size > 16 * _STACK_VALUES:
            return self.draws, offsets
        if (key := (scale, len(blocks))) not in self._kept:
            self._kept.clear()
        stacks = self._kept[key] = self._kept.get(key) or list(offsets)
        return self.draws, iter(stacks)


def _colored(stack: Tensor, blocks: Sequence[Block], scale: float) -> Tensor:
    for block in blocks:
        block.color(stack, scale)
    return stack


def _root(covariance: Tensor) -> Tensor:
    """A Cholesky factor, with just enough added for a singular or rounded matrix to have one."""
    limits, diagonal = torch.finfo(covariance.dtype), covariance.diagonal(0, 1, 2)
    padded = covariance + (100 * limits.eps * diagonal + limits.tiny**0.5).diag_embed()
    root, failed = torch.linalg.cholesky_ex(padded.double())
    return root.to(covariance).where(failed[:, None, None] == 0, diagonal.sqrt().diag_embed())
