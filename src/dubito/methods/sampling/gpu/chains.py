"""Chains whose steps are traced into the source of a Triton kernel."""

import hashlib
import itertools
import linecache
import textwrap
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.data import TensorData
from dubito.core.model import Start
from dubito.core.prior import NormalDensity
from dubito.methods.sampling.chains import Chains, Step, Thinning, leaves, replace_leaves
from dubito.methods.sampling.gpu import padded
from dubito.methods.sampling.gpu.gradient import likelihood_source
from dubito.methods.sampling.gpu.terms import Source, Stored, Term

_TILE_VALUES = 4096  # of the widest layer's activations
_WARPS = 8
_DRAWS_A_STEP = 16  # of noise, at most

# `prior` is the chain's means, precisions and groups. `keys` holds where each chain's stream is.
_KERNEL = """
@triton.jit(do_not_specialize=["start", "stop", "first", "spacing", "kept"])
def run(
    vectors, numbers, prior, keys, draws, table, rows, std, floor, start, stop, first, spacing, kept
):
    chain = tl.program_id(0)
    vectors += chain * {vectors} * {block}
    numbers += chain * {numbers}
    prior += chain * 3 * {block}
    lanes = tl.arange(0, {block})
    inside = lanes < {size}
    zeros = tl.zeros(({block},), tl.float32)
    zero = chain.to(tl.float64) * 0
    key = tl.load(keys + chain)
    number = start
    while number < stop:
{body}
        key += {draws_a_step}
        since = number - first
        if ended & (since >= 0) & (since % spacing == 0):
            slot = chain.to(tl.int64) * kept + since // spacing
            tl.store(draws + slot * {size} + lanes, position, mask=inside)
        number += ended.to(tl.int32)
    tl.store(keys + chain, key)
"""


class KernelChains(Chains):
    """A state's float32 tensors are its vectors, and its float64 tensors are its numbers."""

    def __init__(
        self, start: Start, batch_size: int | None, advance: Callable[[int], None]
    ) -> None:
        super().__init__(start, batch_size, advance)
        model, device = self.model, start.theta.device
        layers, data, density = model.plain_layers, model.data, model.density
        assert layers and isinstance(data, TensorData) and isinstance(density, NormalDensity)
        head, y, _ = model.likelihood.head(data.targets) or (None,) * 3
        assert head is not None and y is not None
        widest = max(padded(max(layer.inputs, layer.outputs)) for layer in layers)
        tile = min(_TILE_VALUES // widest, padded(data.rows))
        self._likelihood = likelihood_source(layers, head, model.size, tile)
        self._scales = [0.0 if v is None else float(v[0]) for v in (head.std, head.floor)]

        x = model.network.matrix(data.whole.x)
        counts = x.new_ones(data.rows) if data.whole.weights is None else data.whole.weights
        table = torch.cat([y.T.to(x), model.scale(None) * counts[None].to(x), x.T])
        padding = 0, -data.rows % tile, 0, padded(x.shape[1]) - x.shape[1]
        self._table = functional.pad(table, padding).contiguous()

        self._block, size = padded(model.size), model.network.size
        self._prior = x.new_zeros(len(self.seeds), 3, self._block)
        for part, own in ((slice(size), density), (slice(size, model.size), model.noise_density)):
            self._prior[:, 0, part], self._prior[:, 1, part] = own.mean, own.precision
            self._prior[:, 2, part] = -1 if own.groups is None else own.groups
        self._groups = (
            [] if density.groups is None else (density.groups + 1).bincount().tolist()[1:]
        )
        self._keys = torch.tensor([seed // 2 for seed in self.seeds], device=device)

    def number(self, value: float, precise: bool = False) -> Tensor:
        return self.start.theta.new_full((len(self.seeds), 1), value, dtype=torch.float64)

    def get_state(self) -> Tensor:
        return self._keys

    def set_state(self, state: Tensor) -> None:
        self._keys.copy_(state)

    def take_steps(self, step: Step, state: Any, steps: range, thinning: Thinning) -> None:
        vectors = [leaf for leaf in leaves(state) if leaf.dtype != torch.float64]
        numbers = [leaf for leaf in leaves(state) if leaf.dtype == torch.float64]
        size = self.model.size
        source = _KERNEL.format(
            vectors=len(vectors),
            numbers=len(numbers),
            block=self._block,
            size=size,
            draws_a_step=_DRAWS_A_STEP,
            body=textwrap.indent(self._trace(step, state), 8 * " "),
        )
        packed = functional.pad(torch.stack(vectors, 1), (0, self._block - size))
        joined, draws = torch.cat(numbers, 1), thinning.draws
        with torch.cuda.device_of(packed):
            _compiled(self._likelihood + source)[(len(packed),)](
                *(packed, joined, self._prior, self._keys, draws if draws.numel() else packed),
                *(self._table, self._table.shape[1], *self._scales, steps.start, steps.stop),
                *(thinning.first, thinning.spacing, draws.stride(0) // size),
                num_warps=_WARPS,
            )
        results = *packed[..., :size].unbind(1), *joined.split(1, 1)
        for leaf, result in zip(vectors + numbers, results, strict=True):
            leaf.copy_(result)
        self._keys.cpu()  # Waits, so that the runner can time the chunk.

    def _trace(self, step: Step, state: Any) -> str:
        """One step, which leaves `position`, and `ended` if that is a new one."""
        source, vectors, numbers = Source(), itertools.count(0, self._block), itertools.count()

        def stand_in(leaf: Tensor) -> Stored:
            if leaf.dtype == torch.float64:
                return Stored(source, f"numbers + {next(numbers)}", vector=False)
            return Stored(source, f"vectors + {next(vectors)}", vector=True)

        traced = replace_leaves(state, stand_in)
        target: Any = _Target(source, list(leaves(traced)), self)
        remaining = getattr(traced, "remaining", None)
        if remaining is not None:
            remaining.copy_(1.0)
        step(target, traced)
        ended = "zero < 1" if remaining is None else (remaining < 1).text()
        source.lines += [f"ended = {ended}", f"position = {traced.position.text()}"]
        target.release()
        return "\n".join(source.lines)


class _Target:
    """`chains.Target` for one chain in the kernel."""

    def __init__(self, source: Source, stored: list[Any], chains: KernelChains) -> None:
        self.source, self.stored, self.chains, self.draws = source, stored, chains, 0

    def release(self) -> None:
        """Write what has changed, once every thread has read it, and before any reads it again."""
        self.source.lines.append("tl.debug_barrier()")
        for each in self.stored:
            each.release()
        self.source.lines.append("tl.debug_barrier()")

    def differentiate(self, position: Stored, gradient: Stored) -> Term:
        chains, density = self.chains, self.chains.model.density
        assert isinstance(density, NormalDensity)
        self.release()
        places = f"{position.address}, {gradient.address}"
        value = self.source.term(f"likelihood({places}, table, rows, std, floor)")
        self.source.lines.append("tl.debug_barrier()")
        mean, precision, groups = (
            self.source.term(f"tl.load(prior + {k * chains._block} + lanes)", True)
            for k in range(3)
        )
        offset = position - mean
        squares = precision * offset * offset / 2
        value -= squares.where(groups < 0, 0.0).sum(-1, True)
        for group, count in enumerate(chains._groups):  # as in `NormalDensity`
            member, power = (groups - group).abs() < 0.5, density.shape + count / 2
            rate = density.rate + squares.where(member, 0.0).sum(-1, True)
            value -= power * rate.log()
            precision = (precision * (power / rate)).where(member, precision)
        self.precision = precision
        gradient.copy_(gradient - precision * offset)
        return value

    def prior_precision(self, position: Stored) -> Term:
        return self.precision

    def _random(self, function: str, like: Term) -> Term:
        self.draws += 1
        assert self.draws <= _DRAWS_A_STEP
        if like.vector:
            return self.source.term(f"{function}(key + {self.draws}, lanes)", vector=True)
        return self.source.term(f"{function}(key + {self.draws}, chain * 0).to(tl.float64)")

    def normal(self, like: Term) -> Term:
        return self._random("tl.randn", like)

    def uniform(self, like: Term) -> Term:
        return self._random("tl.rand", like)

    def when(self, condition: Term) -> Iterable[None]:
        return (None,)


@cache
def _compiled(source: str) -> Any:
    """Triton reads a function's source through `linecache`, and keeps the machine code on disk."""
    source = f"import triton\nimport triton.language as tl\n{source}"
    name = f"dubito_kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    linecache.cache[f"<{name}>"] = len(source), None, source.splitlines(keepends=True), f"<{name}>"
    namespace = {"__name__": name}
    exec(compile(source, f"<{name}>", "exec"), namespace)
    return namespace["run"]
