"""A model's file, which is an estimator's, read and written without scikit-learn."""

from pathlib import Path

from dubito.files import load, save
from dubito.tables.fitted import FittedTable

_FEW_ROWS = 5_000  # which PyTorch predicts in less time than Numba takes to load


def save_model(model: FittedTable, path: Path) -> None:
    from dubito.tables.estimators import BayesianClassifier, BayesianRegressor

    kind = BayesianRegressor if model.classes_ is None else BayesianClassifier
    save(kind.from_saved_state(**vars(model)), path)


def load_model(path: Path, rows: int) -> FittedTable:
    """To predict that many rows."""
    model = load(path)
    if not hasattr(model, "model_"):
        raise ValueError(
            f"{path} holds a {type(model).__name__}, not a model of a table. "
            "Give a file from `dubito fit`, or a saved BayesianRegressor or BayesianClassifier."
        )
    return FittedTable(**model.saved_state(), compiled=rows > _FEW_ROWS)
