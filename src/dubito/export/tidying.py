"""A smaller graph that computes the same. Each later stage takes milliseconds for every node."""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

_COPIES = (aten.alias, aten.detach, aten.clone, aten.lift_fresh, aten.lift_fresh_copy)
_RESHAPES = (aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze)
_SELECTIONS = (aten.expand, aten.slice, aten.select, aten.permute, aten.transpose, aten.t)


def tidied(module: fx.GraphModule) -> fx.GraphModule:
    """For a recorded graph that changes nothing in place. Runs of reshapes become one, and what is
    computed twice, such as the fixed layers of every draw, is computed once."""
    graph = module.graph
    seen: dict[str, fx.Node] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if _only_reshapes(node):
            source = _unshaped(node.all_input_nodes[0])
            if source.meta["shape"] == node.meta["shape"]:
                node.replace_all_uses_with(source)
                continue
            node.target, node.kwargs = aten.reshape.default, {}
            node.args = (source, list(node.meta["shape"]))
        elif torch.Tag.pointwise in getattr(node.target, "tags", ()):
            _reshape_afterwards(node)
        first = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
        if first is not node:
            node.replace_all_uses_with(first)
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph)  # without the constants that nothing reads


def _unshaped(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if node.target is aten.reshape.default else node


def _only_reshapes(node: fx.Node) -> bool:
    """Whether the result holds the first argument's values, in their order."""
    operation = getattr(node.target, "overloadpacket", None)
    if operation not in (*_COPIES, *_RESHAPES, *_SELECTIONS) or node.target is aten.view.dtype:
        return False
    shape = node.all_input_nodes[0].meta["shape"]
    if operation is aten.permute:
        order: Any = node.args[1]
        long = [axis % len(shape) for axis in order if shape[axis] != 1]
        return long == sorted(long)
    if operation in (aten.transpose, aten.t):
        return sum(size != 1 for size in shape) <= 1
    return shape.numel() == node.meta["shape"].numel()


def _reshape_afterwards(node: fx.Node) -> None:
    """Layers give (rows, ...), which `vmap` turns into (rows, 1, ...). With that put off until
    after the entrywise operations, a runtime can fuse them with their layer."""
    shape = node.meta["shape"]
    if len(shape) < 3 or shape[1] != 1:
        return
    plain = shape[:1] + shape[2:]
    whole = [each for each in node.all_input_nodes if len(each.meta["shape"]) == len(shape)]
    if any(_unshaped(each).meta["shape"] != plain for each in whole):
        return
    for each in whole:
        node.replace_input_with(each, _unshaped(each))
    with node.graph.inserting_after(node):
        reshaped = node.graph.call_function(aten.reshape.default, (node, list(shape)))
    node.replace_all_uses_with(reshaped, lambda user: user is not reshaped)
    node.meta["shape"], reshaped.meta["shape"] = plain, shape
