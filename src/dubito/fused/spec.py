"""Plain descriptions of the models that the fused kernel can differentiate.

A parameter vector holds the network's weights, then one log scale for each target when
`Head.scale` is "learned".
"""

from dataclasses import dataclass
from typing import Literal

from numpy.typing import NDArray

Activation = Literal[
    "identity", "relu", "leaky_relu", "tanh", "sigmoid", "silu", "gelu", "elu", "softplus"
]


@dataclass(frozen=True)
class Layer:
    """`activation(W h + b)`, with W of shape (outputs, inputs) stored row by row."""

    inputs: int
    outputs: int
    weight: int  # where W starts in the parameter vector
    bias: int | None  # where b starts
    activation: Activation = "identity"
    slope: float = 0.0  # of a leaky ReLU


@dataclass(frozen=True)
class Head:
    """The log density of a row's targets, given the last layer's outputs.

    The squared scale of the "gaussian" and "student" families is s² + floor, where s is `std`
    ("fixed"), the exponential of a parameter ("learned"), or that link ("exp", "softplus") of
    the second half of the outputs. Only "student" has `df`. A negative label is ignored.
    """

    family: Literal["gaussian", "student", "categorical", "bernoulli", "poisson"]
    scale: Literal["fixed", "learned", "exp", "softplus"] = "fixed"
    std: NDArray | None = None  # (targets,)
    floor: NDArray | None = None  # (targets,)
    df: float | None = None


@dataclass(frozen=True)
class GroupedNormal:
    """A normal prior on the whole parameter vector, with a learned precision factor by group.

    With q = precision * (theta - mean)², a parameter of group -1 adds -q / 2 to the log density.
    The factor of every other group has a Gamma(shape, rate) prior and is integrated out, so its
    n parameters add -(shape + n / 2) log(rate + sum(q) / 2). Constants are left to the caller.
    """

    mean: NDArray  # (1 or chains, parameters)
    precision: NDArray  # (parameters,)
    groups: NDArray  # (parameters,), integers from -1
    shape: float
    rate: float
