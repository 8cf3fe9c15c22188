"""Files whose checksum is right and whose content is not."""

import json

import safetensors.torch
import torch

from dubito.core import storage

VALUES = (
    *(None, True, -1, 0, 3, 10**5, 10**9, 2**70, 0.5, {"float": "nan"}),
    *("os.system", "__class__", [], [10**9] * 3, {"mapping": []}, {"tuple": [[]]}),
    *({"object": 0}, {"object": -1}, {"object": 10**6}, {"tensor": "0"}, {"tensor": "absent"}),
)
TENSORS = {
    "shorter": lambda t: torch.atleast_1d(t)[:-1],
    "narrower": lambda t: torch.atleast_1d(t)[..., :-1],
    "longer": lambda t: torch.cat([torch.atleast_1d(t)] * 3),
    "wider": lambda t: torch.cat([torch.atleast_1d(t)] * 3, -1),
    "flat": lambda t: t.flatten(),
    "with an axis more": lambda t: t[None],
    "one number": lambda t: t.new_ones(()),
    "empty and vast": lambda t: t.new_empty(2**40, 0),
    "half precision": lambda t: t.half(),
    "whole": lambda t: t.long(),
    "negative": lambda t: torch.full_like(t, -7),
    "large": lambda t: torch.full_like(t.double(), 1e9).to(t.dtype),
    "NaN": lambda t: t * torch.nan,
}


def forge(path, content, tensors=None):
    """`content` is a tree, or its JSON."""
    text = content if isinstance(content, str) else json.dumps(content)
    tensors = {name: tensor.contiguous() for name, tensor in (tensors or {}).items()}
    checksum = storage._checksum(text, tensors)
    header = {"format": "dubito", "version": "1", "content": text, "checksum": checksum}
    path.write_bytes(safetensors.torch.save(tensors, header))
    return path


def places(node, trail=()):
    """The keys that lead to each node of a tree, and that node."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield (*trail, key), child
        if isinstance(child, list | dict):
            yield from places(child, (*trail, key))


def alterations(content):
    """Each place, with each value or change of tensor that can go there."""
    for trail, node in places(content):
        yield from ((trail, value) for value in VALUES)
        if isinstance(node, dict) and "tensor" in node:
            yield from ((trail, name) for name in TENSORS)


def replaced(node, trail, value):
    if not trail:
        return value
    node = node.copy()
    node[trail[0]] = replaced(node[trail[0]], trail[1:], value)
    return node


def forge_altered(path, file, trail, value):
    tensors = file.tensors
    if isinstance(value, str) and value in TENSORS:
        name = dict(places(file.content))[trail]["tensor"]
        return forge(path, file.content, tensors | {name: TENSORS[value](tensors[name])})
    return forge(path, replaced(file.content, trail, value), tensors)
