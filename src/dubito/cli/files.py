"""The files that a command reads and writes."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dubito.cli.options import Source

if TYPE_CHECKING:
    from dubito.tables.frames import Frame


def read(
    source: Source, needed: Sequence[str] = (), verbatim: Sequence[str] | bool = ()
) -> "Frame":
    """Refuses a table that lacks a `needed` column."""
    from dubito.tables import as_frame, read_table

    frame = as_frame(
        read_table(source.table, encoding=source.encoding, sheet=source.sheet, verbatim=verbatim),
        decimal={"point": ".", "comma": ",", None: None}[source.decimal],
        day_first=None if source.dates is None else source.dates == "day-first",
    )
    frame.select(needed)
    return frame


def check_listing(out: Path | None, *inputs: Path) -> None:
    from dubito.tables.reading import WORKBOOKS

    if out:
        check_output(out, *inputs)
        if out.suffix.lower() in WORKBOOKS:
            raise ValueError(f"Cannot write the workbook {out}. Use .csv, .tsv or .parquet.")


def check_output(out: Path, *inputs: Path) -> None:
    """Refuse, before any work, an output that cannot or must not be written."""
    if out.exists():
        if not out.is_file():
            raise ValueError(f"Cannot write {out}: it is not a regular file. Give a file's name.")
        if any(path.exists() and out.samefile(path) for path in inputs):
            raise ValueError(f"{out} is also an input, and would be lost. Choose another --out.")
        if not os.access(out, os.W_OK):
            raise ValueError(f"Cannot write {out}: it is read-only. Choose another --out.")
    folder = out.resolve().parent
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(
            f"Cannot write {out} in the folder {folder}: {error.strerror}. Choose another --out."
        ) from None
