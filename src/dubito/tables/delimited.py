"""CSV and TSV files. Cells stay text, so that one place decides what they mean."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dubito.tables.cells import MISSING, matches
from dubito.tables.frames import check_size, find_columns
from dubito.tables.layout import HEAD_ROWS, find_header, is_number, name_columns

_HEAD_SIZE = 1 << 20  # characters
_BATCH_CELLS = 500_000
_TEXT_BUDGET = 64 << 20  # bytes of text, past which plain decimals are held as float64
_ONE_COLUMN = "\x1f"  # a delimiter that never occurs


class _IrregularError(Exception):
    """Arrow's reader cannot be trusted with this file."""


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quotechar: str
    skipinitialspace: bool

    def records(self, lines: Iterable[str], skipped: int = 0) -> Iterator[tuple[int, list[str]]]:
        """Each record, with the number of its last line."""
        held: list[str] = []
        reader = csv.reader((held.append(line) or line for line in lines), **vars(self))  # type: ignore[func-returns-value]
        try:
            for record in reader:
                if len(held) > 1:  # a stray quote would swallow rows, so look closely
                    list(csv.reader(held, strict=True, **vars(self)))
                held.clear()
                yield skipped + reader.line_num, record
        except csv.Error as error:
            raise ValueError(
                f"line {skipped + reader.line_num - len(held) + 1} starts a cell that does not "
                f"end properly ({error}). Close its quotation mark, or remove it"
            ) from None


def read_delimited(path: Path, encoding: str, verbatim: Sequence[str] | bool) -> pa.Table:
    with _open(path, encoding) as file:
        head = list(islice(file, 20))
        head += file.readlines(min(_HEAD_SIZE, HEAD_ROWS * max(map(len, head), default=1)))
        large = bool(file.read(1))
    if head and "\0" in head[0]:  # as in UTF-16 without its mark, which is valid UTF-8
        raise UnicodeError("its first line holds zero bytes")
    dialect, records = _choose_dialect(head, spaces=".csv" not in path.name.lower())
    index = find_header([record for _, record in records])
    if index is None:
        return pa.table({})
    skip, header = records[index]
    names = name_columns(header)
    check_size(0, len(names))
    kept = set(find_columns(names, names if verbatim is True else verbatim or ()))
    # Arrow is ten times as quick, but cannot fill a short row or name the line of a bad one.
    if large and not dialect.skipinitialspace:
        with suppress(_IrregularError, pa.ArrowInvalid):
            return _gather(_arrow_batches(path, encoding, dialect, skip, names), names, kept)
    return _gather(_python_batches(path, encoding, dialect, skip, names), names, kept)


def _open(path: Path, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.input_stream(path), encoding, newline="")


def _choose_dialect(head: list[str], spaces: bool) -> tuple[_Dialect, list[tuple[int, list[str]]]]:
    """The delimiter under which most rows have one width, and the first records under it."""
    text = "".join(head[:HEAD_ROWS])
    quote = "'" if re.match(r"'[^'\n]*'[,;\t|] *'", text) else '"'
    best, best_score = None, -1.0
    # On a tie the comma loses: it is the likeliest to be inside cells, as in 1,5;2,5.
    for delimiter in ["\t", ";", "|", ",", *" " * spaces, _ONE_COLUMN]:
        if delimiter not in text and delimiter != _ONE_COLUMN:
            continue
        dialect = _Dialect(delimiter, quote, delimiter == " " or f"{delimiter} {quote}" in text)
        records: list[tuple[int, list[str]]] = []
        with suppress(ValueError):  # reported when the file is read, if this dialect wins
            records.extend(islice(dialect.records(head), HEAD_ROWS))
        rows = [record for _, record in records if "".join(record).strip()]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        score = max(widths.values(), default=0) + 0.5 * widths.total()
        score /= 1 + 0.5 * (len(rows) - widths.total()) / max(1, len(rows))
        if delimiter == _ONE_COLUMN:
            score = 0.3 * len(rows)
        elif delimiter == " ":
            score = 0.4 * len(rows) * (len({len(row) for row in rows}) == 1 and bool(widths))
        elif delimiter == "," and set(widths) == {2} and len(rows[0]) == 1:
            score *= not all(is_number(",".join(row)) for row in rows[1:])  # decimal commas
        if score > best_score:
            best, best_score = (dialect, records), score
    assert best is not None
    return best


def _python_batches(
    path: Path, encoding: str, dialect: _Dialect, skip: int, names: list[str]
) -> Iterator[list[pa.Array]]:
    width = len(names)

    def fit(line: int, record: list[str]) -> list[str]:
        if "".join(record[width:]).strip():
            raise ValueError(
                f"line {line} has {len(record)} cells, and the header on line {skip} has {width}. "
                f"Put quotation marks around cells that contain {dialect.delimiter!r}, or add "
                "the missing column names"
            )
        return record[:width] + [""] * (width - len(record))

    with _open(path, encoding) as file:
        records = dialect.records(islice(file, skip, None), skip)
        rows = (record if len(record) == width else fit(line, record) for line, record in records)
        while batch := list(islice(rows, _BATCH_CELLS // width)):
            yield [pa.array(column, pa.string()) for column in zip(*batch, strict=True)]


def _arrow_batches(
    path: Path, encoding: str, dialect: _Dialect, skip: int, names: list[str]
) -> Iterator[list[pa.Array]]:
    encoding = encoding.removesuffix("-sig")  # Arrow skips the mark itself, and is quicker so
    with pyarrow.csv.open_csv(
        pa.input_stream(path),
        pyarrow.csv.ReadOptions(
            skip_rows=skip, column_names=names, encoding=encoding, block_size=4 << 20
        ),
        pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, quote_char=dialect.quotechar),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    ) as reader:
        for batch in reader:
            for column in batch.columns:
                text = (column.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
                if b"\n" in text or b"\r" in text:  # perhaps rows swallowed by a stray quote
                    raise _IrregularError
            yield batch.columns


def _gather(batches: Iterator[list[pa.Array]], names: list[str], kept: set[int]) -> pa.Table:
    chunks: list[list[pa.Array]] = [[] for _ in names]
    rows = size = 0
    for batch in batches:
        rows += len(batch[0])
        check_size(rows, len(names))
        size += sum(column.nbytes for column in batch)
        for index, column in enumerate(batch):
            shrink = size > _TEXT_BUDGET and index not in kept and _shows_decimal_point(column)
            chunks[index].append(_try_floats(column) if shrink else column)
    return pa.table([_join(chunks.pop(0)) for _ in names], names)


def _shows_decimal_point(text: pa.Array) -> bool:
    return bool(matches(text[:50], r"^-?\d+\.(\d\d?|\d{4,})$").any())


def _try_floats(text: pa.Array) -> pa.Array:
    if text.type == pa.string():
        with suppress(pa.ArrowInvalid):
            return text.cast(pa.float64())
        with suppress(pa.ArrowInvalid):
            missing = pc.is_in(pc.ascii_lower(text), pa.array(list(MISSING)))
            return pc.if_else(missing, None, text).cast(pa.float64())
    return text


def _join(chunks: list[pa.Array]) -> pa.ChunkedArray:
    if any(chunk.type == pa.float64() for chunk in chunks):
        numbers = [_try_floats(chunk) for chunk in chunks]
        if all(chunk.type == pa.float64() for chunk in numbers):
            return pa.chunked_array(numbers)
    return pa.chunked_array([chunk.cast(pa.string()) for chunk in chunks], pa.string())
