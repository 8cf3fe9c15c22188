"""A user's rows and labels, gathered from loaders into memory."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dubito.core.inputs import as_tensor
from dubito.core.randomness import borrowed_global_state
from dubito.core.sources import as_data, input_batches


def gathered(x: Any) -> Any:
    """The inputs of a `Dataset` or `DataLoader` as one tensor, and anything else as it is."""
    return _joined(list(input_batches(x))) if isinstance(x, Dataset | DataLoader) else x


def exact(x: Any) -> Tensor:
    """The rows as a tensor. Whole numbers that single precision would round become doubles."""
    tensor = as_tensor(gathered(x), "data")
    if tensor.is_floating_point() or tensor.element_size() < 4:
        return tensor
    doubles = tensor.double()
    return doubles if (doubles.abs() > 2**24).any() else tensor


def labelled(x: Any, y: Any) -> tuple[Any, Any]:
    """Rows and labels, given apart or else together in `x`."""
    if y is not None:
        if isinstance(x, DataLoader):
            raise TypeError(
                "A loader may shuffle its rows, which would part them from `y`. "
                "Put the labels in the loader, or give two arrays."
            )
        return gathered(x), y
    with borrowed_global_state(0, torch.device("cpu")):
        batches = list(as_data(x).batches(1024))
    return _joined([batch.x for batch in batches]), _joined([batch.y for batch in batches])


def _joined(batches: list[Any]) -> Tensor:
    if not batches:
        raise ValueError("The data have no rows.")
    if not all(isinstance(batch, Tensor) for batch in batches):
        raise TypeError(
            f"The data give their inputs as a {type(batches[0]).__name__}, but a generative model "
            "takes one tensor. Join them, or pick one."
        )
    if len(shapes := {tuple(batch.shape[1:]) for batch in batches}) > 1:
        raise ValueError(f"The rows have the shapes {sorted(shapes)}. Pad or crop them to one.")
    return torch.cat(batches)
