"""One tile of a small matrix product, with its sums kept in vector registers.

Up to some dozens of states, a call to BLAS spends most of its time packing its arguments, and plain
loops keep their sums in memory. After an edit here, delete Numba's cache of `kalman_loops.py`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

ROWS, LANES = 4, 8  # A tile is ROWS x two vectors of LANES.


@intrinsic
def tile(_: Any, left: Any, right: Any, result: Any, places: Any) -> Any:
    """Part of result = left @ right: the four rows, and the two vectors of columns, that begin at
    the six `places`. They may overlap. The rows of `right` and `result` must be contiguous."""
    if not right.layout == result.layout == "C":
        return None
    vector = ir.VectorType(ir.DoubleType(), LANES)
    zeros = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kinds = signature.args[:3]
        arrays = [
            context.make_array(k)(context, builder, a)
            for k, a in zip(kinds, arguments, strict=False)
        ]
        indices = cgutils.unpack_tuple(builder, arguments[3])
        rows, columns = indices[:ROWS], indices[ROWS:]

        def entry(which: int, *at: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, kinds[which], arrays[which], at)

        def span(which: int, *at: Any) -> Any:
            return builder.bitcast(entry(which, *at), vector.as_pointer())

        sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in columns] for _ in rows]
        with cgutils.for_range(builder, builder.extract_value(arrays[1].shape, 0)) as loop:
            values = [builder.load(span(1, loop.index, j), align=8) for j in columns]
            for i, totals in zip(rows, sums, strict=True):
                factor = builder.load(entry(0, i, loop.index))
                factor = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
                factor = builder.shuffle_vector(factor, factor, zeros)
                for value, total in zip(values, totals, strict=True):
                    term = builder.fmul(factor, value, flags=["contract"])
                    builder.store(
                        builder.fadd(builder.load(total), term, flags=["contract"]), total
                    )
        for i, totals in zip(rows, sums, strict=True):
            for j, total in zip(columns, totals, strict=True):
                builder.store(builder.load(total), span(2, i, j), align=8)

    return types.void(left, right, result, places), build
