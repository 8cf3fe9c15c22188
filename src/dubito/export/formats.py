"""A posterior's prediction as a module, a `torch.export` program or an ONNX file."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from dubito.core.errors import UnavailableError
from dubito.core.posterior import Posterior
from dubito.core.storage import replacing
from dubito.export.batching import batched
from dubito.export.prediction import Prediction
from dubito.export.recording import record
from dubito.export.rewrites import rewrites
from dubito.export.tidying import tidied


def to_module(
    posterior: Posterior,
    example: Any,
    *,
    outputs: Sequence[str] | None = None,
    level: float = 0.9,
    draws: int | None = None,
) -> nn.Module:
    """The prediction as a module of plain PyTorch operations, checked against `predict`.

    It takes any number of rows, and returns a dictionary of tensors. Its arguments are the tensors
    of the example: `x`, or `x0`, `x1`, ... for a tuple, or a mapping's own names.

    Args:
        posterior: From `dubito.fit`, `dubito.calibrate` or `dubito.load`.
        example: Two or more different rows, as `predict` takes them. They fix the type of each
            input, and the size of every axis but the first.
        outputs: Names among "mean", "variance", "std", "probs", "log_probs", "epistemic",
            "aleatoric", "lower", "upper", "prediction_set" and "unfamiliar". By default the mean
            and variance, or the probabilities; the two parts of the uncertainty; and, if the
            posterior is calibrated, its interval or set and `unfamiliar`.
        level: Of the interval or set.
        draws: As for `predict`. They are drawn now, and built in.
    """
    return _module(Prediction.of(posterior, example, outputs, level, draws))


def to_program(
    posterior: Posterior,
    example: Any,
    *,
    outputs: Sequence[str] | None = None,
    level: float = 0.9,
    draws: int | None = None,
) -> torch.export.ExportedProgram:
    """`to_module`, through `torch.export`: write it with `torch.export.save`, or compile it.

    A mapping's tensors are passed to the program by name, and others by position.
    """
    prediction = Prediction.of(posterior, example, outputs, level, draws)
    return _program(prediction, _module(prediction))


def to_onnx(
    posterior: Posterior,
    example: Any,
    path: str | os.PathLike[str],
    *,
    outputs: Sequence[str] | None = None,
    level: float = 0.9,
    draws: int | None = None,
) -> None:
    """Write `to_module`, with the same names for its inputs and outputs, to one ONNX file.

    The file appears only once ONNX Runtime has given from it what `predict` gives.
    """
    if isinstance(example, str | os.PathLike):
        raise TypeError("The example comes before the path: to_onnx(posterior, example, path).")
    try:
        from dubito.export import onnx_file
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f'ONNX export needs {error.name}. In dubito\'s folder, run `pip install ".[onnx]"`.'
        ) from error
    with replacing(path) as temporary:
        prediction = Prediction.of(posterior, example, outputs, level, draws)
        module = _module(prediction)
        onnx_file.check_suits(module, prediction)
        onnx_file.write(_program(prediction, module), prediction, temporary)


def _module(prediction: Prediction) -> fx.GraphModule:
    row = [tensor[:1].clone() for tensor in prediction.tensors.values()]
    with torch.inference_mode(False), torch.no_grad():
        as_run = record(prediction, row)
        single = tidied(record(torch.func.functionalize(as_run), row, rewrites()))
        module = batched(single, row)
        for name, constant in module.named_buffers():  # each alone, not as a view of something more
            module.register_buffer(name, constant.clone(memory_format=torch.contiguous_format))
    for node, name in zip(module.graph.nodes, prediction.tensors, strict=False):
        node.target = name
    module.recompile()
    prediction.check(
        lambda tensors: module(**tensors),
        "The graph",
        "A row's prediction must follow from that row alone, by PyTorch's operations: look in the "
        "network for NumPy, `tolist`, random numbers, or statistics of the batch.",
    )
    return module.eval()


def _program(prediction: Prediction, module: nn.Module) -> torch.export.ExportedProgram:
    def arguments(tensors: dict[str, torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        by_name = isinstance(prediction.example, dict)
        return ((), tensors) if by_name else (tuple(tensors.values()), {})

    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in prediction.tensors}
    program = torch.export.export(module, *arguments(prediction.tensors), dynamic_shapes=shapes)
    program.example_inputs = None  # the user's rows do not belong in a deployed file
    return program
