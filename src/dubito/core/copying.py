"""A private copy of the user's module, which nothing done to either side can carry across."""

import copy
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule


def unwrapped(network: nn.Module) -> nn.Module:
    """Without a wrapper for data parallelism, a copy of which would make exchanges of its own."""
    wrapped = isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return network.module if wrapped else network  # type: ignore[return-value]


def private_copy(network: nn.Module) -> nn.Module:
    """A deep copy, without `torch.compile`'s wrappers, whose parameters need no gradient."""
    if not isinstance(network, nn.Module):
        raise TypeError(f"The network must be a torch.nn.Module, got {type(network).__name__}.")
    if any(nn.parameter.is_lazy(parameter) for parameter in network.parameters()):
        raise ValueError("The network has lazy layers. Call it once on a batch to size them.")
    # deepcopy refuses tensors that are part of a graph, such as those of weight normalisation.
    copies: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in network.modules()
        for value in (*vars(module).values(), *module._buffers.values())
        if isinstance(value, Tensor) and not value.is_leaf
    }
    root = _uncompiled(copy.deepcopy(network, copies))
    for module in root.modules():
        for name, value in vars(module).items():
            if isinstance(value, FunctionType) and value.__closure__:
                vars(module)[name] = _rebound(value, copies)
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # it gives padded positions other values than training
    return root.requires_grad_(False)


def _uncompiled(module: nn.Module) -> nn.Module:
    """Compiled code would be traced again for each new set of weights."""
    if isinstance(module, ScriptModule):
        raise TypeError(
            "The network is, or holds, a TorchScript module, whose layers cannot be reached. "
            "Give the module as it was before torch.jit.script or torch.jit.trace."
        )
    inner = module._modules.get("_orig_mod")
    module = module if inner is None else inner
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else _uncompiled(child)
    return module


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """deepcopy shares functions, so `lambda x: self.layer(x)` would still call the original."""
    cells = tuple(
        CellType(copies[id(cell.cell_contents)]) if id(cell.cell_contents) in copies else cell
        for cell in function.__closure__ or ()
    )
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
