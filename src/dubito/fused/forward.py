"""Many draws of a dense network's outputs, a tile of rows at a time.

Each row takes the same arithmetic whatever its neighbours, so a prediction does not depend on the
batch that it is in, even in the last bit.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dubito.fused.compiling import PANEL, aligned, compile_function, read, words
from dubito.fused.dense import TILE_ROWS, Workspace, plan_layers, span
from dubito.fused.kernel import Plan, Request, forward, gather
from dubito.fused.products import Tile
from dubito.fused.spec import Layer
from dubito.fused.threads import share
from dubito.fused.tracing import INT64, Pointer, Value, at_most, convert, loop

_JOB_WORK = 20_000_000  # Rows x draws x parameters.
_ROWS_AT = Plan._fields.index("x")


def outputs(layers: Sequence[Layer], theta: NDArray, x: NDArray) -> NDArray[np.float32]:
    """Map theta (draws, parameters) and x (rows, inputs) to (draws, outputs, rows)."""
    theta, x = (np.require(array, np.float32, ["C", "W"]) for array in (theta, x))
    if x.shape[1:] != (layers[0].inputs,) or theta.ndim != 2 or theta.shape[1] < span(layers):
        raise ValueError(f"Parameters {theta.shape} and inputs {x.shape} do not fit {layers}.")
    _plan, packed, size = _planned(tuple(layers), theta.shape[1])
    panels = -(-len(x) // PANEL)
    result = np.empty((len(theta), layers[-1].outputs, panels * PANEL), np.float32)
    jobs = max(1, min(panels, 32, len(x) * theta.size // _JOB_WORK))
    run, packed = _compiled(), packed.copy()
    packed[_ROWS_AT] = x.ctypes.data

    def job(index: int) -> None:
        start, stop = (min(len(x), panels * edge // jobs * PANEL) for edge in (index, index + 1))
        run((packed, theta, len(theta), start, stop, aligned((size,)), result, panels * PANEL))

    share(job, jobs)
    return result[..., : len(x)]


@lru_cache(64)
def _planned(layers: tuple[Layer, ...], parameters: int) -> tuple[Plan, NDArray[np.int64], int]:
    """A plan that lacks only the rows, its words, which point into it, and its workspace's size."""
    space, features = Workspace(), layers[0].inputs
    space.reserve((features + 1) * TILE_ROWS)
    plan = Plan(*[0] * len(Plan._fields))._replace(
        **dict.fromkeys(["head", "prior", "x", "side", "tiled"]),
        layers=plan_layers(layers, space),
        depth=len(layers),
        parameters=parameters,
        features=features,
        zeros_at=space.reserve(max(layer.outputs for layer in layers)),
    )
    return plan, words(plan), space.size


def fill_outputs(
    packed: Pointer,
    theta: Pointer,
    draws: Value,
    first: Value,
    last: Value,
    workspace: Pointer,
    result: Pointer,
    stride: Value,
) -> Value:
    plan = read(Plan, packed)
    tile = Tile(workspace, plan.features, (plan.features + 1) * PANEL)
    in_order = Pointer(convert(0, INT64).code, INT64)
    for start in loop(first, last, 2 * PANEL):
        count = at_most(last - start, 2 * PANEL)
        panels = (count + (PANEL - 1)) // PANEL
        gather(plan, in_order, start, count, tile)
        for draw in loop(0, draws):
            request = Request(packed, workspace, theta + draw * plan.parameters, *[None] * 6)
            units = forward(plan, request, tile, panels)
            for unit in loop(0, units.features):
                target = result + ((draw * units.features + unit) * stride + start)
                for panel in loop(0, panels):
                    target[panel * PANEL, PANEL] = units.at(panel, unit)[0, PANEL]
    return last


@cache
def _compiled() -> Any:
    matrix, vector = np.empty((1, 1), np.float32), np.empty(1, np.float32)
    example = (np.empty(1, np.int64), matrix, 0, 0, 0, vector, matrix[None], 0)
    return compile_function(fill_outputs, example)
