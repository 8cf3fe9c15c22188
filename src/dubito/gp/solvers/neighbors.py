"""Rows that are near each other, as the kernel sees them."""

import math
from collections.abc import Sequence

import torch
from scipy import spatial
from torch import Tensor

from dubito.gp.kernels import Kernel
from dubito.gp.problem import Problem


def neighbor_tree(kernel: Kernel, x: Tensor) -> spatial.cKDTree:
    return spatial.cKDTree(kernel.coordinates(x).cpu().numpy(), leafsize=32)


def cells(problem: Problem, size: int) -> Sequence[Tensor]:
    """The rows, split at medians until no part has more than `size`."""
    order = torch.from_numpy(neighbor_tree(problem.kernel, problem.x).indices).to(problem.y.device)
    return order.tensor_split(2 ** max(0, math.ceil(math.log2(problem.rows / size))))
