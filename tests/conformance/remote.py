"""A pretend accelerator, for finding on a CPU what would go wrong on a GPU.

The values stay in the processor's memory, and a mark on their storage says that they are `REMOTE`.
As on CUDA, a call may not mix the two sides, bar single numbers and indices from the host, and a
generator serves only its own side. Whatever would make the host wait is counted by its line.
Kernels, alignment and the backward pass are beyond it.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

REMOTE, HOST = torch.device("mps", 0), torch.device("cpu")

# Their results reach the host, have a size that depends on values, or are checked for failure.
_WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_eigh"}
_WAITING |= {"_linalg_svd"}
_FROM_DATA = {"tensor", "as_tensor", "new_tensor", "asarray"}
_EITHER_SIDE = {"copy_", "view_as", "reshape_as", "expand_as", "_has_compatible_shallow_copy_type"}
_EITHER_SIDE |= {"__set__", "backward"}


def is_remote(value):
    return getattr(_storage(value) if isinstance(value, Tensor) else value, "remote", False)


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _marked(result):
    for tensor in _tensors(result):
        _storage(tensor).remote = True
    return result


def _names_remote(device):
    return str(device).startswith(REMOTE.type)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.remote = _names_remote(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return REMOTE if self.remote else HOST


def _count(waits):
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals["__name__"].startswith("dubito"):
        frame = frame.f_back
    waits[f"{frame.f_globals['__name__']}:{frame.f_lineno}"] += 1


class _Waits(TorchDispatchMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first call imports the compiler

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch._C._current_graph_task_id() >= 0:  # autograd keeps a backward pass on its side
            return _marked(result)
        if func.overloadpacket.__name__ in _WAITING and is_remote(args[0]):
            _count(self.waits)
        return result


class _Sides(TorchFunctionMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            if not is_remote(args[0]):
                return func(*args)
            answers = {"device": REMOTE, "is_cpu": False}
            field = func.__self__.__name__
            return answers[field] if field in answers else _marked(func(*args))
        if name in ("to", "cpu", "type_as"):
            return self._move(name, args, kwargs)
        if name == "_parse_to":  # from `Module.to`
            device, *rest = func(*args, **kwargs)
            return REMOTE if args and is_remote(args[0]) else device, *rest
        if name in _EITHER_SIDE or isinstance(func, torch._ops.OpOverload):  # a backward pass
            if name == "copy_" and is_remote(args[0]) != is_remote(args[1]):
                _count(self.waits)
            return func(*args, **kwargs)
        values = _tensors([*args, *kwargs.values()])
        remote = any(map(is_remote, values))
        if (device := kwargs.get("device")) is not None:
            remote, kwargs["device"] = _names_remote(device), HOST
        elif remote:
            self._check(name, args, values)
        if kwargs.get("generator") is not None:
            assert is_remote(kwargs["generator"]) == remote, f"{name} has another side's generator"
        if remote and (name in _FROM_DATA or name == "tolist"):
            _count(self.waits)
        result = func(*args, **kwargs)
        if device is not None and name in _FROM_DATA:
            result = result.clone()
        return _marked(result) if remote else result

    def _check(self, name, args, values):
        assert name not in ("numpy", "__array__"), "NumPy cannot read a remote tensor"
        if name in ("__getitem__", "__setitem__"):
            assert is_remote(args[0]), "a tensor on the host has a remote index or value"
            index = _tensors(args[1])
            masked = any(part.dtype == torch.bool for part in index)
            filled = name == "__setitem__" and not isinstance(args[2], Tensor)
            copied = isinstance(args[1], list) or not all(is_remote(p) or not p.ndim for p in index)
            if copied or (masked and not filled):
                _count(self.waits)
            values = _tensors(args[2:]) if index else ()
        for value in values:
            if value.ndim and value.numel() and not is_remote(value):
                raise AssertionError(f"{name} mixes remote tensors with {value.shape} on the host")

    def _move(self, name, args, kwargs):
        tensor, *targets = args
        copy, quiet = kwargs.pop("copy", False), kwargs.pop("non_blocking", False)
        remote, dtype = name != "cpu" and is_remote(tensor), tensor.dtype
        for target in (*targets, *kwargs.values()):
            if isinstance(target, Tensor):
                remote, dtype = is_remote(target), target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif isinstance(target, str | torch.device):
                remote = _names_remote(target)
        moves = remote != is_remote(tensor)
        if moves and not quiet:
            _count(self.waits)
        result = tensor.to(dtype, copy=copy or moves)
        return _marked(result) if remote else result


@contextmanager
def remote_device():
    """Make `REMOTE` usable, and give the count of waits for each line of dubito."""
    waits = Counter()
    # Activation checkpointing would see a tensor's pretended device only when it recomputes.
    checks = checkpoint._allowed_determinism_checks_to_fns
    with (
        mock.patch.object(torch, "Generator", _Generator),
        mock.patch.dict(checks, default=checks["none"]),
        _Waits(waits),
        _Sides(waits),
    ):
        yield waits
