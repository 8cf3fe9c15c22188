"""Refusing weights that were never trained, around which a Gaussian would mean nothing."""

from typing import NoReturn, final

import torch
from torch import Tensor

from dubito.core import initialization
from dubito.core.data import Batch
from dubito.core.model import SKILLED, Model

_TELLING_SIZE = 64  # fewer weights may look untrained by chance


@final
class UntrainedCheck:
    """It reads the first outputs of the curvature's own pass, and makes a pass of its own only to
    confirm a suspicion."""

    def __init__(self, model: Model) -> None:
        self.model, self.done = model, False
        self.seen: list[tuple[Tensor, Tensor]] = []
        network = model.network
        if initialization.plainly_untrained(network):
            _refuse("its weights are as PyTorch made them")
        # A new head on good features may beat a constant by luck.
        last = network.trace(model.example).last_matrices
        for weight, fresh in zip(
            network.layout, initialization.untrained_weights(network), strict=True
        ):
            telling = weight.name in last and weight.size >= _TELLING_SIZE
            if fresh and telling and model.skill < SKILLED:
                _refuse(f"{weight.name} looks newly made, and explains little of these data")

    def __call__(self, outputs: Tensor, batch: Batch) -> None:
        if self.done:
            return
        alike = not self.seen or outputs.shape[1:] == self.seen[0][0].shape[1:]
        self.seen += [(outputs, batch.y.to(outputs.device))] * alike
        enough = sum(len(y) for _, y in self.seen) >= min(256, self.model.data.rows)
        if enough or not alike or sum(f.numel() for f, _ in self.seen) > 2**22:
            skill = self.model.likelihood.skill(*map(torch.cat, zip(*self.seen, strict=True)))
            self.done, self.seen = True, []
            if skill <= 0 and self.model.skill <= 0:
                _refuse("on these data it is no better than a constant")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"The network looks untrained: {reason}. "
        "Train it, or give Laplace(start=MAP()) to train it first."
    )
