from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from dubito.tables.columns import Schema
from dubito.tables.dates import read_moments
from dubito.tables.frames import as_frame

MOMENTS = [datetime(1999, 1, 2, tzinfo=UTC) + timedelta(minutes=987_654 * n) for n in range(12)]
DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y"]
DAYS += ["%B %d, %Y", "%a, %d %b %Y", "%d%b%Y"]
TIMES = ["", " %H:%M", "T%H:%M:%S.%fZ", " %I:%M:%S %p"]


def read(*cells, **hints):
    return read_moments(as_frame({"a": list(cells)}, **hints)).seconds


@pytest.mark.parametrize("day", DAYS)
def test_spellings(day):
    for time in TIMES:
        expected = [m.timestamp() if time else m.timestamp() // 86400 * 86400 for m in MOMENTS]
        assert read(*(m.strftime(day + time) for m in MOMENTS)).tolist() == expected


def test_zones_months_ordinals_and_serial_numbers():
    cells = ["2024-03-01 02:00+02:00", "Mar 2024", "2024-03", "1st of March 2024", "45352"]
    assert set(read(*cells)) == {datetime(2024, 3, 1, tzinfo=UTC).timestamp()}
    assert np.isnan(read("31/02/2024", "1.5", "3-5", "2024-01-01 25:00")).all()


def test_an_ambiguous_order_is_named_or_settled():
    cells = {"sold": ["01/02/1970", "01/03/1970"]}
    with pytest.raises(ValueError, match=r"'sold' has '01/02/1970' in row 1.*--dates"):
        Schema.infer(cells)
    schema = Schema.infer(as_frame(cells, day_first=True))
    assert schema.read(cells).numbers.tolist() == [[31], [59]]
    # What the new column shows outranks what training showed, also for a block of it.
    other = as_frame({"sold": ["01/02/1970", "01/13/1970"]})
    assert schema.read(other[:1]).numbers.tolist() == [[1]]


@pytest.mark.parametrize(
    ("step", "count", "cycles"),
    [
        ("h", 100, ("day",)),
        ("D", 100, ("week",)),
        ("7D", 120, ("year",)),
        ("MS", 40, ("year",)),
        ("YS", 30, ()),
        ("17h", 2000, ("day", "week", "year")),
    ],
)
def test_only_cycles_that_vary_are_used(step, count, cycles):
    frame = pd.DataFrame({"t": pd.date_range("2000-01-01", periods=count, freq=step)})
    schema = Schema.infer(frame)
    assert schema.columns[0].cycles == cycles
    assert schema.number_sources == ("t",) * (1 + 2 * len(cycles))
    np.testing.assert_array_equal(
        schema.read(frame).numbers, schema.read(frame.astype(str)).numbers
    )


def test_the_weekly_cycle_repeats_and_missing_dates_stay_missing():
    days = [date(2024, 1, 1) + timedelta(n) for n in range(30)]
    numbers = Schema.infer({"t": days}).read({"t": [days[0], days[7], days[3], None]}).numbers
    np.testing.assert_allclose(numbers[0, 1:], numbers[1, 1:], atol=1e-9)
    assert np.abs(numbers[0, 1:] - numbers[2, 1:]).max() > 1
    assert np.isnan(numbers[3]).all()


def test_a_few_numbers_are_dates_only_under_such_a_name():
    table = {name: [45000, 45001, 45005] for name in ("Sale Date", "pay", "pay to date")}
    assert Schema.infer(table).read(table).numbers[0].tolist() == [19431, 45000, 45000]


def test_a_spreadsheets_days_are_known_by_their_values():
    days = 44_000 + 3 * np.arange(300)
    table = {"listed": days, "zip": days, "pay": 40_000 + 10 * np.arange(300), "km": days - 20_000}
    schema = Schema.infer(table)
    assert schema.number_sources == ("listed",) * 5 + ("zip", "pay", "km")
    # Real dates agree with the counts, and a wrong guess refuses no later number.
    new = {name: [1] * 3 for name in table} | {"listed": ["44000", "2020-06-18", "125569"]}
    assert schema.read(new).numbers[:, 0].tolist() == [18431, 18431, 100_000]


@pytest.mark.parametrize("name", ["salary", "AnnualIncome", "sale_price", "base pay", "post code"])
def test_amounts_in_the_range_of_days_stay_numbers(name):
    assert Schema.infer({name: 38_000 + 37 * np.arange(300)}).describe() == {name: "numbers"}


def test_dates_of_which_most_have_lost_their_format():
    table = {"sold": ["45352", "45353", "45354", "2024-03-04"]}
    assert np.diff(Schema.infer(table).read(table).numbers[:, 0]).tolist() == [1, 1, 1]
