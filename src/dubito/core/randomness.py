"""Random streams that follow from one seed and leave the global state alone."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_GLOBAL_STATE = threading.RLock()


def derive(seed: int, *keys: int | str) -> int:
    """A seed for one purpose, unrelated to that of any other keys."""
    digest = hashlib.blake2b("/".join(map(str, (seed, *keys))).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def stream(seed: int, *keys: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive(seed, *keys))


def normal_like(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Standard normal noise of a tensor's shape and type, from a generator on any device."""
    noise = torch.randn(
        tensor.shape, generator=generator, dtype=tensor.dtype, device=generator.device
    )
    return noise.to(tensor.device)


def global_generators(device: torch.device) -> list[torch.Generator]:
    """Those that code on a device draws from when it is given none."""
    gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *gpus]


@contextmanager
def borrowed_global_state(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's global generators, and put them back afterwards.

    This is for code that takes no generator: dropout layers, shuffling loaders and the samplers
    of `torch.distributions`. Threads take turns, or one would restore the other's state.
    """
    gpus = [device] if device.type == "cuda" else []
    with _GLOBAL_STATE, torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def fitting_state(seed: int, device: torch.device) -> Iterator[None]:
    """What every fit runs under, whatever modes and random state its caller has."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        borrowed_global_state(derive(seed, "global"), device),
    ):
        yield
