"""A posterior's predictions as a graph that runs without dubito: in PyTorch, or as ONNX."""

from dubito.export.formats import to_module, to_onnx, to_program

__all__ = ["to_module", "to_onnx", "to_program"]
