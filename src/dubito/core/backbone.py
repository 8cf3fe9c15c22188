"""Running a fixed backbone once, where only a head after it is uncertain.

The backbone's outputs become inputs that also say where the head is. `Network` takes those in
place of the real ones, so a method or a posterior need not know which it has been given.
"""

import json
from collections.abc import Iterator
from itertools import takewhile

import torch
from torch import Tensor, nn

from dubito.core.data import Batch, Data, TensorData
from dubito.core.inputs import Inputs, count_rows, input_form, take_rows, two_rows
from dubito.core.network import HEAD, Network
from dubito.core.progress import progress_bar
from dubito.core.randomness import borrowed_global_state
from dubito.core.tracing import RESHAPES

_MOST_BYTES = 2**31  # of the backbone's outputs, for all rows


def head_inputs(network: Network, x: Inputs, rows: int = 0) -> Inputs | None:
    """What the head reads of x. None if there is no head, or if that is too much to hold for
    `rows` rows in all."""
    if isinstance(x, dict) and HEAD in x:
        return None
    with torch.no_grad(), network.bound():
        # An optional argument, or a sequence's length, may change what follows the backbone.
        if (form := input_form(x)) not in network.shared.heads:
            network.shared.heads[form] = _find(network, x)
        if (found := network.shared.heads[form]) is None:
            return None
        (entry, head), size, parts = found, network.block_rows(x), []
        for first in range(0, count_rows(x), size):
            part = _features(network, entry, take_rows(x, slice(first, first + size)))
            if part is None or part[0].nbytes * max(rows, count_rows(x)) > _MOST_BYTES:
                return None
            parts.append(part)
    return {HEAD: head, "features": parts[0] if len(parts) == 1 else torch.cat(parts)}


def after_backbone(network: Network, data: Data, progress: bool | None) -> Data | None:
    """The same rows as the head reads them, if it has a backbone, they can be held, and no
    augmentation changes them from pass to pass."""
    few = take_rows(data.sample[0].x, slice(2))
    if head_inputs(network, few, data.rows) is None or not data.repeats():
        return None
    parts = []
    with (
        progress_bar("Backbone", data.rows, progress) as advance,
        borrowed_global_state(0, network.device),  # a loader draws from it
    ):
        for batch in data.batches(network.block_rows(few)):
            if (x := head_inputs(network, batch.x, data.rows)) is None:
                return None
            parts.append(Batch(x, batch.y.to(network.device), batch.weights))
            if parts[-1].form != parts[0].form:
                return None  # sequences, padded batch by batch
            advance(batch.rows)
    return TensorData.joined(parts, data.batch_size)


def _find(network: Network, x: Inputs) -> tuple[nn.Module, str] | None:
    """The innermost submodule, or end of a `Sequential`, that does all that the network does from
    its first uncertain weight on: its first layer, and its description."""
    x, uncertain = two_rows(x), {w.name for w in network.layout}
    fixed = {name for name, _ in network.module.named_parameters()} - uncertain
    whole = network.trace(x)
    calls, first = whole.calls, whole.first_use(uncertain)
    if not any(call.weights & fixed for call in calls[:first]):
        return None
    wanted = [(call.name, call.weights) for call in calls[first:] if call.name not in RESHAPES]
    outputs = network.call(x)
    for entry, path, start in _candidates(network):
        if (features := _features(network, entry, x)) is None:
            continue
        given = network.prepare({HEAD: json.dumps([path, start, None]), "features": features})
        own = network.run_head(given) if given["features"].dtype == features.dtype else None
        if not isinstance(own, Tensor) or not torch.equal(own.flatten(), outputs.flatten()):
            continue
        if own.shape != outputs.shape:
            given[HEAD] = json.dumps([path, start, outputs.shape[1:]])
        alone = [call for call in network.trace(given).calls if call.name not in RESHAPES]
        seen = [(call.name, call.weights) for call in alone]
        pays = 2 * sum(call.size for call in alone) <= whole.total
        # Equal values are not enough: a clamp after the head may do nothing to these rows.
        if seen[-len(wanted) :] == wanted and pays:
            return entry, given[HEAD]
    return None


def _candidates(network: Network) -> Iterator[tuple[nn.Module, str, int | None]]:
    """Each with the layer that runs first, and where that is in a `Sequential`."""
    paths = [name.split(".") for weight in network.layout for name in weight.names]
    owners = zip(*(path[:-1] for path in paths), strict=False)
    common = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, owners)]
    for depth in range(len(common), -1, -1):
        module = network.module.get_submodule(path := ".".join(common[:depth]))
        if type(module).forward is nn.Sequential.forward:
            children, names = list(module._modules), {each[depth] for each in paths}
            if names.issubset(children):
                start = min(map(children.index, names))
                yield module.get_submodule(children[start]), path, start
        elif depth:
            yield module, path, None


def _features(network: Network, entry: nn.Module, x: Inputs) -> Tensor | None:
    """The entry's input, if it is called once with one tensor of floats, which has the rows."""
    seen: list[Tensor | None] = []

    def keep(_: nn.Module, arguments: tuple, options: dict) -> None:
        lone = len(arguments) == 1 and not options and isinstance(arguments[0], Tensor)
        seen.append(arguments[0].clone() if lone else None)

    with entry.register_forward_pre_hook(keep, prepend=True, with_kwargs=True):
        network.call(x)
    usable = len(seen) == 1 and seen[0] is not None and seen[0].is_floating_point()
    return seen[0] if usable and seen[0].shape[:1] == (count_rows(x),) else None  # type: ignore[union-attr]
