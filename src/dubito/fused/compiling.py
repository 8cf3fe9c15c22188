"""Compile traced functions with Numba, once for a machine, and pass records to them."""

import hashlib
import struct
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic
from numpy.typing import DTypeLike, NDArray

from dubito.fused.caching import cached
from dubito.fused.tracing import (
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    Pointer,
    Value,
    builder,
    convert,
    external,
)

_FEATURES = numba.config.CPU_FEATURES
_FEATURES = get_host_cpu_features() if _FEATURES is None else _FEATURES
# Half of a core's vector registers hold LANES x LANES sums with AVX-512, AVX2 and NEON alike.
LANES = 16 if "+avx512f" in _FEATURES else 8
PANEL = 2 * LANES

# The fields of a record. Each is a Python number or array outside, and traced inside.
Integer = Annotated[Any, INT64, "number"]
Real = Annotated[Any, DOUBLE, "number"]
Integers = Annotated[Any, INT64, "array"]
Reals = Annotated[Any, DOUBLE, "array"]
Floats = Annotated[Any, FLOAT, "array"]

Record = TypeVar("Record", bound=tuple)


@cache
def _fields(kind: type) -> list[tuple[ir.Type, str]]:
    return [hint.__metadata__ for hint in get_type_hints(kind, include_extras=True).values()]


def words(record: tuple) -> NDArray[np.int64]:
    """A record as 64-bit words. It holds bare addresses, so the caller keeps the record alive."""
    packed = []
    for value, (element, form) in zip(record, _fields(type(record)), strict=True):
        if form == "array":
            value = 0 if value is None else value.ctypes.data
        elif element == DOUBLE:
            (value,) = struct.unpack("q", struct.pack("d", value))
        packed.append(value)
    return np.array(packed, dtype=np.int64)


def read(kind: type[Record], source: Pointer, index: Value | int = 0) -> Record:
    """Trace the loading of a record from an array of records."""
    fields = _fields(kind)
    source += index * len(fields)
    values: list[Any] = [
        Pointer(source[i].code, element) if form == "array" else source.to(element)[i]
        for i, (element, form) in enumerate(fields)
    ]
    return kind(*values)


def call(address: Value, record: tuple) -> Value:
    """Trace a call to a function from `compile_callback`."""
    block = Pointer.local(INT64, len(record))
    for i, (value, (element, _)) in enumerate(zip(record, _fields(type(record)), strict=True)):
        if isinstance(value, Pointer):
            block[i] = value.address
        else:
            block.to(element)[i] = value
    function = Pointer(address.code, ir.FunctionType(DOUBLE, [block.code.type]))
    return Value(builder.get().call(function.code, [block.code]))


def aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray:
    """Zeros that start on a cache line: a vector that straddles two costs double."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 128, dtype=np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Denormal numbers cost many x86 cores a hundred cycles each. The mode is put back."""
    if "+sse2" not in _FEATURES:
        yield
        return
    mode = Pointer.local(INT32, 2)
    external("llvm.x86.sse.stmxcsr", ir.VoidType(), mode.code)
    mode[1] = mode[0] | 0x8040
    external("llvm.x86.sse.ldmxcsr", ir.VoidType(), (mode + 1).code)
    yield
    external("llvm.x86.sse.ldmxcsr", ir.VoidType(), mode.code)


@cache
def digest(folder: Path) -> str:
    """A fingerprint of a folder's source. Numba's cache sees only the file of the entry point."""
    source = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(source).hexdigest()


def _entry(argument: Any) -> Any:
    return traced(argument)  # type: ignore[name-defined]  # noqa: F821


def _entry_point(name: str, key: str, emit: Callable[..., Any]) -> Any:
    """A copy of `_entry`, in which `traced` is the code that `emit` writes."""

    def generate(context: Any, ir_builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        token = builder.set(ir_builder)
        try:
            return convert(emit(context, signature.args[0], arguments[0]), DOUBLE).code
        finally:
            builder.reset(token)

    traced = intrinsic(lambda context, argument: (numba.float64(argument), generate))
    entry = types.FunctionType(_entry.__code__, {"__name__": __name__, "traced": traced})
    # The name picks the cache file, so processes that compile different code never share one.
    key = f"{key} {digest(Path(__file__).parent)} {_FEATURES}"
    entry.__qualname__ = f"{name}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    return entry


def compile_callback(function: Callable[[Any], Value], kind: type[tuple]) -> Any:
    """Compile a function of one record. Other compiled code calls it by its `.address`, so it
    is not compiled again inside each caller."""
    entry = _entry_point(
        function.__name__, "", lambda context, _, block: function(read(kind, Pointer(block, INT64)))
    )
    return cached(numba.cfunc, entry, numba.float64(numba.types.CPointer(numba.int64)))


def compile_function(function: Callable[..., Value], example: tuple, key: str = "") -> Any:
    """Compile for Python to call without the GIL, with a tuple of numbers and C-ordered arrays
    like `example`. `key` names whatever the trace depends on outside this folder."""

    def emit(context: Any, kinds: Any, packed: ir.Value) -> Value:
        arguments: list[Pointer | Value] = []
        for index, kind in enumerate(kinds):
            code = builder.get().extract_value(packed, index)
            if isinstance(kind, numba.types.Array):
                array = context.make_array(kind)(context, builder.get(), code)
                arguments.append(Pointer(array.data, context.get_data_type(kind.dtype)))
            else:
                arguments.append(Value(code))
        return function(*arguments)

    entry = _entry_point(function.__name__, key, emit)
    return cached(numba.njit, entry, numba.float64(numba.typeof(example)), nogil=True)
