"""Wide matrix products through oneDNN, in the same precision.

PyTorch sends float32 products to MKL, which leaves AVX-512 unused on AMD's processors and takes
twice as long there. Only its compiler calls oneDNN's, by the operator used here.
"""

from typing import Any, final

import torch
from torch import Tensor
from torch.nn import functional

_WIDE_VECTORS = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_LEAST_WORK = 2**22  # multiplications, below which the call costs more than it saves


def _suits(x: Tensor, weight: Tensor) -> bool:
    wide = _WIDE_VECTORS and x.ndim == 2 and len(x) * weight.numel() >= _LEAST_WORK
    wide = wide and bool(torch.backends.mkldnn.enabled)
    return wide and x.is_cpu and x.dtype == weight.dtype == torch.float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, with derivatives of any order."""
    if _suits(x, weight):
        return _Linear.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


@final
class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        # Any other strides would take oneDNN's reference code, which is far slower.
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (grad,), needed = context.saved_tensors, grads, context.needs_input_grad
        return (
            linear(grad, weight.T) if needed[0] else None,
            linear(grad.T, x.T) if needed[1] else None,
            grad.sum(0) if needed[2] else None,
        )
