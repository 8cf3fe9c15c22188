import pytest
import torch

from dubito.core.dense import dense_outputs
from dubito.core.network import Network
from dubito.fused.forward import outputs
from dubito.nn import MLP


@pytest.mark.parametrize("sizes", [[1, 1], [3, 5, 2], [17, 16, 33, 7], [300, 9, 1]])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("rows", [1, 65, 3000])
def test_draws_equal_pytorchs_and_ignore_their_neighbours(sizes, activation, rows):
    generator = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, sizes[0], generator=generator)
    network = Network(MLP(sizes, activation), None, x)
    layers = network.dense_layers(x)
    theta = network.weights + 0.1 * torch.randn(7, network.size, generator=generator)
    actual = outputs(layers, theta.numpy(), x.numpy())
    torch.testing.assert_close(torch.from_numpy(actual).mT, dense_outputs(layers, theta, x))
    assert (outputs(layers, theta.numpy(), x[-1:].numpy()) == actual[..., -1:]).all()


def test_parameters_that_lack_the_last_bias_are_refused():
    x = torch.zeros(2, 3)
    network = Network(MLP([3, 5, 2]), None, x)
    with pytest.raises(ValueError, match="do not fit"):
        outputs(network.dense_layers(x), network.weights[None, :-1].numpy(), x.numpy())
