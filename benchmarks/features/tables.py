"""The estimators, the readers, the report, and each shell command in a fresh process."""

import atexit
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import dubito
from benchmarks import tables
from benchmarks.features import Command, feature

FITTED = (30, 300, 3_000)
ROWS = (1, 1_000, 10_000)
FILES = (100, 10_000, 100_000)
CATEGORIES = ["a", "b"]
FOLDER = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, FOLDER)


@cache
def table(rows, labels=False, seed=0):
    """Six numbers, one with gaps, and two columns of categories."""
    rng = np.random.default_rng(seed)
    x, codes = rng.normal(size=(rows, 6)).round(4), rng.integers(5, size=(2, rows))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + (codes[0] == 1) + 0.3 * rng.normal(size=rows)
    x[rng.random(rows) < 0.1, 5] = np.nan
    words = dict(zip(CATEGORIES, np.array([*"vwxyz"])[codes], strict=True))
    return pd.DataFrame(x).add_prefix("x").assign(**words), (y > 0.2).astype(int) if labels else y


def estimator(labels):
    return dubito.BayesianClassifier() if labels else dubito.BayesianRegressor()


@cache
def ours(labels=False, rows=300):
    return estimator(labels).fit(*table(rows, labels))


@cache
def catboost():
    from catboost import CatBoostClassifier

    options = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    return CatBoostClassifier(cat_features=CATEGORIES, **options).fit(*table(300, True))


@cache
def ngboost(labels=False):
    return tables.peer("NGBoost", labels)(*table(300, labels))


def fitting(name, labels):
    @feature(f"{name}.fit", FITTED, peer="NGBoost", interface="estimator")
    def prepare(rows):
        x, y = table(rows, labels)
        return lambda: estimator(labels).fit(x, y), lambda: tables.peer("NGBoost", labels)(x, y)

    return prepare


def predicting(name, labels):
    @feature(name, ROWS, peer="NGBoost", interface="estimator")
    def prepare(rows):
        (x, _), model, theirs = table(rows, seed=1), ours(labels), ngboost(labels)
        return lambda: getattr(model, name)(x), lambda: theirs(x)

    return prepare


FITS = [fitting("BayesianRegressor", False), fitting("BayesianClassifier", True)]
PREDICTIONS = [
    *(predicting(name, False) for name in ("predict", "predict_interval")),
    *(predicting(name, True) for name in ("predict_proba", "predict_set")),
]


@feature("unfamiliar", ROWS, peer="scikit-learn's isolation forest", interface="estimator")
def unfamiliar(rows):
    from sklearn.ensemble import IsolationForest

    (x, _), model = table(rows, seed=1), ours()
    forest = IsolationForest().fit(pd.get_dummies(table(300)[0]))
    names = forest.feature_names_in_
    return (
        lambda: model.unfamiliar(x),
        lambda: forest.predict(pd.get_dummies(x).reindex(columns=names, fill_value=False)),
    )


@feature("importance", (10, 500, 5_000), peer="scikit-learn's, of CatBoost", interface="estimator")
def importance(rows):
    from sklearn.inspection import permutation_importance

    (x, y), model, theirs = table(rows, True, 1), ours(True), catboost()
    return lambda: model.importance(x), lambda: permutation_importance(theirs, x, y)


@cache
def saved(rows=300):
    dubito.save(ours(rows=rows), path := FOLDER / f"{rows}.safetensors")
    return path


@feature("load", FITTED, "rows fitted", peer="unpickling NGBoost", interface="estimator")
def load(rows):
    import pickle

    from ngboost import NGBRegressor

    x, y = table(30)  # its size follows its trees, and not its rows
    data, path = pickle.dumps(NGBRegressor(verbose=False).fit(x[["x0", "x1"]], y)), saved(rows)
    return lambda: dubito.load(path), lambda: pickle.loads(data)


@cache
def file(rows, suffix=".csv"):
    (x, y), path = table(rows, seed=2), FOLDER / f"{rows}{suffix}"
    getattr(x.assign(y=y), {".xlsx": "to_excel"}.get(suffix, f"to_{suffix[1:]}"))(path, index=False)
    return path


def reading(suffix, sizes, theirs):
    @feature(f"read_table, {suffix}", sizes, peer="pandas")
    def prepare(rows):
        from dubito.tables import read_table

        path = file(rows, suffix)
        return lambda: read_table(path), lambda: theirs(path)

    return prepare


READERS = [
    reading(".csv", FILES, pd.read_csv),
    reading(".parquet", FILES, pd.read_parquet),
    reading(".xlsx", (100, 1_000, 10_000), pd.read_excel),
]


@feature("Schema.infer and read", FILES, baseline="scikit-learn's imputing, scaling and one-hot")
def schema(rows):
    from dubito.tables import Schema

    x = table(rows)[0]
    return lambda: Schema.infer(x).read(x), lambda: tables.encoder(x, CATEGORIES)(x)


@feature("report.render", (100, 1_000, 10_000), baseline="three Matplotlib scatters")
def report(rows):
    import io

    from matplotlib.figure import Figure

    (x, y), model = table(rows, seed=1), ours()

    def scatters():
        for _ in range(3):
            Figure().subplots().plot(x["x0"], y, ".")[0].figure.savefig(io.BytesIO(), format="svg")

    def page():
        return dubito.report.render(model.predict_distribution(x), y, target_name="y", columns=x)

    return page, scatters


def python(code, *arguments):
    return Command(sys.executable, "-c", code, *arguments)


def shell(*arguments, **environment):
    return Command(sys.executable, "-m", "dubito.cli", *arguments, **environment)


def cold(*arguments):
    """With nothing compiled yet."""

    def run():
        with tempfile.TemporaryDirectory() as empty:
            (command := shell(*arguments, NUMBA_CACHE_DIR=empty))()
        run.peak_gib = command.peak_gib

    return run


SCRIPT = "import sys, pandas; x = pandas.read_csv(sys.argv[1]); y = x.pop('y'); "
FIT = SCRIPT + (
    "import ngboost, pickle; x = pandas.get_dummies(x).fillna(0); "
    "pickle.dump(ngboost.NGBRegressor(verbose=False).fit(x, y), open(sys.argv[2], 'wb'))"
)
PREDICT = SCRIPT + (
    "import pickle; model = pickle.load(open(sys.argv[2], 'rb')); "
    "p = model.pred_dist(pandas.get_dummies(x).fillna(0)); "
    "pandas.DataFrame(dict(p.params, **dict(zip('lu', p.dist.interval(0.9))))).to_csv(sys.stdout)"
)


@cache
def their_pickle():
    python(FIT, file(300), path := FOLDER / "ngboost.pickle")()
    return path


def command(name, sizes, ours, theirs, **beside):
    """`ours` and `theirs` go from a table's path to a process."""

    @feature(name, sizes, interface="shell", **beside)
    def prepare(rows):
        saved()  # which also fills Numba's cache
        return ours(file(rows)), theirs(file(rows))

    return prepare


def fit(path):
    return "fit", path, "--target", "y", "--out", FOLDER / "fitted"


def their_fit(path):
    return python(FIT, path, FOLDER / "fitted.pickle")


def their_predict(path):
    return python(PREDICT, path, their_pickle())


def python_torch(_):
    return python("import torch")


def on_model(name, *more):
    return lambda path: shell(name, saved(), path, *more)


def compare(path):
    return shell("compare", path, "--target", "y", "--folds", 2, "--effort", "quick")


SCRIPTED, TORCH = {"peer": "an NGBoost script"}, {"baseline": "importing PyTorch"}
NEW, ONCE = (100, 2_000, 20_000), (300,)
COMMANDS = [
    command("fit", FITTED, lambda path: shell(*fit(path)), their_fit, **SCRIPTED),
    command("fit, empty Numba cache", ONCE, lambda p: cold(*fit(p)), their_fit, **SCRIPTED),
    command("predict", NEW, on_model("predict"), their_predict, **SCRIPTED),
    command(
        "predict, empty Numba cache",
        ONCE,
        lambda path: cold("predict", saved(), path),
        their_predict,
        **SCRIPTED,
    ),
    command("evaluate", NEW, on_model("evaluate"), python_torch, **TORCH),
    command(
        "evaluate --report",
        ONCE,
        on_model("evaluate", "--report", FOLDER / "report.html"),
        python_torch,
        **TORCH,
    ),
    command("importance", NEW, on_model("importance"), python_torch, **TORCH),
    command("suggest", NEW, on_model("suggest"), python_torch, **TORCH),
    command("compare, quick, 2 folds", FITTED, compare, python_torch, **TORCH),
    command(
        "demo", (442,), lambda _: shell("demo", "--out", FOLDER / "demo.png"), python_torch, **TORCH
    ),
]


@feature("import dubito", (1,), "process", baseline="an empty script", interface="shell")
def importing(_):
    return python("import dubito"), python("")


@feature("--help", (1,), "process", baseline="importing Typer", interface="shell")
def helping(_):
    return shell("--help"), python("import typer")
