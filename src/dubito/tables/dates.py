"""Dates and times in their usual spellings, as seconds since 1970 in UTC."""

import re
from contextlib import suppress
from datetime import date
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dubito.tables.cells import as_mask, distinct, matches, tidy
from dubito.tables.frames import Frame

DAY = 86_400.0
SPREADSHEET_1970 = 25_569  # in its count of days
_MONTH_NAMES = "january february march april may june july august september october november"
_MONTHS = {"sept": 9} | {
    spelling: number
    for number, name in enumerate([*_MONTH_NAMES.split(), "december"], start=1)
    for spelling in (name, name[:3])
}
_WEEKDAY = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +"
_PARTS = (
    r"^(?P<day>.*?)(?:(?:^|t|,? +(?:at )?)(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d(?:\.\d+)?))?[\s\p{Zs}]*(?:(?P<half>[ap])\.?m\.?)?"
    r" *(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)


class Moments(NamedTuple):
    seconds: np.ndarray  # float64, NaN where missing or unreadable; times alone count from 0:00
    unreadable: np.ndarray  # bool


def holds_moments(cells: pa.ChunkedArray) -> bool:
    return any(
        check(cells.type) for check in (pa.types.is_timestamp, pa.types.is_date, pa.types.is_time)
    )


def read_moments(column: Frame, day_first: bool | None = None) -> Moments:
    """Read a frame's first column. `day_first` is the order learned at fit, the last resort."""
    cells = column.column()
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return Moments(_to_seconds(cells), np.zeros(len(cells), dtype=bool))
    cells = cells.cast(pa.string())
    with suppress(pa.ArrowInvalid):  # ISO 8601 needs no patterns
        return Moments(_to_seconds(cells.cast(pa.timestamp("us"))), np.zeros(len(cells), bool))

    text = tidy(cells)
    readings = _both_readings(text)
    seconds = np.fmin(*readings)
    if (either := np.abs(readings[0] - readings[1]) > 0).any():
        order = day_order(column)
        if order is None and (order := day_first) is None:
            raise ValueError(
                f"{column.locate(int(either.argmax()))}, which could have the day or the month "
                "first. Write the dates as 2024-12-31, or say which (--dates day-first or "
                "--dates month-first at the shell)."
            )
        seconds = np.where(either, readings[0 if order else 1], seconds)
    return Moments(seconds, as_mask(text.is_valid()) & np.isnan(seconds))


def share_of_moments(text: pa.Array) -> float:
    """The share of tidied, filled cells that are dates or times in either order."""
    return float(np.mean(~np.isnan(np.fmin(*_both_readings(text)))))


def day_order(column: Frame) -> bool | None:
    """Whether the day comes first, as the whole column shows or the user said."""
    key = "day_first", column.positions[0]
    if key not in column.findings:
        text = tidy(column.whole().column().cast(pa.string()))
        text = text.filter(matches(text, r"^(?:[a-z]+\W+)?\d\d?[/. -]+\d\d?[/. -]"))
        by_day, by_month = ~np.isnan(_both_readings(text))
        shown = (by_day & ~by_month).any(), (by_month & ~by_day).any()
        column.findings[key] = bool(shown[0]) if shown[0] != shown[1] else None
    order = column.findings[key]
    return column.day_first if order is None else order


def _both_readings(text: pa.Array) -> np.ndarray:
    """Seconds (2, N), with the day first and with the month first. NaN where that is no date."""
    parts = pc.extract_regex(text, _PARTS)

    def number(name: str) -> np.ndarray:
        digits = pc.struct_field(parts, name)
        digits = pc.if_else(pc.equal(digits, ""), None, digits)
        return digits.cast(pa.float64()).to_numpy(zero_copy_only=False)

    def equals(name: str, value: str) -> np.ndarray:
        return as_mask(pc.equal(pc.struct_field(parts, name), value))

    hour, minute, second, zone_hour, zone_minute = (
        np.nan_to_num(number(name))
        for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    afternoon = equals("half", "p")
    hour = np.where(afternoon | equals("half", "a"), hour % 12 + 12 * afternoon, hour)
    offset = np.where(equals("sign", "-"), -60, 60) * (60 * zone_hour + zone_minute)
    clock = np.where(hour <= 24, 3600 * hour + 60 * minute + second - offset, np.nan)

    # Days repeat, so Python sees each only once.
    days, index = distinct(pa.chunked_array([pc.struct_field(parts, "day")]))
    table = np.array([_read_day(day) for day in days], dtype=float).reshape(-1, 2)
    return table[index].T * DAY + clock


def _read_day(text: str | None) -> tuple[float, float]:
    """Days since 1970, with the day first and with the month first."""
    if not text:
        return (np.nan, np.nan) if text is None else (0, 0)
    if re.fullmatch(r"[1-6]\d{4}(\.\d+)?", text):  # a spreadsheet's count of days, 1927 to 2091
        return (float(text) - SPREADSHEET_1970,) * 2
    text = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b(?: of)?", "", re.sub(_WEEKDAY, "", text))
    compact = re.fullmatch(r"((?:19|20)\d\d)(\d\d)(\d\d)", text) or re.fullmatch(
        r"(\d\d?)([a-z]{3})(\d{4}|\d\d)", text
    )
    fields = list(compact.groups()) if compact else re.split(r"[-/.,\s]+", text.rstrip("."))
    if len(fields) == 2 and ("." not in text or not text[0].isdigit()):  # a month
        if fields[0] in _MONTHS or len(fields[1]) == 4:
            fields.reverse()
        elif len(fields[0]) != 4:
            return np.nan, np.nan
        return (_days(fields[0], fields[1], "1"),) * 2
    if len(fields) != 3:
        return np.nan, np.nan
    first, second, third = fields
    if len(first) == 4 and first.isdigit():
        return (_days(first, second, third),) * 2
    by_day, by_month = _days(third, second, first), _days(third, first, second)
    if re.fullmatch(r"\d+\. ?\d+\. ?\d+\.?", text) and not np.isnan(by_day):
        return by_day, np.nan  # those who write dots put the day first
    return by_day, by_month


def _days(year: str, month: str, day: str) -> float:
    with suppress(ValueError, OverflowError):
        if len(year) in (2, 4):
            # Two-digit years are 1969 to 2068, as in POSIX.
            full = int(year) if len(year) == 4 else 1969 + (int(year) - 69) % 100
            return (date(full, _MONTHS.get(month) or int(month), int(day)) - date(1970, 1, 1)).days
    return np.nan


def _to_seconds(cells: pa.ChunkedArray) -> np.ndarray:
    moments = cells.to_numpy().astype("datetime64[us]")
    return (moments - np.datetime64(0, "us")) / np.timedelta64(1, "s")
