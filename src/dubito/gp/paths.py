"""Functions from the prior, which Matheron's rule turns into functions from the posterior:

    f(x) = g(x) + k(x, X) (K + noise)⁻¹ (y - g(X) - ε)

for a prior function g and fresh noise ε (Wilson et al. 2020). Only g is approximate.
"""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from dubito.core.errors import UnavailableError
from dubito.core.randomness import stream
from dubito.core.storage import raw_bytes
from dubito.gp.factors import cross_matrix, factorize, lower_triangle, row_spans, whiten
from dubito.gp.kernels import Kernel

FEATURES = 1024
_MOST_ANCHORS = 16_000


def normal(shape: tuple[int, ...], like: Tensor, seed: int, *purpose: int | str) -> Tensor:
    """The same numbers on any device."""
    return torch.randn(shape, generator=stream(seed, *purpose), dtype=like.dtype).to(like.device)


def prior_functions(
    kernel: Kernel, anchors: Tensor, count: int, seed: int
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`count` functions: their values at the anchors, and a way to get (rows, count) elsewhere."""
    try:
        spectrum = kernel.spectrum(anchors, FEATURES, stream(seed, "spectrum"))
    except UnavailableError:
        return _by_conditioning(kernel, anchors, count, seed)
    weights = normal(
        (kernel.features(anchors[:1], spectrum).shape[1], count), anchors, seed, "prior"
    )

    def evaluate(x: Tensor) -> Tensor:
        spans = row_spans(len(x), FEATURES, x)
        # With the few draws as rows, MKL's product takes a third less time.
        return torch.cat([weights.T @ kernel.features(x[span], spectrum).T for span in spans], 1).T

    return evaluate(anchors), evaluate


def _by_conditioning(
    kernel: Kernel, anchors: Tensor, count: int, seed: int
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """For a kernel with no random features. The rows of one call are drawn jointly and exactly;
    separate calls agree only as far as the anchors determine them."""
    if len(anchors) > _MOST_ANCHORS:
        raise UnavailableError(
            f"Function draws need a kernel with random features, or at most {_MOST_ANCHORS:,} rows "
            f"where there are {len(anchors):,}. Use gp.Collapsed(), or a stationary kernel."
        )
    factor, _ = factorize(lambda: lower_triangle(kernel, anchors), 0.0)
    white = normal((len(anchors), count), anchors, seed, "prior")

    def evaluate(x: Tensor) -> Tensor:
        shared, whole = whiten(factor, cross_matrix(kernel, x, anchors).T), kernel.matrix(x, x)
        rest, _ = factorize(lambda: (whole - shared.T @ shared).tril(), 0.0, whole.diagonal())
        return shared.T @ white + rest @ normal((len(x), count), x, seed, zlib.crc32(raw_bytes(x)))

    return factor @ white, evaluate


def by_draw(values: Tensor, n: int) -> Tensor:
    """(rows, n * outputs) to (n, rows, outputs)."""
    return values.unflatten(1, (n, -1)).movedim(1, 0)
