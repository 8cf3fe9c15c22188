"""Whether the tree of a saved file is well formed, and can be built in proportion to its size.

A few kilobytes can describe far more than memory holds: forty objects that each refer twice to
the one before make a tree of 2⁴⁰. So the tree is measured as if every reference were a copy.
"""

import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

_MOST_DEPTH = 250
_MOST_REPEATS = 256  # of the whole file, past the two allowances
_ALLOWED_OBJECTS = 2**16
_ALLOWED_BYTES = 2**31
_ALLOWED_AXIS = 2**16
_BOXING = 64  # bytes that one byte of a tensor may take as a Python object


class _Extent(NamedTuple):
    depth: int = 0
    objects: int = 0
    bytes: int = 0


def _holding(parts: Iterable[_Extent]) -> _Extent:
    depths, objects, sizes = zip(_Extent(), *parts, strict=True)
    return _Extent(1 + max(depths), sum(objects), sum(sizes))


class _Survey:
    def __init__(self, tensors: Mapping[str, Tensor], stored_objects: int) -> None:
        self.tensors, self.stored_objects = tensors, stored_objects
        self.stored_bytes = sum(tensor.nbytes for tensor in tensors.values())
        self.objects: list[_Extent] = []
        self.unused: set[int] = set()

    def add(self, entry: Any) -> None:
        match entry:
            case {"kind": str(kind), "state": dict(state)} if kind.isidentifier():
                inside = self.measure([*state.values()])
                self.unused.add(len(self.objects))
                self.objects.append(inside._replace(objects=inside.objects + 1))
                self.check(self.objects[-1])
            case _:
                raise ValueError(f"{reprlib.repr(entry)} is not a kind with its state")

    def measure(self, node: Any) -> _Extent:
        match node:
            case list():
                return _holding([self.measure(n) for n in node if isinstance(n, list | dict)])
            case dict() if len(node) == 1:
                return self._tagged(node)
            case dict():
                raise ValueError(f"{reprlib.repr(node)} has {len(node)} tags in place of one")
        return _Extent()

    def _tagged(self, node: dict[str, Any]) -> _Extent:
        match node:
            case {"float": "inf" | "-inf" | "nan"}:
                return _Extent()
            case {"object": int(index)} if 0 <= index < len(self.objects):
                self.unused.discard(index)
                return self.objects[index]
            case {"tensor": str(name)} if name in self.tensors:
                # An empty tensor takes no room in the file, however long its other axes.
                axes = [length or 1 for length in self.tensors[name].shape]
                if max(axes, default=1) <= max(_ALLOWED_AXIS, self.stored_bytes):
                    return _Extent(bytes=math.prod(axes) * self.tensors[name].itemsize)
            case {"array": {"tensor": _} as inner} | {"tuple": list(inner)}:
                return self.measure(inner)
            case {"mapping": list(pairs)} if all(type(p) is list and len(p) == 2 for p in pairs):
                return self.measure(pairs)
            case {"items": items}:
                inside = self.measure(items)
                return inside._replace(bytes=_BOXING * inside.bytes)
            case {"text": text} if (lengths := _lengths(text)) is not None:
                # NumPy pads every string to the longest, at four bytes a character.
                return _Extent(bytes=4 * len(lengths) * max(lengths, default=0))
        raise ValueError(f"{reprlib.repr(node)} stands for nothing that it may hold")

    def check(self, extent: _Extent) -> None:
        if extent.depth > _MOST_DEPTH:
            raise ValueError(f"it is nested more than {_MOST_DEPTH} deep")
        if (
            extent.objects > _ALLOWED_OBJECTS + _MOST_REPEATS * self.stored_objects
            or extent.bytes > _ALLOWED_BYTES + _MOST_REPEATS * self.stored_bytes
        ):
            raise ValueError(f"it would unfold to more than {_MOST_REPEATS} times its size")


def _lengths(text: Any) -> list[int] | None:
    """Of the strings in nested lists, or None if they hold anything else."""
    level = [text]
    while level and all(type(item) is list for item in level):
        level = [item for row in level for item in row]
    return [len(item) for item in level] if all(type(item) is str for item in level) else None


def check_tree(content: Any, tensors: Mapping[str, Tensor]) -> None:
    """Raise a ValueError that says, as a clause, what is wrong."""
    match content:
        case {"root": root, "objects": list(entries)}:
            survey = _Survey(tensors, len(entries))
            for entry in entries:
                survey.add(entry)
            parts = [survey.measure(root), *(survey.objects[index] for index in survey.unused)]
            survey.check(_holding(parts))
        case _:
            raise ValueError("it has no root or no list of objects")
