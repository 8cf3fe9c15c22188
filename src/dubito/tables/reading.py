"""Reading a table from a file: delimited text, Parquet or a workbook."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import fastexcel
import pyarrow as pa
import pyarrow.parquet

from dubito.tables.delimited import read_delimited
from dubito.tables.frames import FROM_TEXT, check_size, quote
from dubito.tables.layout import HEAD_ROWS, find_header, name_columns
from dubito.tables.trimming import trim

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")


def read_table(
    path: str | os.PathLike[str],
    *,
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
    verbatim: Sequence[str] | bool = (),
) -> pa.Table:
    """Read one local file, whose suffix gives its format.

    Cells of text files stay text, for the estimators to interpret.

    Args:
        path: Delimited text (also with `.gz`), Parquet or a workbook.
        encoding: Of a text file. The default is UTF-8, with or without a byte-order mark.
        sheet: Of a workbook; by default the largest.
        verbatim: Columns that must stay text, or True for all. In large files, other columns of
            plain decimals become float64 to save memory.
    """
    path = Path(path)
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise ValueError(f"{path} {problem}. Give the path of a CSV, TSV, Parquet or Excel file.")
    try:
        if path.suffix.lower() in PARQUET:
            table = _read_parquet(path)
        else:
            book = path.suffix.lower() in WORKBOOKS
            table = (
                _read_workbook(path, sheet) if book else read_delimited(path, encoding, verbatim)
            )
            table = trim(table, path).replace_schema_metadata({FROM_TEXT: b""})
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not text in this encoding ({error}). If it is a table, name its own: "
            "--encoding cp1252 for a CSV file from Excel on Windows, or --encoding utf-16 for its "
            "Unicode text (utf-16-le without a byte-order mark). Workbooks and compressed files "
            "need their usual suffix."
        ) from None
    except (OSError, ValueError, LookupError, pa.ArrowException, fastexcel.FastExcelError) as error:
        reason = str(error).partition("\nContext")[0].strip().rstrip(".")
        raise ValueError(f"Cannot read {path}: {reason}.") from None
    if not table.num_rows:
        raise ValueError(f"{path} has no rows of data. It needs a header, and rows below that.")
    return table


def _read_parquet(path: Path) -> pa.Table:
    with pa.OSFile(str(path)) as source:
        file = pyarrow.parquet.ParquetFile(source)
        check_size(file.metadata.num_rows, len(file.schema_arrow))
        table = file.read()
    return table.rename_columns(name_columns(table.column_names))


def _read_workbook(path: Path, wanted: str | None) -> pa.Table:
    book = fastexcel.read_excel(path)
    names = book.sheet_names
    if wanted is not None and wanted not in names:
        raise ValueError(f"it has no sheet {wanted!r}, only {quote(names)}")
    heads = {}
    for name in names if wanted is None else [wanted]:
        # Without skip_rows, rows would count from the first filled one.
        sheet = book.load_sheet(
            name, header_row=None, skip_rows=0, n_rows=HEAD_ROWS, dtypes="string"
        )
        if sheet.width and (sheet.visible == "visible" or wanted):
            heads[name] = sheet
    if not heads:
        return pa.table({})
    # The largest sheet, since a cover or notes often come first.
    name = max(heads, key=lambda name: heads[name].total_height * heads[name].width)
    if len(heads) > 1:
        warnings.warn(
            f"Read the sheet {name!r} of {path}. To read another of {quote(heads)}, use --sheet.",
            stacklevel=3,
        )
    check_size(heads[name].total_height, heads[name].width)
    rows = list(zip(*heads[name].to_arrow().to_pydict().values(), strict=True))
    header = find_header(rows)
    if header is None or header + 1 == heads[name].total_height:
        return pa.table({})
    body = book.load_sheet(name, header_row=None, skip_rows=header + 1, schema_sample_rows=None)
    return pa.table(body.to_arrow().columns, name_columns(rows[header]))
