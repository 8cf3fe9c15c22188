"""Softmax over the last axis.

On a CPU, PyTorch vectorises along that axis only if it fills a register. With fewer classes it is
ten to twenty times quicker to put them first. The result then keeps that order in memory, which
also speeds up any sum over the classes that follows.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_REGISTER = 16


def softmax(logits: Tensor) -> Tensor:
    return _over_classes(torch.softmax, logits)


def log_softmax(logits: Tensor) -> Tensor:
    return _over_classes(torch.log_softmax, logits)


def likeliest(logits: Tensor) -> Tensor:
    """The first class with the highest logit. On a CPU, only NumPy's argmax is vectorised."""
    return torch.as_tensor(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def _over_classes(function: Callable[[Tensor, int], Tensor], logits: Tensor) -> Tensor:
    if logits.shape[-1] >= _REGISTER or not logits.is_cpu:
        return function(logits, -1)
    return function(logits.movedim(-1, 0), 0).movedim(0, -1)
