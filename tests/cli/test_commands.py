import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from dubito import load, save
from dubito.cli import predicting


def test_help_does_not_import_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "dubito.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in result.stdout
    assert "typer" in result.stderr
    assert "torch" not in result.stderr


def test_a_short_prediction_loads_only_what_it_needs(regressor, new):
    command = [sys.executable, "-X", "importtime", "-m", "dubito.cli", "predict", regressor[0], new]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(result.stdout.splitlines()) == 201
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "torch" in loaded
    assert not loaded & {"sklearn", "numba", "scipy", "matplotlib"}


def test_another_kind_of_model_is_named(dubito, new, tmp_path):
    save([1, 2], tmp_path / "list")
    assert "holds a list, not a model of a table" in dubito("predict", tmp_path / "list", new).error


def test_fit_says_how_it_read_the_table(regressor, classifier):
    for line in [
        "Task: regression of 'price', since it holds",
        "Rows: 119, after leaving out 1 row with no target.",
        "numbers: area",
        "categories: [bold]town (2)",
        "identifier: id",
        "constant: same",
        "ignored: size",
    ]:
        assert line in regressor[1]
    assert "Warning" not in regressor[1]
    assert "Classes: '=large', 'small'." in classifier[1]


def test_predict_numbers_as_the_saved_estimator_does(dubito, regressor, new, monkeypatch):
    monkeypatch.setattr(predicting, "_BLOCK_CELLS", 300)
    rows = dubito("predict", regressor[0], new, "--keep", "ID", "--level", 0.5).rows
    assert [row.pop("id") for row in rows] == [f"{row:04}" for row in range(200)]
    output = pd.DataFrame(rows).drop(columns="unfamiliar").astype(float)
    model, frame = load(regressor[0]), pd.read_csv(new)
    np.testing.assert_allclose(output["prediction"], model.predict(frame), rtol=1e-5)
    np.testing.assert_allclose(
        output[["lower", "upper"]].T, model.predict_interval(frame, level=0.5), rtol=1e-4
    )
    np.testing.assert_allclose(
        np.hypot(output["epistemic_std"], output["aleatoric_std"]), output["std"], rtol=1e-5
    )


def test_predict_classes(dubito, classifier, new, tmp_path):
    assert dubito("predict", classifier[0], new, "--out", tmp_path / "p.csv").status == 0
    output, frame = pd.read_csv(tmp_path / "p.csv"), pd.read_csv(new)
    assert set(output["prediction"]) == {"'=large", "small"}
    assert ((output["prediction"] == "small") == (frame["area"] <= 80)).mean() > 0.9
    probabilities = output[["p_=large", "p_small"]]
    np.testing.assert_allclose(probabilities, load(classifier[0]).predict_proba(frame), atol=1e-6)
    np.testing.assert_allclose(probabilities.max(axis=1), output["probability"])
    masks = load(classifier[0]).predict_set(frame)
    spellings = {(1, 0): "'=large", (0, 1): "small", (1, 1): "'=large|small"}
    assert output["set"].tolist() == [spellings[tuple(mask)] for mask in masks]


def test_a_messy_file_gives_the_same_predictions(dubito, regressor, new, tmp_path):
    frame = pd.read_csv(new)[["[bold]town", "area"]].rename(columns=str.upper)
    frame["[BOLD]TOWN"] = frame["[BOLD]TOWN"].str.lower() + " "
    text = "Flats, new\n\n" + frame.to_csv(sep=";", decimal=",", index=False)
    (messy := tmp_path / "messy.csv").write_text(text, encoding="utf-16")
    result = dubito("predict", regressor[0], messy, "--encoding", "utf-16")
    assert len(result.rows) == 200
    assert result == dubito("predict", regressor[0], new)


def test_evaluate_agrees_with_the_predictions(dubito, regressor, classifier, new):
    scores = json.loads(dubito("evaluate", regressor[0], new, "--json").out)
    output = (
        pd.DataFrame(dubito("predict", regressor[0], new).rows)
        .drop(columns="unfamiliar")
        .astype(float)[1:]
    )
    price = pd.read_csv(new)["price"][1:]
    assert (scores["rows"], scores["left_out"]) == (199, 1)
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((output["prediction"] - price) ** 2)))
    assert scores["coverage"] == price.between(output["lower"], output["upper"]).mean()
    assert scores["rmse"] < 7500
    assert scores["coverage"] > 0.8
    assert "inside their 90% interval" in dubito("evaluate", regressor[0], new).out
    assert json.loads(dubito("evaluate", classifier[0], new, "--json").out)["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.csv --target price", "absent.csv does not exist"),
        ("fit {train} --target prize", "Did you mean 'price'"),
        ("fit {train} --target p", "Did you mean 'price'"),
        ("fit {train} --target same", "only one value"),
        ("fit {train} --target price --ignore price", "named twice"),
        ("fit {train} --target price --target price", "named twice"),
        ("fit {train} --target id --task classification", "Check --target"),
        ("fit {train} --target size --task regression", "where a number is expected"),
        ("fit {train} --target area --weight price", "'price' has '' in row 1"),
        ("fit {train} --target price --method magic", "'magic'"),
        ("fit {train} --target price --likelihood magic", "'magic'"),
        ("fit {train} --target price --out {train}", "also an input"),
        ("fit {train} --target price --out absent/model", "Cannot write"),
        ("fit {train} --target price --out .", "not a regular file"),
        ("predict {train} {train}", "not a saved dubito model"),
        ("predict absent {train}", "no file absent"),
        ("predict {model} {train} --out {model}", "also an input"),
        ("predict {model} {train} --out p.xlsx", "workbook"),
        ("predict {model} {train} --keep street", "no column 'street'"),
        ("predict {model} short.csv --out old.csv", "no column '[bold]town'"),
        ("evaluate {model} short.csv", "no column 'price'"),
        ("demo --out old.csv", ".png"),
    ],
)
def test_bad_input_gets_one_message(
    dubito, regressor, train, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.csv").write_text("area\n50\n")
    (tmp_path / "old.csv").write_text("old")
    result = dubito(*(word.format(train=train, model=regressor[0]) for word in command.split()))
    assert result.status == 1
    assert result.error.startswith("Error: ")
    assert result.error.count("\n") == 1
    assert message in result.error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["old.csv", "short.csv"]
    assert (tmp_path / "old.csv").read_text() == "old"


def test_a_level_must_be_a_share(dubito, regressor, new):
    result = dubito("predict", regressor[0], new, "--level", 90)
    assert result.status == 2
    assert "between 0 and 1" in result.error


def test_a_bad_cell_in_a_late_block_stops_all_output(dubito, regressor, new, tmp_path, monkeypatch):
    monkeypatch.setattr(predicting, "_BLOCK_CELLS", 300)
    (tmp_path / "t.csv").write_text(new.read_text() + "9,big,Bern,1,,\n")
    result = dubito("predict", regressor[0], tmp_path / "t.csv")
    assert (result.status, result.out) == (1, "")
    assert "'big' in row 201" in result.error


def test_an_interrupted_run_leaves_the_output(dubito, regressor, new, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(predicting, "_number_columns", interrupt)
    (tmp_path / "p.csv").write_text("old")
    assert dubito("predict", regressor[0], new, "--out", tmp_path / "p.csv").status == 130
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_several_targets_and_a_leak(dubito, train, tmp_path):
    frame = pd.read_csv(train).assign(tax=lambda flats: flats["price"] / 10)
    frame.to_csv(table := tmp_path / "t.csv", index=False)
    model = tmp_path / "m.safetensors"
    targets = "--target", "price", "--target", "area"
    result = dubito("fit", table, *targets, "--effort", "quick", "--out", model)
    assert "'tax' all but equals the target" in result.out
    output = (
        pd.DataFrame(dubito("predict", model, table).rows).drop(columns="unfamiliar").astype(float)
    )
    result = dubito("evaluate", model, table, "--json", "--report", page := tmp_path / "r.html")
    scores = json.loads(result.out)["targets"]
    assert page.read_text("utf-8").count("<h2>Useful, ") == 2
    for name in "price", "area":
        errors = (output[f"{name}_prediction"] - frame[name])[1:]
        assert scores[name]["mae"] == pytest.approx(errors.abs().mean(), rel=1e-3)
        assert scores[name]["rmse"] < 0.5 * frame[name].std()


def test_compare_puts_a_method_beside_the_linear_baseline(dubito, train):
    options = "--target", "price", "--method", "default", "--folds", 2, "--effort", "quick"
    result = json.loads(dubito("compare", train, *options, "--group", "id", "--json").out)
    assert {row["method"] for row in result["methods"]} == {"default", "linear"}
    assert all(3000 < row["rmse"] < 10_000 for row in result["methods"])
    options = "--target", "size", "--method", "linear", "--folds", 2, "--effort", "quick"
    assert "error_rate" in dubito("compare", train, *options, "--time", "id").out


def test_demo(dubito, tmp_path):
    result = dubito("demo", "--effort", "quick", "--out", tmp_path / "demo.png")
    scores = {line.split()[0]: line.split()[1] for line in result.out.splitlines()}
    assert float(scores["rmse"]) < 65
    assert 0.8 < float(scores["coverage"]) < 0.98
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_likelihood_is_checked_before_it_chooses_the_task(dubito, train, tmp_path):
    fit = "fit", train, "--target", "size", "--effort", "quick", "--out", tmp_path / "model"
    assert "likelihood must be one of" in dubito(*fit, "--likelihood", "nope").error
    assert "Task: classification" in dubito(*fit, "--likelihood", "bernoulli").out
