"""A model's file, which is an estimator's, read and written without scikit-learn."""

from pathlib import Path

from dubito.core.storage import Unbuilt
from dubito.files import load_unbuilt, save
from dubito.tables.fitted import FittedTable
from dubito.tables.model import TableModel

_REGRESSOR, _CLASSIFIER = "BayesianRegressor", "BayesianClassifier"
_FEW_ROWS = 5_000  # which PyTorch predicts in less time than Numba takes to load


def save_model(model: FittedTable, path: Path) -> None:
    state = {name: value for name, value in vars(model).items() if name != "compiled"}
    save(Unbuilt(_REGRESSOR if model.classes_ is None else _CLASSIFIER, state), path)


def load_model(path: Path, rows: int) -> FittedTable:
    """To predict that many rows."""
    root = load_unbuilt(path, (_REGRESSOR, _CLASSIFIER))
    if not (isinstance(root, Unbuilt) and isinstance(root.state.get("model_"), TableModel)):
        raise ValueError(
            f"{path} holds a {type(root).__name__}, not a model of a table. "
            "Give a file from `dubito fit`, or a saved BayesianRegressor or BayesianClassifier."
        )
    return FittedTable(**root.state, compiled=rows > _FEW_ROWS)
