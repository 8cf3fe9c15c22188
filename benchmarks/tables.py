"""The tables, folds and peer models that the table benchmarks and the tuning harness share."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.model_selection import KFold

from benchmarks import data

REGRESSION = ("ames", "penguin-mass", "esol")
CLASSIFICATION = ("titanic", "adult-4000", "penguins", "digits", "breast-cancer")
# Never looked at while choosing the defaults.
UNSEEN_REGRESSION = ("diabetes", "engel", "grunfeld", "star98", "statecrime")
UNSEEN_CLASSIFICATION = ("iris", "wine-cultivar", "fair", "anes96", "modechoice")
LABELLED = (*CLASSIFICATION, *UNSEEN_CLASSIFICATION, "adult")
TEST_SHARE = 0.4


class Fold(NamedTuple):
    x_train: pd.DataFrame
    y_train: np.ndarray
    x_test: pd.DataFrame
    y_test: np.ndarray


def table(name):
    """A frame and its target. Labels are numbered from zero."""
    x, y = _read(name)
    known = np.asarray(pd.notna(y))
    x, y = pd.DataFrame(x)[known].reset_index(drop=True).rename(columns=str), np.asarray(y)[known]
    return x, np.unique(y, return_inverse=True)[1] if name in LABELLED else y.astype(float)


def _read(name):
    bundled = {
        "digits": datasets.load_digits,
        "breast-cancer": datasets.load_breast_cancer,
        "diabetes": datasets.load_diabetes,
        "iris": datasets.load_iris,
        "wine-cultivar": datasets.load_wine,
    }
    if name in bundled:
        return bundled[name](return_X_y=True)
    if name == "adult-4000":
        return tuple(part[:4000] for part in data.mixed_table("adult"))
    if name == "penguin-mass":
        x, species = data.mixed_table("penguins")
        return x.drop(columns="body_mass_g").assign(species=species), x["body_mass_g"]
    if name in data.TARGETS:
        return data.mixed_table(name)

    import statsmodels.api

    loaded = getattr(statsmodels.api.datasets, name).load_pandas()
    frame = loaded.data
    if name == "fair":
        return frame.drop(columns="affairs"), frame["affairs"] > 0
    if name == "star98":
        return loaded.exog, frame["NABOVE"] / (frame["NABOVE"] + frame["NBELOW"])
    target = {"anes96": "PID", "modechoice": "choice"}.get(name, loaded.endog_name)
    return frame.drop(columns=[target, "individual"], errors="ignore"), frame[target]


def _fold(x, y, train, test):
    return Fold(x.iloc[train], y[train], x.iloc[test], y[test])


def _shuffled(name):
    x, y = table(name)
    order = np.random.default_rng(0).permutation(len(y))
    return x, y, order, round(TEST_SHARE * len(y))


def test_folds(name):
    """The standard splits of a UCI set. Other tables have four folds over their 40% of test rows,
    or five over all rows if they had no part in tuning."""
    if name in data.UCI_SMALL + data.UCI_LARGE:
        return [Fold(*split) for split in data.uci_splits(name)]
    x, y, order, tested = _shuffled(name)
    unseen = name in UNSEEN_REGRESSION + UNSEEN_CLASSIFICATION
    parts = np.array_split(order, 5) if unseen else np.array_split(order[:tested], 4)
    return [_fold(x, y, np.setdiff1d(order, part), part) for part in parts]


def validation_folds(name):
    """Five folds inside the first split's training rows, or inside the 60% that is not tested.
    Large tables give only the first."""
    if name in data.UCI_SMALL + data.UCI_LARGE:
        x, y, _, _ = data.uci(name)
        x, rows = pd.DataFrame(x).rename(columns=str), np.arange(len(y))
    else:
        x, y, order, tested = _shuffled(name)
        rows = np.sort(order[tested:])
    splits = list(KFold(5, shuffle=True, random_state=0).split(rows))
    return [_fold(x, y, rows[a], rows[b]) for a, b in splits[: 1 if len(rows) > 4000 else 5]]


def peer(name, labels):
    """A function that fits a peer with its defaults, and gives a function from rows to a
    `Predictive`. Peers are spared the identifiers and free text that dubito drops."""
    from dubito import Predictive
    from dubito.tables.columns import Schema

    def fit(x, y):
        x = pd.DataFrame(x).rename(columns=str)
        kept = list(x.columns.drop(list(Schema.infer(x).dropped)))
        text = [column for column in kept if not pd.api.types.is_numeric_dtype(x[column])]

        def tidy(rows):
            return pd.DataFrame(rows).rename(columns=str)[kept].fillna(dict.fromkeys(text, "none"))

        with warnings.catch_warnings(action="ignore"):
            predict = _PEERS[name](tidy(x), y, text, labels)
        if labels:
            return lambda rows: Predictive.from_logits(np.log(predict(tidy(rows)) + 1e-15))
        return lambda rows: Predictive.from_gaussian(*predict(tidy(rows)))

    return fit


def _catboost(x, y, text, labels, loss="RMSEWithUncertainty"):
    import catboost
    import torch

    threads = torch.get_num_threads()
    options = {"cat_features": text, "verbose": False, "allow_writing_files": False}
    if labels:
        return catboost.CatBoostClassifier(thread_count=threads, **options).fit(x, y).predict_proba
    model = catboost.CatBoostRegressor(loss_function=loss, thread_count=threads, **options)
    model.fit(x, y)
    if loss == "RMSE":
        spread = np.std(y - model.predict(x))
        return lambda rows: (model.predict(rows), spread)
    return lambda rows: (lambda both: (both[:, 0], both[:, 1] ** 0.5))(model.predict(rows))


def encoder(x, text):
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer((one_hot, text), remainder=numbers).fit(x).transform


def _ngboost(x, y, text, labels):
    import ngboost

    encode = encoder(x, text)
    if labels:
        family = ngboost.distns.k_categorical(y.max() + 1)
        model = ngboost.NGBClassifier(Dist=family, verbose=False, random_state=0).fit(encode(x), y)
        return lambda rows: model.predict_proba(encode(rows))
    model = ngboost.NGBRegressor(verbose=False, random_state=0).fit(encode(x), y)
    return lambda rows: tuple(model.pred_dist(encode(rows)).params.values())


def _logistic(x, y, text, labels):
    from sklearn.linear_model import LogisticRegression

    encode = encoder(x, text)
    model = LogisticRegression(max_iter=1000).fit(encode(x), y)
    return lambda rows: model.predict_proba(encode(rows))


_PEERS = {
    "CatBoost": _catboost,
    "CatBoost, RMSE loss": lambda *arguments: _catboost(*arguments, loss="RMSE"),
    "NGBoost": _ngboost,
    "logistic regression": _logistic,
}
