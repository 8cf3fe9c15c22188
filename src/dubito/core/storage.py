"""The saved-file format: one safetensors file whose header describes a tree of registered kinds.

A kind is a class marked with `saved`. Its state is its dataclass fields, or what its methods
`saved_state()` and `from_saved_state(**state)` give and take. Loading never imports or calls
anything by a name in the file, other than these registered constructors.
"""

import dataclasses
import json
import math
import os
import secrets
import shutil
import textwrap
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dubito.core.saved_state import allowance, check_state, constructor
from dubito.core.saved_tree import check_tree

FORMAT_VERSION = 1
_HEADER_BYTES = 99_000_000  # safetensors opens no header above 100 MB
_ENTRY_BYTES = 128  # for a tensor's name, type, shape and place

Kind = TypeVar("Kind", bound=type)
_KINDS: dict[str, type] = {}


def saved(kind: Kind) -> Kind:
    """Let instances of a class be saved, under the class's name. Users' own classes can join."""
    known = _KINDS.get(kind.__name__, kind)
    if known.__module__ != kind.__module__ and known.__module__.startswith("dubito."):
        raise ValueError(f"{known.__module__} already saves a {kind.__name__}; rename your class.")
    _KINDS[kind.__name__] = kind
    return kind


def is_saved(kind: type) -> bool:
    return _KINDS.get(kind.__name__) is kind


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` only once it is written in full."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise ValueError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {path}: it is not a regular file. Give a file's name.")
    temporary = target.with_name(f".{secrets.token_hex(6)}.partial{target.suffix}")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@dataclasses.dataclass(frozen=True)
class Unbuilt:
    """A saved object as its kind's name and its state, where the class is slow to import."""

    kind: str
    state: Mapping[str, Any]


class Writer:
    """Turns an object into a JSON tree and a set of tensors. Shared objects stay shared."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.objects: list[dict[str, Any]] = []  # each after those that it refers to
        self._nodes: dict[int, tuple[Any, Any]] = {}  # holds each object, so its id is not reused
        self._memories: set[int] = set()

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, int | float | str | None) and not is_saved(type(value)):
            special = isinstance(value, float) and not math.isfinite(value)
            return {"float": str(value)} if special else value
        if id(value) not in self._nodes:
            self._nodes[id(value)] = (value, self._node(value))
        return self._nodes[id(value)][1]

    def _node(self, value: Any) -> Any:
        if is_saved(type(value)):
            check_state(type(value), state := _state(value))
            value = Unbuilt(type(value).__name__, state)
        if isinstance(value, Unbuilt):
            state = {name: self.encode(item) for name, item in value.state.items()}
            self.objects.append({"kind": value.kind, "state": state})
            return {"object": len(self.objects) - 1}
        if isinstance(value, Tensor):
            name = str(len(self.tensors))
            self.tensors[name] = self._alone(value.detach().cpu())
            return {"tensor": name}
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "biuf":
                return {"array": self.encode(torch.from_numpy(value.copy()))}
            return {"text" if value.dtype.kind == "U" else "items": self.encode(value.tolist())}
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": [self.encode(item) for item in value]}
        if isinstance(value, Mapping):
            return {"mapping": [[self.encode(k), self.encode(v)] for k, v in value.items()]}
        raise TypeError(
            f"Cannot save a {type(value).__name__}. Save a posterior or a fitted estimator; "
            "a class of your own must be a dataclass marked with @dubito.saved."
        )

    def _alone(self, tensor: Tensor) -> Tensor:
        """safetensors refuses views and shared memory, so those are copied."""
        memory = tensor.untyped_storage()
        whole = tensor.is_contiguous() and tensor.nbytes == memory.nbytes()
        if not whole or memory.data_ptr() in self._memories:
            return tensor.clone(memory_format=torch.contiguous_format)
        self._memories.add(memory.data_ptr())
        return tensor


def _state(value: Any) -> Mapping[str, Any]:
    if hasattr(value, "saved_state"):
        return value.saved_state()
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}


_Readers = dict[str, Callable[[Any], Any]]
_READERS: _Readers = {
    "float": float,
    "array": lambda tensor: tensor.cpu().numpy(),
    "text": lambda items: np.array(items, dtype=str),
    "items": lambda items: np.array(items, dtype=object),
    "tuple": tuple,
    "mapping": dict,
}


def _decode(node: Any, readers: _Readers) -> Any:
    if isinstance(node, list):
        return [_decode(item, readers) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    return readers[tag](_decode(content, readers))


def _built(kind: str, state: Mapping[str, Any]) -> Any:
    check_state(_KINDS[kind], state)
    with allowance(state):
        return constructor(_KINDS[kind])(**state)


def _checksum(content: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(content.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode(), total)
        total = zlib.crc32(raw_bytes(tensor), total)
    return f"{total:08x}"


def raw_bytes(tensor: Tensor) -> memoryview:
    # A single value counts as contiguous whatever its stride, which `view` would refuse.
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(b"")


def write(value: Any, path: str | os.PathLike[str]) -> None:
    kind = value.kind if isinstance(value, Unbuilt) else type(value).__name__
    writer = Writer()
    tree = {"root": writer.encode(value), "objects": writer.objects}
    try:
        check_tree(tree, writer.tensors)
    except ValueError as error:
        raise ValueError(
            f"Cannot save this {kind}, since it would not load again: {error}. "
            "Save its parts to separate files."
        ) from None
    content = json.dumps(tree, allow_nan=False)
    header = {
        "format": "dubito",
        "version": str(FORMAT_VERSION),
        "kind": kind,
        "content": content,
        "checksum": _checksum(content, writer.tensors),
    }
    if (size := len(json.dumps(content)) + _ENTRY_BYTES * len(writer.tensors)) > _HEADER_BYTES:
        raise ValueError(
            f"Cannot save this {kind}: its names and settings take {size:,} bytes, "
            f"and a file holds {_HEADER_BYTES:,}. Fit it with fewer distinct words or categories."
        )
    with replacing(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            safetensors.torch.save_file(writer.tensors, temporary, header)
        except safetensors.SafetensorError as error:  # such as a full disk
            raise OSError(f"Cannot write {path}: {error}") from None
        temporary.chmod(mode)  # safetensors makes its files private, whatever the umask.


@dataclasses.dataclass(frozen=True)
class SavedFile:
    """A file whose format, checksum and tree are good, before any object is built from it."""

    path: Path
    content: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "SavedFile":
        path = Path(path)
        if not path.is_file():
            raise MissingFileError(f"There is no file {path}. Check the path of the saved model.")
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = file.metadata() or {}
                _check_format(path, header)
                # Copies, since the file is mapped into memory and may be overwritten later.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{path} is not a saved dubito model, or it is cut short ({_brief(error)}). "
                "Copy the file again, or fit and save the model again."
            ) from None
        if header.get("checksum") != _checksum(header.get("content", ""), tensors):
            raise ValueError(f"{path} is damaged: its checksum is wrong. Copy or save it again.")
        try:
            content = json.loads(header.get("content", ""))
            check_tree(content, tensors)
        except (ValueError, RecursionError) as error:
            raise _damaged(path, error) from None
        return cls(path, content, tensors)

    def unknown_kinds(self) -> set[str]:
        return {entry["kind"] for entry in self.content["objects"]} - _KINDS.keys()

    def build(self, device: torch.device | str = "cpu", unbuilt: Collection[str] = ()) -> Any:
        if unknown := self.unknown_kinds().difference(unbuilt):
            raise ValueError(
                f"{self.path} holds a {min(unknown):.80}, which is not registered. If that class "
                "is yours, import it before loading; otherwise upgrade dubito."
            )
        tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        objects: list[Any] = []
        readers: _Readers = {"object": objects.__getitem__, "tensor": tensors.__getitem__}
        readers |= _READERS
        try:
            for entry in self.content["objects"]:
                state = {name: _decode(node, readers) for name, node in entry["state"].items()}
                make = Unbuilt if entry["kind"] in unbuilt else _built
                objects.append(make(entry["kind"], state))
            return _decode(self.content["root"], readers)
        except (MemoryError, torch.OutOfMemoryError, ImportError):  # no fault of the file
            raise
        except ValueError as error:  # A kind's own refusal, as of the wrong network.
            raise ValueError(f"Cannot load {self.path}: {_brief(error)}") from error
        except Exception as error:
            raise _damaged(self.path, error) from error


class MissingFileError(FileNotFoundError, ValueError):
    """A path that names no file."""


def _check_format(path: Path, header: Mapping[str, str]) -> None:
    if header.get("format") != "dubito":
        raise ValueError(
            f"{path} is a safetensors file that dubito did not write. "
            "Give a file from `dubito fit` or `dubito.save`."
        )
    if (version := header.get("version")) != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} is in format version {_brief(version)}, and this dubito reads up to "
            f"version {FORMAT_VERSION}. Upgrade dubito to open it."
        )


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"{path} is damaged: {_brief(error).rstrip('.')}. Copy or save it again; or, if a newer "
        "dubito wrote it, upgrade."
    )


def _brief(message: object) -> str:
    """A message may quote the file, whose text must not flood or steer a terminal."""
    text = textwrap.shorten(str(message)[:2000], 600)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
