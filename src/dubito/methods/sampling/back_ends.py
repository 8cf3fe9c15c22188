"""Which kind of `Chains` runs a model fastest. Numba and Triton load only if they are chosen."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dubito.core.data import TensorData
from dubito.core.model import Model, Start
from dubito.core.prior import NormalDensity
from dubito.core.progress import progress_bar
from dubito.methods.sampling.chains import Chains, TorchChains
from dubito.methods.sampling.gpu import supports

_CALLING_SIZE = 500_000  # beyond it PyTorch's calls cost little, and a copy of the state much


def runs_compiled(model: Model) -> bool:
    """Whether steps on all of the data run in a kernel, at microseconds each."""
    return model.fused is not None or supports(model)


def _suits_calling(model: Model, batch_size: int | None) -> bool:
    """Not if PyTorch would take the chains' gradients together, or share a loader's whole pass."""
    plain = type(model) is Model and isinstance(model.density, NormalDensity)
    small = model.network.weights.is_cpu and model.size <= _CALLING_SIZE
    apart = not model.plain_layers and (bool(batch_size) or isinstance(model.data, TensorData))
    return plain and small and apart and model.network.dtype == torch.float32


@contextmanager
def open_chains(
    label: str, start: Start, steps: int, batch_size: int | None = None
) -> Iterator[Chains]:
    """The fastest chains for a model, under a progress bar of `steps` in all."""
    kind: type[Chains] = TorchChains
    if start.model.fused is not None:
        from dubito.methods.sampling.compiled import CompiledChains

        kind = CompiledChains
    elif _suits_calling(start.model, batch_size):
        from dubito.methods.sampling.calling import CallingChains

        kind = CallingChains
    elif batch_size is None and supports(start.model):
        from dubito.methods.sampling.gpu.chains import KernelChains

        kind = KernelChains
    with progress_bar(label, steps, start.model.progress) as advance:
        yield kind(start, batch_size, advance)
