"""Holding many small tensors for long, without cutting up the heap.

A small tensor that outlives a block's large temporaries pins the hole that they leave, and glibc's
aligned allocator cannot use that hole again. A million rows left 2 GiB of such holes.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SLAB_BYTES = 2**25  # large enough to be mapped, so that only what is written takes memory


@cache
def keep_freed_memory() -> None:
    """glibc keeps freed memory up to twice the largest block yet freed. Without this block, which
    is never touched, a step's temporaries would go back to the system and be faulted in again."""
    torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")


class Place(NamedTuple):
    slab: Tensor
    start: int
    shape: torch.Size

    def get(self) -> Tensor:
        return self.slab[self.start : self.start + self.shape.numel()].view(self.shape)


class Shelf:
    def __init__(self) -> None:
        self._open: dict[tuple[torch.dtype, torch.device], tuple[Tensor, int]] = {}

    def put(self, tensor: Tensor) -> Place:
        """Keep a copy."""
        kind = (tensor.dtype, tensor.device)
        slab, used = self._open.get(kind, (None, 0))
        if slab is None or used + tensor.numel() > len(slab):
            slab, used = tensor.new_empty(max(tensor.numel(), _SLAB_BYTES // tensor.itemsize)), 0
        self._open[kind] = slab, used + tensor.numel()
        place = Place(slab, used, tensor.shape)
        place.get().copy_(tensor)
        return place


def fetch(value: Any) -> Any:
    """A place's tensor, or a tuple or dictionary of them. Anything else is given back as it is."""
    if isinstance(value, Place):
        return value.get()
    if isinstance(value, dict):
        return {name: fetch(item) for name, item in value.items()}
    return tuple(map(fetch, value)) if isinstance(value, tuple) else value
