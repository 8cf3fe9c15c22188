"""A linear-chain CRF on top of a network, through the same recursions as `ChainCRF`."""

from typing import Any, final

import numpy as np
import torch
from torch import Tensor, nn

from dubito.classical.chains import Chain
from dubito.core.distributions import IGNORED, check_labels
from dubito.core.errors import require_count


def _chain(scores: Tensor, transition: Tensor, lengths: Tensor) -> Chain:
    table, moves = (
        each.detach().cpu().double().contiguous().numpy() for each in (scores, transition)
    )
    if not (table.max() < np.inf and moves.max() < np.inf):
        raise ValueError("The scores or the transitions hold NaN or +inf. Lower the learning rate.")
    bounds = np.concatenate([[0], lengths.cpu().numpy().cumsum()])
    return Chain(np.zeros(len(moves)), moves, table, np.arange(len(table)), bounds)


def _check_paths(totals: Any, what: str) -> None:
    if totals.min() == -np.inf:
        raise ValueError(
            f"In sequence {totals.argmin()}, {what} ruled out by `allowed` or by scores of -inf."
        )


class _LogPartition(torch.autograd.Function):
    """The log of the sum over paths. Its gradients are the marginals and the expected moves."""

    @staticmethod
    def forward(context: Any, scores: Tensor, transition: Tensor, lengths: Tensor) -> Tensor:
        totals, marginals, moves = _chain(scores, transition, lengths).smooth(by_sequence=True)
        expected = torch.from_numpy(marginals).to(scores), torch.from_numpy(moves).to(transition)
        context.save_for_backward(*expected, lengths)
        return torch.from_numpy(totals)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        marginals, moves, lengths = context.saved_tensors
        by_token = gradient.to(marginals).repeat_interleave(lengths, output_size=len(marginals))
        return by_token[:, None] * marginals, torch.tensordot(gradient.to(moves), moves, 1), None


@final
class ChainCRFLayer(nn.Module):
    """Turns a network's scores (batch, steps, labels) into a distribution over label sequences.

    `mask` (batch, steps) is False at padding, which is left out of the chain. `allowed` (labels,
    labels) is False where one label may not follow another. The recursions run on the CPU in
    float64, and results return to the scores' device.
    """

    allowed: Tensor

    def __init__(self, n_labels: int, allowed: Any = None) -> None:
        super().__init__()
        require_count("n_labels", n_labels)
        self.transition = nn.Parameter(torch.zeros(n_labels, n_labels))
        self.start = nn.Parameter(torch.zeros(n_labels))
        self.end = nn.Parameter(torch.zeros(n_labels))
        allowed = torch.ones(n_labels, n_labels) if allowed is None else torch.as_tensor(allowed)
        if allowed.shape != self.transition.shape:
            raise ValueError(f"allowed must be {(n_labels, n_labels)}, got {tuple(allowed.shape)}.")
        self.register_buffer("allowed", allowed.bool().clone())

    def forward(self, scores: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        """The log probability of each sequence's labels, (batch,). A label of -100 is unknown,
        and is summed over."""
        table, transition, lengths, mask = self._packed(scores, mask)
        if labels.shape != mask.shape:
            raise ValueError(f"labels must be {tuple(mask.shape)}, got {tuple(labels.shape)}.")
        known = labels[mask][:, None]
        check_labels(known, len(self.start))
        other = (known != torch.arange(len(self.start), device=known.device)) & (known != IGNORED)
        matching = _LogPartition.apply(table.masked_fill(other, -torch.inf), transition, lengths)
        _check_paths(matching.detach(), "the labels are")
        return (matching - _LogPartition.apply(table, transition, lengths)).to(table)

    @torch.no_grad()
    def marginals(self, scores: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, steps, labels) probabilities, zero at padding. They carry no gradient."""
        table, transition, lengths, mask = self._packed(scores, mask)
        totals, marginals, _ = _chain(table, transition, lengths).smooth()
        _check_paths(totals, "every path is")
        result = table.new_zeros(scores.shape)
        result[mask] = torch.from_numpy(marginals).to(table)
        return result

    @torch.no_grad()
    def decode(self, scores: Tensor, mask: Tensor | None = None) -> Tensor:
        """The most probable labels (batch, steps), with -100 at padding."""
        table, transition, lengths, mask = self._packed(scores, mask)
        totals, path = _chain(table, transition, lengths).viterbi()
        _check_paths(totals, "every path is")
        result = torch.full(mask.shape, IGNORED, device=mask.device)
        result[mask] = torch.from_numpy(path).to(mask.device)
        return result

    def _packed(self, scores: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if scores.ndim != 3 or scores.shape[2] != len(self.start) or not scores.numel():
            raise ValueError(
                f"scores must be (batch, steps, {len(self.start)}), got {tuple(scores.shape)}."
            )
        mask = torch.ones_like(scores[..., 0], dtype=torch.bool) if mask is None else mask.bool()
        if mask.shape != scores.shape[:2] or not mask.any(1).all():
            raise ValueError(
                f"mask must be {tuple(scores.shape[:2])} and keep a step of every sequence; got "
                f"the shape {tuple(mask.shape)}."
            )
        lengths, place = mask.sum(1), mask.cumsum(1)
        first, last = (place == 1)[mask][:, None], (place == lengths[:, None])[mask][:, None]
        table = scores[mask].to(torch.promote_types(scores.dtype, torch.float32))
        table = table + self.start.where(first, 0.0) + self.end.where(last, 0.0)
        return table, self.transition.masked_fill(~self.allowed, -torch.inf), lengths, mask
