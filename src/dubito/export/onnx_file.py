"""Writing a program as ONNX. Only this module needs the `onnx` extra."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnxruntime
import onnxscript.optimizer
import torch
from torch import Tensor, nn

from dubito.core.errors import UnavailableError
from dubito.export.prediction import Prediction

MOST_BYTES = 2**31 - 2**26  # what one ONNX file holds, less room for the graph
_INSTEAD = "Use dubito.export.to_program, which keeps PyTorch's own operations."


def check_suits(module: nn.Module, prediction: Prediction) -> None:
    tensors = [*module.buffers(), *prediction.tensors.values()]
    if any(tensor.dtype == torch.bfloat16 for tensor in tensors):
        raise UnavailableError(
            "ONNX Runtime cannot compute in bfloat16 on a CPU. Fit on network.float(), with inputs "
            "of that type, or use dubito.export.to_program."
        )
    if (size := sum(tensor.nbytes for tensor in module.buffers())) > MOST_BYTES:
        raise UnavailableError(
            f"The graph holds {size / 2**30:.2g} GiB, and one ONNX file holds less than 2 GiB. "
            "Give fewer `draws`, or fit with uncertain='last_layer'."
        )
    if shared := prediction.tensors.keys() & prediction.outputs:
        raise UnavailableError(
            f"ONNX cannot have both an input and an output named {min(shared)!r}. Give the inputs "
            "as a tuple, or leave that name out of `outputs`."
        )


def write(program: torch.export.ExportedProgram, prediction: Prediction, path: Path) -> None:
    try:
        with _quietly():
            converted = torch.onnx.export(
                program,
                input_names=list(prediction.tensors),
                verbose=False,
                optimize=False,  # its rewrites take `+ 1e-8` for `+ 0`, and drop it
            )
            assert converted is not None
            onnxscript.optimizer.inline(converted.model)
            onnxscript.optimizer.fold_constants(converted.model)
            onnxscript.optimizer.remove_unused_nodes(converted.model)
            onnxscript.ir.passes.common.OutputFixPass()(
                converted.model
            )  # two outputs may be one value
    except torch.onnx.OnnxExporterError as error:
        reason = str(_first_cause(error)).partition(". ")[0]
        raise UnavailableError(
            f"ONNX cannot express the prediction: {reason}. {_INSTEAD}"
        ) from error
    graph = converted.model.graph
    for value, name in zip(graph.outputs, prediction.outputs, strict=True):
        value.name = name
    for value in (*graph.inputs, *graph.outputs):
        assert value.shape is not None
        value.shape = type(value.shape)(["rows", *value.shape[1:]])
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this computer
        for value in node.outputs:  # each is named after its operation, which may be "mean"
            if not value.is_graph_output():
                value.name = f"step/{value.name}"
    converted.save(path, external_data=False)
    _check(path, prediction)


def _check(path: Path, prediction: Prediction) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4

    def run(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        values = session.run(
            list(prediction.outputs),
            {name: tensor.cpu().numpy() for name, tensor in tensors.items()},
        )
        return dict(zip(prediction.outputs, map(torch.from_numpy, values), strict=True))

    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        prediction.check(run, "ONNX Runtime", _INSTEAD)
    except UnavailableError:
        raise
    except Exception as error:  # its errors share no narrower class
        raise UnavailableError(
            f"ONNX Runtime cannot run the prediction: {error} It lacks some operations in float64 "
            f"and float16, so fit such a network in float32. Or: {_INSTEAD}"
        ) from error


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on torchvision's absence, and warns of its own calls."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
