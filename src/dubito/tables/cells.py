"""Cells of text: which are missing, and which spellings mean the same."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dubito.tables.frames import Frame

MISSING = frozenset(
    {"", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n", "#n/a", "#na"}
    | {"#value!", "#div/0!", "#ref!", "#name?", "#num!", "#null!"}
)
# These can be real categories ("none", "-"), so they mean nothing only among numbers and dates.
PLACEHOLDERS = MISSING | {"none", "nil", "missing", "unknown", "-", "--", "---", "–", "—", "."}
FLAGS = dict.fromkeys(["true", "t", "yes", "y", "on"], 1) | dict.fromkeys(
    ["false", "f", "no", "n", "off"], 0
)


def is_text(cells: pa.ChunkedArray) -> bool:
    return pa.types.is_string(cells.type)


def tidy(text: pa.ChunkedArray) -> pa.Array:
    """Trim and lower the text of numbers or dates. Placeholders become null."""
    text = pc.ascii_lower(pc.utf8_trim_whitespace(text.combine_chunks()))
    if not pc.all(pc.string_is_ascii(text)).as_py():
        # Only beside full-width digits: normalising 10² would give 102.
        wide = pc.match_substring_regex(text, "[０-９]")
        text = pc.if_else(wide, pc.utf8_normalize(text, "NFKC"), text)
    return pc.if_else(pc.is_in(text, pa.array(list(PLACEHOLDERS))), None, text)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return as_mask(pc.match_substring_regex(text, pattern))


def as_mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def distinct(cells: pa.ChunkedArray) -> tuple[list, np.ndarray]:
    """The distinct values, None among them, and each cell's index into those."""
    encoded = cells.combine_chunks().dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def is_missing(value: object) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in MISSING
    return value is None or value != value


def count_labels(column: Frame) -> tuple[dict[Any, int], list, np.ndarray]:
    """The rows that hold each value of a column of categories, missing cells aside. Then what
    `distinct` gives."""
    values, index = distinct(column.column())
    counts = dict(zip(values, np.bincount(index).tolist(), strict=True))
    words = [v for v in counts if isinstance(v, str) and v.strip().lower() in ("na", "null")]
    if words:
        others = {squeeze(v) for v in distinct(column.whole().column())[0] if not is_missing(v)}
        words = [word for word in words if _is_label(word.strip(), others, column.has_nulls)]
    return {v: n for v, n in counts.items() if v in words or not is_missing(v)}, values, index


def _is_label(word: str, others: set[str], has_nulls: bool) -> bool:
    """Whether a word for "missing" is rather Namibia, North America or sodium.

    >>> [_is_label("NA", others, False) for others in ({"EU", "APAC"}, {"YES", "NO"}, {"M", "F"})]
    [True, False, False]
    """
    if all(other.lower() in FLAGS or re.fullmatch(r"[-+\d.,]+", other) for other in others):
        return False
    codes = [other for other in others if re.fullmatch("[A-Z]{2,5}", other)]
    among_codes = len(codes) > len(others) / 3 and any(
        len(code) == 2 or code in ("EMEA", "APAC") for code in codes
    )
    return has_nulls or word == "Na" or (word == "NA" and among_codes)


def squeeze(value: object) -> str:
    """A value's text without spacing, and with one spelling for a whole number.

    >>> squeeze(" New  York"), squeeze(7.0), squeeze("007")
    ('NewYork', '7', '7')
    """
    text = re.sub(r"[\s\u200b\ufeff]+", "", unicodedata.normalize("NFKC", str(value)))
    whole = re.fullmatch(r"(-?)0*(\d+)(?:\.0)?", text)
    return whole[1] + whole[2] if whole else text


def group_spellings(counts: Mapping[object, int]) -> list[list]:
    """Group values that differ only in case or spacing, the commonest spelling first."""
    groups: dict[str, dict[str, list]] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], str(value))):
        text = squeeze(value)
        groups.setdefault(text.casefold(), {}).setdefault(text, []).append(value)
    result = []
    for key in sorted(groups):
        cases = groups[key]
        if len(cases) > 1 and _case_matters(
            Counter({text: sum(counts[value] for value in cases[text]) for text in cases})
        ):
            result += [cases[text] for text in sorted(cases)]
        else:
            result.append([value for values in cases.values() for value in values])
    return result


def _case_matters(counts: Counter[str]) -> bool:
    """Whether these are codes (`Aa` and `aa`, `AaBb` and `aaBb`), not one word typed variously."""
    common = [text for text, count in counts.items() if count >= max(2, 0.1 * counts.total())]
    if len(common) < 2 or common[0].casefold() in ("no", "on", "ok"):
        return False
    irregular = sum(text not in (text.lower(), text.upper(), text.capitalize()) for text in common)
    return len(common[0]) <= 2 or irregular >= 2


class Lookup:
    """Finds a value among known ones: as written, or else regardless of case and spacing."""

    def __init__(self, values: Sequence[object], codes: Sequence[int]) -> None:
        self.exact = {squeeze(value): code for value, code in zip(values, codes, strict=True)}
        self.loose = {text.casefold(): code for text, code in self.exact.items()}
        if len(self.exact) == 2 and {_flag(text) for text in self.loose} == {0, 1}:
            flags = {_flag(text): code for text, code in self.loose.items()}
            self.loose = {word: flags[_flag(word)] for word in [*FLAGS, "0", "1"]}

    def find(self, value: object) -> int:
        """The value's code, or -1."""
        if value is None or value != value:
            return -1
        text = squeeze(value)
        return self.exact.get(text, self.loose.get(text.casefold(), -1))


def _flag(text: str) -> int | None:
    return int(text) if text in ("0", "1") else FLAGS.get(text)
