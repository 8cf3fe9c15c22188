from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import dubito
from dubito.tables.columns import Schema
from dubito.tables.frames import as_frame
from dubito.tables.reading import read_table
from dubito.tables.recognition import MAX_CATEGORIES

SHARED = Path(__file__).parents[3] / "shared/data/tables"
TABLE = {
    "size": [1.5, None, 3.0, 4.0],
    "town": ["Oslo", "Bern", None, "Oslo"],
    "new": [True, False, True, None],
    "rooms": [1, 2, 3, 5],
}
ROWS = [list(row) for row in zip(*TABLE.values(), strict=True)]
FORMS = {
    "mapping": TABLE,
    "records": [dict(zip(TABLE, row, strict=True)) for row in ROWS],
    "pandas": pd.DataFrame(TABLE, index=[9, 3, 3, 1]),
    "nullable": pd.DataFrame(TABLE).convert_dtypes(),
    "categorical": pd.DataFrame(TABLE).astype({"town": "category"}),
    "polars": pl.DataFrame(TABLE),
    "lazy": pl.LazyFrame(TABLE).cast({"town": pl.Categorical}),
    "arrow": pa.table(TABLE),
    "rows": ROWS,
    "objects": np.array(ROWS, dtype=object),
    "text": np.array([["" if cell is None else str(cell) for cell in row] for row in ROWS]),
}


def only(cells, name="a"):
    return Schema.infer({name: cells, "other": range(len(cells))}).columns[0]


@pytest.mark.parametrize("trained_on", ["pandas", "rows", "text", "lazy"])
def test_every_form_gives_the_same_cells(trained_on):
    schema = Schema.infer(FORMS[trained_on])
    assert schema.categorical[0].categories == ("Bern", "Oslo", "(missing)")
    assert schema.categorical[0].counts == (1, 2, 1)
    for form in FORMS.values():
        cells = schema.read(form)
        np.testing.assert_array_equal(
            cells.numbers, [[1.5, 1, 1], [np.nan, 0, 2], [3, 1, 3], [4, np.nan, 5]]
        )
        assert cells.codes.tolist() == [[1], [0], [2], [1]]
        assert (cells.numbers.dtype, cells.codes.dtype) == (np.float64, np.int32)


def test_slices_and_picks_of_rows():
    schema, frame = Schema.infer(TABLE), as_frame(TABLE)
    assert schema.read(frame[1:][[2, 0]]).numbers[:, 2].tolist() == [5, 2]
    assert schema.read(frame[np.array([True, False, True, False])][1:]).codes.tolist() == [[2]]
    assert len(schema.read(frame[:0])) == 0


def test_a_float_array_is_not_copied_and_constants_are_left_out():
    X = np.random.default_rng(0).normal(size=(5, 3))
    assert np.shares_memory(Schema.infer(X).read(X).numbers, X)
    trained = Schema.infer(np.c_[X[:, 0], np.ones(5), X[:, 2]])
    np.testing.assert_array_equal(trained.read(X * [1, 1e20, 1]).numbers, X[:, [0, 2]])
    frame = pd.DataFrame(X, columns=[*"abc"])
    np.testing.assert_array_equal(Schema.infer(frame).read(frame[[*"cab"]]).numbers, X)


def test_columns_match_by_name():
    schema = Schema.infer({"Lot Area": [1, 2], "b": [3, 4], "same": [1, 1]})
    assert schema.read({"extra": [[1]], " B": [5], "lot_area": [6]}).numbers.tolist() == [[6, 5]]
    with pytest.raises(ValueError, match=r"no column 'Lot Area'. Did you mean 'Lot Aera'"):
        schema.read({"b": [5], "Lot Aera": [6]})
    with pytest.raises(ValueError, match="could be any of"):
        schema.read({"b": [5], "lot area": [6], "LOT AREA": [7]})
    with pytest.raises(ValueError, match="no column 'X'"):
        Schema.infer({"x": [1, 2], "X": [3, 4]}).read({"x": [1]})


def test_categories_match_regardless_of_case_and_spacing():
    schema = Schema.infer({"a": ["New York", "new york ", "New York", "Bern", "007"]})
    assert schema.categorical[0].categories == ("007", "Bern", "New York")
    new = {"a": ["NEW\xa0 YORK", "bern", "7", "Paris", None]}
    assert schema.read(new).codes[:, 0].tolist() == [2, 1, 0, -1, -1]


def test_namibia_is_no_gap():
    schema = Schema.infer({"a": ["NA", "ZA", None] * 2})
    assert schema.read({"a": ["NA", "ZA", None, "?"]}).codes[:, 0].tolist() == [0, 1, 2, 2]
    as_pandas_reads_it = {"a": [np.nan, "ZA"]}
    assert Schema.infer({"a": ["NA", "ZA"] * 2}).read(as_pandas_reads_it).codes.tolist() == [
        [0],
        [1],
    ]


def test_codes_that_differ_by_case_stay_apart():
    assert only(["AA", "Aa", "aa"] * 5).categories == ("AA", "Aa", "aa")
    assert len(only(["male", "Male", "MALE", "female"] * 5).categories) == 2


def test_rare_categories_are_pooled_under_a_cap():
    cells = [f"c{n}" for n in range(300) for _ in range(9 if n < MAX_CATEGORIES else 4)]
    schema = Schema.infer({"a": cells})
    assert schema.categorical[0].counts == (9,) * MAX_CATEGORIES + (800,)
    assert schema.read({"a": ["c250", "d"]}).codes[:, 0].tolist() == [MAX_CATEGORIES, -1]


def test_yes_and_no_in_any_spelling():
    for cells in ["Yes", "no"], [True, False], [1, 0]:
        numbers = Schema.infer({"a": cells}).read({"a": ["TRUE", "n", "1", "perhaps"]}).numbers
        np.testing.assert_array_equal(numbers[:, 0], [1, 0, 1, np.nan])


@pytest.mark.parametrize(
    ("name", "cells", "description"),
    [
        ("PassengerId", range(30), "dropped: identifier"),
        ("Unnamed: 0", range(30), "dropped: identifier"),
        ("Invoice No.", range(30), "dropped: identifier"),
        ("name", [f"N {n}" for n in range(30)], "dropped: identifier"),
        ("note", [f"it was a fine day number {n}" for n in range(30)], "dropped: free text"),
        ("a", ["NA", "", None] * 10, "dropped: empty"),
        ("a", [np.nan] * 30, "dropped: empty"),
        ("a", ["one", "One "] * 15, "dropped: constant"),
        ("a", [[1]] * 30, "dropped: cells of type list<item: int64>"),
        ("store_id", [7, 8, 9] * 10, "3 categories"),
        ("a", pd.Categorical([7, 8, 9] * 10), "3 categories"),
        ("children", ["0", "1", "2"] * 10 + ["3+"], "4 categories"),
        ("cabin", [f"C{n}" for n in range(30)] + [None] * 30, "free text (only whether it is"),
        ("a", pd.cut([1, 5, 9, 2], 2), "2 categories"),
        ("a", ["f", "n", "t", "f"], "3 categories"),
        ("a", pd.period_range("2020-01", periods=3, freq="M"), "dates"),
        ("year", range(1990, 2020), "numbers"),
        ("x", range(30), "numbers"),
        ("paid", range(30), "numbers"),
        ("price index", range(30), "numbers"),
        ("atomic number", range(30), "numbers"),
        ("order", [1, 2, 3] * 10, "numbers"),
        ("a", [Decimal("1.5"), Decimal(2)], "numbers"),
        ("a", pd.to_timedelta([1, 2], "h"), "numbers"),
        ("a", [5, None], "numbers"),
    ],
)
def test_recognition(name, cells, description):
    assert only(cells, name).describe().startswith(description)


def test_stray_words_leave_a_column_numeric_and_are_reported():
    with pytest.warns(UserWarning, match="'a' also holds 'tbd'"):
        schema = Schema.infer({"a": [*range(20), "TBD"]})
    np.testing.assert_array_equal(schema.read({"a": ["tbd", "4"]}).numbers, [[np.nan], [4]])
    with pytest.raises(ValueError, match="'a' has '1O' in row 3, where a number"):
        schema.read(as_frame({"a": ["1", "2", "1O"]})[2:])


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (np.ones(3), ValueError, "Reshape your data"),
        ([[1, 2], [3]], ValueError, "of one length"),
        (np.ones((3, 2, 2)), ValueError, "3D"),
        (np.ones((0, 2)), ValueError, "0 sample"),
        (np.ones((1, 2)), ValueError, "1 sample"),
        (np.ones((3, 0)), ValueError, r"0 feature\(s\) \(shape=\(3, 0\)\) while a minimum of 1"),
        (np.ones((3, 2)), ValueError, "No column is left"),
        (np.eye(2) * 1j, ValueError, "Complex data not supported"),
        (pd.DataFrame({"a": [1j, 2j]}), ValueError, "Complex data not supported"),
        (scipy.sparse.eye_array(3, format="dok"), TypeError, "Sparse"),
        ({"a": [1, np.inf]}, ValueError, "'a' has inf in row 2"),
        ({"a": ["1", "-Infinity"]}, ValueError, "infinite"),
        (pd.DataFrame(np.eye(2), columns=["a", "a"]), ValueError, "'a'"),
        (np.broadcast_to(1.0, (2, 10**6)), ValueError, "limits"),
    ],
)
def test_malformed_tables(X, error, message):
    with pytest.raises(error, match=message):
        Schema.infer(X)


def test_malformed_rows_at_prediction():
    schema = Schema.infer(np.eye(3) * 2)
    with pytest.raises(ValueError, match=r"X has 1 features, but \w+ is expecting 3 features"):
        schema.read(np.ones((2, 1)))
    with pytest.raises(ValueError, match="'x2' has inf in row 1"):
        schema.read(np.array([[1, 2, np.inf]]))


def test_a_schema_is_saved(tmp_path):
    schema = Schema.infer({**TABLE, "day": ["13/01/2024", "14/01/2024"] * 2}, ignore=["ROOMS"])
    dubito.save(schema, tmp_path / "schema")
    assert dubito.load(tmp_path / "schema") == schema
    assert schema.dropped == {"rooms": "ignored"}


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the shared tables")
@pytest.mark.parametrize(
    ("name", "dropped"), [("ames", {"Order", "PID"}), ("titanic", {"name", "ticket"})]
)
def test_real_tables_read_as_pandas_reads_them(name, dropped):
    table, frame = read_table(SHARED / f"{name}.csv"), pd.read_csv(SHARED / f"{name}.csv")
    schema = Schema.infer(table)
    assert set(schema.dropped) == dropped
    expected = frame.select_dtypes("number").drop(columns=dropped, errors="ignore")
    numbers = pd.DataFrame(schema.read(table).numbers, columns=schema.number_sources)
    np.testing.assert_allclose(numbers[expected.columns], expected, rtol=1e-12)
