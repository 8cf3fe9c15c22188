"""Deciding from its training cells what kind a column is."""

import re

import numpy as np
import pyarrow as pa

from dubito.tables.cells import FLAGS, count_labels, group_spellings, is_text, tidy
from dubito.tables.dates import day_order, holds_moments, read_moments, share_of_moments
from dubito.tables.frames import Frame
from dubito.tables.kinds import (
    PERIODS,
    CategoryColumn,
    Column,
    DateColumn,
    DroppedColumn,
    NumberColumn,
    stray_words,
)
from dubito.tables.numerals import (
    decimal_mark,
    find_unit,
    holds_numbers,
    read_numerals,
    share_of_numbers,
)

MAX_CATEGORIES = 100  # in one column; the rarer ones are pooled
_MIN_ROWS_A_CATEGORY = 3
_MAX_WORDS = 10_000  # pooled or stray words that a column remembers
_SAMPLE = 1_000

# Whole numbers that are all different may well be a measurement, so only a name marks them out.
_ENTITY = (
    "account|case|client|customer|employee|invoice|item|loan|member|order|passenger|patient|"
    "phone|policy|product|record|ref|reference|row|sample|serial|student|subject|ticket|transaction|user"
)
_LABEL_NAME = rf"(.* )?(id|pid|uid|uuid|guid|sku)( \d+)?|id .*|({_ENTITY}) ?(id|key|code)"
_DATE_NAME = r"^date\b|(?<!to )\bdate$"  # numbers under such a name may be 20240131 or 45322
_NO_DATE_NAME = (  # codes and amounts
    r"zip|post(al|code)|plz|code|fips|salar|wage|income|price|cost|amount|revenue|balance|mileage"
    r"|\b(post|pay|earnings|sales|value|usd|eur|gbp|km|miles|population|count)$"
)
_RECENT_DAYS = 36_526, 49_310  # the years 2000 to 2034, as a spreadsheet counts them
_COUNTER_NAME = (
    r"|unnamed( \d+)?|order|index|idx|key|row( ?names?)?|serial|record|obs|(index )?level 0"
    rf"|(({_ENTITY}|s|sl|sr) ?)?(no|nr|num|number)"
)


def recognize(column: Frame) -> Column:
    """Decide on a frame's first column."""
    name, cells = column.names[0], column.column()
    if cells.null_count == len(cells):
        return DroppedColumn(name, "empty")
    if holds_moments(cells):
        return _as_dates(column)
    if not (holds_numbers(cells) or is_text(cells)):
        if pa.types.is_nested(cells.type) or isinstance(cells.type, pa.BaseExtensionType):
            return DroppedColumn(name, f"cells of type {cells.type}")
        return _as_categories(column)
    if column.is_categorical() and len(cells.unique()) <= MAX_CATEGORIES:
        return _as_categories(column)

    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()
    dated = re.search(_DATE_NAME, words) is not None
    if not is_text(cells):
        dated = dated and share_of_moments(sample(column)) == 1
        return _as_dates(column) if dated else _as_numbers(column, words) or _as_categories(column)
    text = sample(column)
    if not len(text):
        return _as_categories(column)
    if set(text.unique().to_pylist()) <= {*FLAGS, "0", "1"}:
        spellings = set(tidy(cells).drop_null().unique().to_pylist())
        codes = spellings & {"t", "f"} and spellings & {"y", "n"}  # letters of some other meaning
        if spellings <= {*FLAGS, "0", "1"} and len(spellings) > 1 and not codes:
            return _unless_constant(NumberColumn(name, flag=True, largest=1.0), column)
    unit = find_unit(text) if len(text.unique()) > 5 else ""
    share = share_of_numbers(text, unit)
    # Where a spreadsheet has lost the format of some dates, those are numbers.
    if (
        (share < 1 or dated)
        and (moments := share_of_moments(text)) >= 0.9
        and (share < 0.5 or dated or moments > share)
    ):
        return _as_dates(column)
    return (share >= 0.2 and _as_numbers(column, words, unit)) or _as_categories(column)


def sample(column: Frame) -> pa.Array:
    """The tidied text of filled cells from all over the column."""
    cells = column.column()
    if len(cells) > _SAMPLE:
        spread = cells.take(np.linspace(0, len(cells) - 1, _SAMPLE).astype(int))
        text = tidy(spread.cast(pa.string())).drop_null()
        if len(text) >= _SAMPLE // 10:
            return text
    return tidy(cells.cast(pa.string())).drop_null()[:_SAMPLE]


def _as_numbers(column: Frame, words: str, unit: str = "") -> Column | None:
    """None where categories suit the column better."""
    name = column.names[0]
    values, unreadable, percent = read_numerals(column, unit=unit)
    filled = values[~np.isnan(values)]
    if not len(filled):
        return None
    whole = bool((filled == np.round(filled)).all())
    strays = stray_words(column, unreadable)
    if strays:
        variety = len(np.unique(filled))
        few_cells = unreadable.sum() <= max(0.1 * len(filled), len(filled) >= 4)
        few_words = len(strays) <= 3 and (variety > 10 or not whole)
        scale = whole and variety <= 10 and any(re.search(r"\d", word) for word in strays)  # 3+
        if not (few_cells or few_words) or scale or len(strays) > _MAX_WORDS:
            return None
    if whole and re.fullmatch(_LABEL_NAME, words):
        return None
    counter = whole and len(filled) > 2 and re.fullmatch(_COUNTER_NAME, words)
    if counter and len(np.unique(filled)) >= 0.95 * len(filled):
        return DroppedColumn(name, "identifier")

    if whole and not (unit or re.search(_NO_DATE_NAME, words)) and _are_days(column, filled):
        return _as_dates(column, serial=True)

    text = is_text(column.column())
    if text and len(column) < len(column.whole()):  # so that other folds of the table can be read
        strays = stray_words(column.whole(), read_numerals(column.whole(), unit=unit).unreadable)
    flag = whole and filled.min() == 0 and filled.max() == 1
    decimal = decimal_mark(column, unit) if text else "."
    largest = float(np.abs(filled).max())
    numbers = NumberColumn(name, bool(flag), decimal, unit, percent, largest, strays)
    return _unless_constant(numbers, column, None if flag or np.isinf(largest) else values)


def _are_days(column: Frame, numbers: np.ndarray) -> bool:
    """Measurements seldom keep to so narrow a range, and sums of money there are round."""
    return (
        _RECENT_DAYS[0] <= numbers.min() <= numbers.max() <= _RECENT_DAYS[1]
        and len(np.unique(numbers)) >= 20
        and np.mean(numbers % 5 == 0) < 0.5
        and share_of_moments(sample(column)) >= 0.9
    )


def _as_dates(column: Frame, serial: bool = False) -> Column:
    seconds, _ = read_moments(column)
    filled = np.unique(seconds[~np.isnan(seconds)])
    span = filled[-1] - filled[0]
    # A cycle must come round in training, or it would stand in for the trend. It must also be
    # sampled within its period: monthly dates fall on every weekday and say nothing about weeks.
    step = np.median(np.diff(filled)) if len(filled) > 1 else np.inf
    cycles = tuple(
        cycle
        for cycle, period in PERIODS.items()
        if (span >= 1.5 * period or (cycle == "day" and 0 <= filled[0] <= filled[-1] < period))
        and abs(np.exp(2j * np.pi * filled / period).mean()) < 0.95
        and (cycle != "week" or step < 27 * PERIODS["day"])
    )
    order = day_order(column) if is_text(column.column()) else None
    strays = stray_words(column.whole(), read_moments(column.whole()).unreadable)[:_MAX_WORDS]
    dates = DateColumn(column.names[0], cycles, order, strays, serial)
    return _unless_constant(dates, column, seconds)


def _as_categories(column: Frame) -> Column:
    name = column.names[0]
    counts = {str(value): count for value, count in count_labels(column)[0].items()}
    filled = sum(counts.values())
    missing = len(column) - filled
    if not filled:
        return DroppedColumn(name, "empty")
    if (len(counts) > max(20, filled / 2)) or (len(counts) == filled >= 5):
        if min(missing, filled) >= max(5, 0.05 * len(column)):
            return CategoryColumn(name, (), (filled, missing), missing=True, open_ended=True)
        wordy = np.mean([len(value.split()) for value in list(counts)[:_SAMPLE]]) > 5
        return DroppedColumn(name, "free text" if wordy else "identifier")

    groups = {
        group[0].strip(): sum(counts[value] for value in group)
        for group in group_spellings(counts)  # type: ignore[arg-type]
    }
    if len(groups) + bool(missing) == 1:
        return DroppedColumn(name, "constant")
    ranked = sorted(groups, key=lambda value: -groups[value])
    least = _MIN_ROWS_A_CATEGORY if len(groups) > 10 else 1
    common = {value for value in ranked[:MAX_CATEGORIES] if groups[value] >= least}
    rare = [value for value in ranked if value not in common][:_MAX_WORDS]
    if len(rare) == 1:
        common.add(rare.pop())
    kept = tuple(value for value in groups if value in common)
    tallies = [*(groups[value] for value in kept), sum(groups[value] for value in rare), missing]
    return CategoryColumn(name, kept, tuple(filter(None, tallies)), tuple(rare), missing > 0)


def _unless_constant(
    kind: NumberColumn | DateColumn, column: Frame, values: np.ndarray | None = None
) -> Column:
    """One value beside missing cells is no constant: whether a cell is filled may matter."""
    values = kind.read(column) if values is None else values
    return DroppedColumn(kind.name, "constant") if values.min() == values.max() else kind
