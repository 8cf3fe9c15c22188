"""Writing a table block by block, so that it appears whole or not at all."""

import os
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from dubito.core.storage import replacing
from dubito.tables.reading import PARQUET

_FORMULA = r"^[\t\r]|^[\s\p{Z}]*[=+\-@＝＋－＠](?s:.)"
_SIGNED_NUMBER = r"^ *[+-]\p{Sc}?[\d.,]*\d[\d., ]*(?:[eE][+-]?\d+)? ?[%\p{Sc}]? *$"


def write_table(blocks: Iterable[pa.Table], path: str | os.PathLike[str] | None = None) -> None:
    """Write blocks of rows as CSV, or TSV, gzip or Parquet by suffix. No path: standard output."""
    if path is None:
        _write_text(blocks, sys.stdout.buffer, ",")
        sys.stdout.buffer.flush()
        return
    path = Path(path)
    with replacing(path) as temporary:
        if path.suffix.lower() in PARQUET:
            blocks = iter(blocks)
            first = next(blocks)
            with pyarrow.parquet.ParquetWriter(temporary, first.schema) as writer:
                for block in chain([first], blocks):
                    writer.write_table(block)
        else:
            tabs = path.name.lower().removesuffix(".gz").endswith(".tsv")
            with pa.output_stream(temporary) as stream:
                _write_text(blocks, stream, "\t" if tabs else ",")


def as_inert(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    >>> as_inert(pa.array(["=1+1", "-1.5", "-", "a=b"])).to_pylist()
    ["'=1+1", '-1.5', '-', 'a=b']
    """
    if pa.types.is_nested(cells.type):
        cells = pa.array([None if c is None else str(c) for c in cells.to_pylist()], pa.string())
    if pa.types.is_primitive(cells.type) or pa.types.is_decimal(cells.type):
        return cells
    text = cells.cast(pa.string())
    formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _SIGNED_NUMBER)
    )
    return pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)


def _write_text(blocks: Iterable[pa.Table], stream: BinaryIO, delimiter: str) -> None:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter)
    for index, block in enumerate(blocks):
        names = as_inert(pa.array(block.column_names)).to_pylist()
        if index == 0:
            quoted = [n if n.isidentifier() else '"' + n.replace('"', '""') + '"' for n in names]
            stream.write(f"{delimiter.join(quoted)}\n".encode())
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table(list(map(as_inert, block.columns)), names), text, options)
        stream.write(text.getvalue())
