import torch
from torch.nn import functional

from dubito.core.products import linear


def test_wide_products_and_two_orders_of_derivatives_equal_pytorchs():
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(s, generator=generator) for s in [(128, 300), (200, 600), (200,)]
    )

    def derivatives(product):
        leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
        outputs = product(leaves[0], leaves[1][:, ::2] / 20, leaves[2])
        first = torch.autograd.grad(outputs.sin().sum(), leaves, create_graph=True)
        return outputs, *first, *torch.autograd.grad(first[0].square().sum(), leaves)

    torch.testing.assert_close(
        derivatives(linear), derivatives(functional.linear), atol=1e-3, rtol=1e-3
    )
