import numpy as np
import pandas as pd
import polars as pl
import pytest

from dubito.tables import as_frame, read_table
from dubito.tables.targets import encode_labels, read_numbers, read_target


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (["a", "b", "c"], "classification"),
        (["+", "-"], "classification"),
        ([True, False], "classification"),
        (["2", "4", "2"], "classification"),
        (list(range(10)) * 5, "classification"),
        ([3, 4, 5, 6, 7, 8] * 5, "regression"),
        (np.random.default_rng(0).poisson(2, 2000), "regression"),
        (["$1,200.50", "$3", "$7"], "regression"),
    ],
)
def test_the_task_follows_the_values(values, task):
    target = read_target(values)
    assert target.task == task
    assert target.present.all()


@pytest.mark.parametrize(
    "labels",
    [
        np.array([7, -1, 7], dtype=np.int8),
        np.array([2.0, 1.0, 2.0]),
        np.array([True, False, True]),
        np.array(["2", "10", "2"]),
        np.array(["two", "None", "two"], dtype=object),
    ],
)
def test_labels_keep_their_values_and_type(labels):
    for form in labels, pd.Series(labels, dtype=labels.dtype), labels[:, None]:
        target = read_target(form, "classification")
        np.testing.assert_array_equal(target.classes, np.unique(labels))
        np.testing.assert_array_equal(target.classes[target.values], labels)
    assert read_target(labels, "classification").classes.dtype == labels.dtype


def test_rows_without_a_target_are_counted():
    target = read_target(pl.Series("price", ["1,5", None, "NA", "2", "7"]))
    assert target.name == "price"
    assert target.present.tolist() == [True, False, False, True, True]
    assert target.values.tolist() == [1.5, 2, 7]
    assert read_target([1.0, np.nan, 0.0]).values.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("values", "task", "message"),
    [
        ([np.nan, np.nan], None, "is empty"),
        (["", "?"], None, "is empty"),
        ([], "regression", "is empty"),
        ([1, 2, np.inf], None, "infinite"),
        ([1, 2, np.inf], "classification", "infinite"),
        ([3, 3], None, "only one value, 3"),
        (["a", "A "], None, "only one class"),
        ([0.1, 0.2, 0.3], "classification", "continuous"),
        (["a", "b"], "regression", "'a' in row 1"),
        ([*range(30), ">50"], None, "'>50' in row 31"),
        ([f"n{n}" for n in range(1001)], None, "limit is 1,000 classes"),
        (np.eye(2), None, "1d array"),
        ([1, 2], "ranking", "task must be"),
    ],
)
def test_bad_targets(values, task, message):
    with pytest.raises(ValueError, match=message):
        read_target(values, task)


def test_a_few_words_among_numbers_are_named_and_left_out():
    with pytest.warns(UserWarning, match="also holds 'pending'"):
        target = read_target([*range(30), "Pending"])
    assert target.present.tolist() == [True] * 30 + [False]


@pytest.mark.parametrize(
    ("others", "in_a_frame", "in_a_file"),
    [
        (["ZA", "BW"], True, True),
        (["EMEA", "APAC"], True, True),
        (["Europe", "Asia"], True, False),
        (["M", "F"], True, False),
        (["YES", "NO"], False, False),
        (["0", "1"], False, False),
    ],
)
@pytest.mark.filterwarnings("ignore:.NA. in the target")
def test_when_na_is_a_label(tmp_path, others, in_a_frame, in_a_file):
    labels = [*others, "NA", ""] * 3
    (path := tmp_path / "t.csv").write_text("x,y\n" + "".join(f"1,{y}\n" for y in labels))
    file = as_frame(read_table(path)).select(["y"])
    for column, is_label in (pd.Series(labels), in_a_frame), (file, in_a_file):
        target = read_target(column, "classification")
        assert target.present.tolist() == [True, True, is_label, False] * 3
        assert encode_labels(column, target.classes)[target.present].tolist() == list(target.values)


def test_na_as_a_class_of_a_file_gets_a_note(tmp_path):
    (path := tmp_path / "t.csv").write_text("x,y\n1,AD\n2,CN\n3,NA\n")
    with pytest.warns(UserWarning, match="'NA' in the target 'y' is read as a class"):
        read_target(as_frame(read_table(path)).select(["y"]))


@pytest.mark.filterwarnings("ignore:.NA. in the target")
def test_two_spellings_of_an_accent_do_not_make_na_a_gap(tmp_path):
    text = "x,y\n1,EU\n2,NA\n3,R\u00e9union\n4,Re\u0301union\n"
    (path := tmp_path / "t.csv").write_text(text, encoding="utf-8")
    assert read_target(as_frame(read_table(path)).select(["y"])).present.all()


def test_test_labels_map_onto_the_classes():
    assert encode_labels([" CAT", "dog", "NA"], np.array(["cat", "dog"])).tolist() == [0, 1, -1]
    assert encode_labels(["2.0", "10"], np.array([2, 10])).tolist() == [0, 1]
    assert encode_labels([True, False], np.array(["no", "yes"])).tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"'eel' in row 2.*'cat', 'dog'"):
        encode_labels(["cat", "eel"], np.array(["cat", "dog"]))
    assert read_numbers(["3", "3"]).tolist() == [3, 3]
