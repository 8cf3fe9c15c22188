"""Descriptions that are often wanted, and the variances that suit deep ones."""

import math

from dubito.core.errors import check_choice, check_nonnegative, require_count
from dubito.gp.infinite.activations import Activation, Erf, ReLU
from dubito.gp.infinite.layers import AveragePool, Conv, Dense, Flatten, GlobalAveragePool
from dubito.gp.infinite.signal import Layer
from dubito.priors import EdgeOfChaos

_MYRTLE_STAGES = {5: (2, 1, 1), 7: (2, 2, 2), 10: (3, 3, 3)}


def dense_network(
    depth: int = 3,
    activation: str = "relu",
    weight_variance: float = 2.0,
    bias_variance: float = 0.1,
) -> list[Layer]:
    """`depth` hidden layers and the output's, with `activation` between them: "relu", "erf" or
    whatever `Activation` takes. `weight_variance` and `bias_variance` are as for `Dense`."""
    require_count("depth", depth, least=0)
    dense = Dense(weight_variance, bias_variance)
    function = {"relu": ReLU(), "erf": Erf()}.get(activation) or Activation(activation)
    return [Flatten(), dense, *[function, dense] * depth]


def myrtle(depth: int = 5, weight_variance: float = 2.0, bias_variance: float = 0.0) -> list[Layer]:
    """Three stages of 3 x 3 convolutions, with average pooling after each (Shankar et al. 2020).
    `depth` is 5, 7 or 10, and `weight_variance` and `bias_variance` are as for `Dense`."""
    check_choice("depth", depth, _MYRTLE_STAGES)
    layers: list[Layer] = []
    pools = (AveragePool(), AveragePool(), GlobalAveragePool())
    for count, pool in zip(_MYRTLE_STAGES[depth], pools, strict=True):
        layers += [*[Conv(weight_variance, bias_variance), ReLU()] * count, pool]
    return [*layers, Dense(weight_variance, bias_variance)]


def edge_of_chaos(activation: str = "tanh", bias_variance: float = 0.05) -> tuple[float, float]:
    """The weight and bias variances at which depth neither pulls all inputs together nor drives
    them apart (Schoenholz et al. 2017), for a named `activation` and a chosen `bias_variance`.
    For ReLU the only such pair is (2, 0).

    >>> [round(variance, 2) for variance in edge_of_chaos("tanh", 0.05)]
    [1.76, 0.05]
    """
    check_nonnegative("bias_variance", bias_variance)
    gain = EdgeOfChaos(activation, math.sqrt(bias_variance) + 1e-12).gain
    return (2.0, 0.0) if activation == "relu" else (gain**2, bias_variance)
