"""From the graph of one row to the graph of any number.

Prediction cuts rows into blocks and chunks by many rules, and networks call `len(x)`. None of that
shows in the graph of a single row. `vmap` then runs that graph on two rows and on three, and the
sizes in which the two records differ are those that follow the number of rows.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map

from dubito.core.errors import UnavailableError
from dubito.export.recording import record
from dubito.export.tidying import tidied

aten = torch.ops.aten


def batched(single: fx.GraphModule, row: Sequence[Tensor]) -> fx.GraphModule:
    """`single` maps the tensors `row`, each (1, ...), to a mapping of results (1, ...)."""
    for node in single.graph.nodes:
        if node.target in (aten.mm.default, aten.bmm.default):
            node.target = _product
    single.recompile()

    def one(*values: Tensor) -> dict[str, Tensor]:
        results = single(*(value[None] for value in values))
        return {name: result[0] for name, result in results.items()}

    def run(rows: int) -> fx.GraphModule:
        inputs = [torch.cat([tensor] * rows) for tensor in row]
        try:
            return tidied(record(torch.vmap(one), inputs, fold=False))
        except RuntimeError as error:
            raise _refusal(str(error)) from error

    return _generalized(run(2), run(3))


def _generalized(two: fx.GraphModule, three: fx.GraphModule) -> fx.GraphModule:
    graph, nodes = two.graph, list(two.graph.nodes)
    targets = [[str(node.target) for node in each.graph.nodes] for each in (two, three)]
    if targets[0] != targets[1]:  # `vmap` has fallen back on a loop
        raise _refusal(", ".join(Counter(targets[1]) - Counter(targets[0])))
    sizes: dict[int, fx.Node] = {}

    def size(at_two: Any, at_three: Any) -> Any:
        if not isinstance(at_two, int) or at_two == at_three:
            return at_two
        if 1 not in sizes:
            sizes[1] = graph.call_function(aten.sym_size.int, (nodes[0], 0))
        if (factor := at_three - at_two) not in sizes:
            sizes[factor] = graph.call_function(operator.mul, (sizes[1], factor))
        return sizes[factor]

    for node, other in zip(nodes, three.graph.nodes, strict=True):
        if node.target is aten.reshape.default:
            shape = tree_map(lambda a, b: a if a == b else -1, node.args[1], other.args[1])
            if shape.count(-1) == 1:
                node.update_arg(1, shape)
                continue
        with graph.inserting_before(node):
            node.args = tree_map(size, node.args, other.args)
    two.recompile()
    return two


def _refusal(culprit: str) -> UnavailableError:
    return UnavailableError(
        f"An operation cannot be exported for any number of rows ({culprit}). Replace the layer "
        "that uses it, or if it is a gradient, fit with uncertain='last_layer'."
    )


def _product(left: Tensor, right: Tensor) -> Tensor:
    return _Product.apply(left, right)


@final
class _Product(torch.autograd.Function):
    """A matrix product that takes the rows into the side that has them. PyTorch's own rule would
    copy the weights for every row."""

    @staticmethod
    def forward(left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], left: Tensor, right: Tensor) -> Any:
        first, second = axes
        if first is not None and second is not None:
            return left.movedim(first, 0) @ right.movedim(second, 0), 0
        if first is None:
            assert second is not None
            product, axis = _Product.vmap(info, (0, None), right.movedim(second, 0).mT, left.mT)
            return product.mT, axis
        left = left.movedim(first, -3)
        return (left.flatten(-3, -2) @ right).unflatten(-2, left.shape[-3:-1]), left.ndim - 3
