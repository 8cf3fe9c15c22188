"""Many draws of a plain chain of linear layers at once, as batched matrix products."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from dubito.fused.spec import Layer

_SMALL_NETWORK, _LEAST_WORK = 2**16, 2**22  # in weights, and in multiplications
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda h: h,
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "sigmoid": torch.sigmoid_,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "elu": functional.elu,
    "softplus": functional.softplus,
}


def dense_draws(layers: Sequence[Layer], weights: Tensor, x: Tensor, at_once: int) -> Tensor:
    """As `dense_outputs`, in bounded memory: by the fused kernel where that pays, and otherwise
    `at_once` draws at a time."""
    draws, size = weights.shape
    # The kernel's threads share out the rows, so a large network needs enough of those.
    enough = len(x) >= 8 * torch.get_num_threads() and len(x) * draws * size >= _LEAST_WORK
    pays = draws > 1 if size <= _SMALL_NETWORK else enough
    plain = not (torch.is_grad_enabled() or torch.compiler.is_exporting())
    if pays and plain and weights.is_cpu and weights.dtype == torch.float32:
        from dubito.fused.forward import outputs

        return torch.from_numpy(outputs(layers, weights.detach().numpy(), x.detach().numpy())).mT
    parts = [dense_outputs(layers, chunk, x) for chunk in weights.split(at_once)]
    return parts[0] if len(parts) == 1 else torch.cat([part.mT for part in parts]).mT


def dense_outputs(layers: Sequence[Layer], weights: Tensor, x: Tensor) -> Tensor:
    """Map weights (draws, parameters) and x (rows, inputs) to (draws, rows, outputs)."""
    draws, parts = len(weights), _parts(layers, weights)
    hidden = x.T  # features first, so that the narrow axes are not the contiguous one
    for layer in layers:
        matrix = parts[layer.weight]
        if hidden.ndim == 2:  # every draw sees the same inputs: one large product
            hidden = (matrix.reshape(-1, layer.inputs) @ hidden).view(draws, layer.outputs, -1)
        else:
            hidden = matrix.view(draws, layer.outputs, layer.inputs) @ hidden
        if layer.bias is not None:
            hidden = hidden.add_(parts[layer.bias][..., None])
        if layer.activation == "leaky_relu":
            hidden = functional.leaky_relu(hidden, layer.slope)
        else:
            hidden = _ACTIVATIONS[layer.activation](hidden)
    return hidden.transpose(1, 2)


def _parts(layers: Sequence[Layer], weights: Tensor) -> dict[int, Tensor]:
    """Each matrix and bias by its start. Slices would each get a gradient as long as the whole."""
    edges = {0, weights.shape[1]}
    for layer in layers:
        edges |= {layer.weight, layer.weight + layer.outputs * layer.inputs}
        edges |= set() if layer.bias is None else {layer.bias, layer.bias + layer.outputs}
    sizes = [end - start for start, end in pairwise(sorted(edges))]
    return dict(zip(sorted(edges), weights.split(sizes, 1), strict=False))
