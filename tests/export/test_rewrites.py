"""Each rewrite against the operation that it stands for."""

import pytest
import torch
from torch import nn

from dubito.export.recording import record
from dubito.export.rewrites import rewrites


def rewritten(function, x):
    """The graph, recorded on other values than x, on x."""
    example = x.flip(0).clone()
    graph = record(torch.func.functionalize(record(function, [example])), [example], rewrites())
    return graph(x), {str(node.target) for node in graph.graph.nodes}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(2, 4, 3, stride=2, padding=2, dilation=2), (8,)),
        (nn.Conv2d(2, 4, (3, 2), stride=(3, 2), groups=2), (8, 7)),
        (nn.ConvTranspose2d(2, 3, 3, stride=2, padding=1, output_padding=1), (3, 4)),
        (nn.ConvTranspose1d(2, 3, 2, dilation=3, output_padding=2), (4,)),
        (nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), (5,)),
        (nn.BatchNorm2d(2).eval(), (3, 2)),
        (nn.InstanceNorm1d(2, affine=True), (5,)),
        (nn.MaxPool2d(3, stride=2, padding=1), (7, 6)),
        (nn.MaxPool3d(2), (4, 5, 2)),
        (nn.AdaptiveMaxPool2d((2, 3)), (5, 7)),
        (nn.AvgPool1d(3, 2), (9,)),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), (6, 7)),
        (nn.AdaptiveAvgPool2d((2, 3)), (5, 7)),
        (nn.AdaptiveAvgPool3d(2), (3, 5, 4)),
        (nn.Upsample(scale_factor=2), (3, 4)),
        (nn.Upsample((5, 7), mode="bilinear"), (3, 4)),
        (nn.Upsample(scale_factor=1.5, mode="bicubic", align_corners=True), (4, 6)),
        (nn.ReflectionPad2d((1, 2, 0, 1)), (3, 4)),
        (nn.ReplicationPad1d(2), (3,)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_gradients_of_layers(layer, shape):
    layer = layer.double()

    def gradient(x):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(layer(leaf).sin().sum(), [leaf, *layer.parameters()])

    x = normal(2, 2, *shape)
    result, operations = rewritten(gradient, x)
    torch.testing.assert_close(result, gradient(x))
    assert not [name for name in operations if "backward" in name or "adaptive_avg" in name]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("function", "values"),
    [
        (torch.erfc, torch.linspace(-8, 8, 81)),
        (torch.digamma, torch.logspace(-4, 9, 40)),
        (torch.log1p, torch.logspace(-20, 3, 60)),
    ],
    ids=["erfc", "digamma", "log1p"],
)
def test_special_functions_keep_their_relative_accuracy(function, values, dtype):
    result, operations = rewritten(function, values.to(dtype))
    assert not [name for name in operations if function.__name__ in name]
    tolerance = 1e-4 if dtype == torch.float32 else 1e-9
    torch.testing.assert_close(result.double(), function(values.double()), rtol=tolerance, atol=0)


def test_cholesky_factors_and_marks_failures():
    roots = normal(4, 5, 5)
    matrices = roots @ roots.mT
    matrices[1, 4, 4] = -1
    (root, failed), _ = rewritten(lambda x: tuple(torch.linalg.cholesky_ex(x)), matrices)
    assert (failed != 0).tolist() == [False, True, False, False]
    torch.testing.assert_close(root[failed == 0], torch.linalg.cholesky(matrices[failed == 0]))


def test_a_bound_moves_outwards_by_a_step_or_two():
    values = torch.tensor([-3e7, -1.0, 0.0, 1.999, torch.inf])
    up = torch.tensor(torch.inf)
    result, _ = rewritten(lambda x: x.nextafter(up), values)
    assert (result >= values.nextafter(up)).all()
    torch.testing.assert_close(result, values, rtol=3e-7, atol=1e-37)
