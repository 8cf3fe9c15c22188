import numpy as np

from dubito.cli.options import Learning
from dubito.cli.printing import say
from dubito.cli.training import divide
from dubito.tables.frames import as_frame


def test_columns_get_their_roles():
    table = {
        "x": ["1", "2", "3", "4"],
        "label": ["10", "2", "", "2"],
        "w": ["0,5", "2", "", "1"],
        "shop": ["North", "south", "", "north "],
        "day": ["13/01/1970", "02/01/1970", "", "01/02/1970"],
    }
    training = divide(as_frame(table), Learning(["Label"], weight="w", group="shop", time="day"))
    assert training.X.names == ("x", "day")
    assert training.y.column().to_pylist() == [10, 2, None, 2]
    present = training.targets.present
    assert training.by_row["sample_weight"][present].tolist() == [0.5, 2, 1]
    assert training.by_row["groups"][present].tolist() == [0, 1, 0]
    np.testing.assert_array_equal(training.by_row["times"][present] / 86_400, [12, 1, 31])


def test_labels_with_leading_zeros_stay_text():
    training = divide(as_frame({"x": ["1", "2"], "y": ["01", "02"]}), Learning(["y"]))
    assert training.y.column().to_pylist() == ["01", "02"]


def test_a_likelihood_for_numbers_means_regression():
    frame = as_frame({"x": ["1", "2"], "y": ["0", "1"]})
    assert divide(frame, Learning(["y"], likelihood="poisson")).task == "regression"


def test_text_cannot_command_the_terminal(capsys):
    say("\x1b[2J[red]")
    assert capsys.readouterr().out == "\\x1b[2J[red]\n"
