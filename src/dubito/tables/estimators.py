"""The scikit-learn estimators."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_is_fitted

from dubito.core.errors import check_level
from dubito.core.likelihood import Likelihood
from dubito.core.method import Method
from dubito.core.predictive import Predictive
from dubito.core.storage import saved
from dubito.tables.columns import Schema
from dubito.tables.fitted import FittedTable, threads
from dubito.tables.frames import Frame, as_column, as_columns, as_frame
from dubito.tables.relevance import Importance, importances
from dubito.tables.targets import encode_labels


class TableEstimator(BaseEstimator):
    """A Bayesian neural network on a table as it is: text, dates, gaps and identifiers included.

    Args:
        effort: "quick", "default" or "best": about 1/8, 1 and 6 times the usual work.
        method: None for the tuned default; "linear", "gp", or a method from `dubito.methods`,
            as an instance or by name.
        likelihood: None for Student-t noise or classes; or one from `dubito.likelihoods`, as an
            instance or by name.
        random_state: The same seed gives the same model, on any number of cores. None is zero.
        n_jobs: Cores to use; by default as many as PyTorch does, and -1 for all.
        progress: Whether to show a bar; by default only on a terminal or in a notebook.

    Attributes:
        target_names_: The name of each target.
        leaks_: The columns that all but equal a target.
        left_out_: How many training rows were left out, for having no target or no weight.
    """

    _task: ClassVar[str]

    def __init__(
        self,
        *,
        effort: str = "default",
        method: Method | str | None = None,
        likelihood: Likelihood | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.effort = effort
        self.method = method
        self.likelihood = likelihood
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.progress = progress

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, times: Any = None
    ) -> Self:
        """Fit to a pandas, Polars or Arrow table, or an array. Rows with no target are left out.

        Args:
            X: The columns to predict from.
            y: The target. The regressor takes several, as columns.
            sample_weight: How much each row matters. Small whole numbers are like repeated rows.
            groups: Where rows come in groups, sets and intervals are calibrated for new groups.
            times: Where rows come in time, they are calibrated on the latest rows.
        """
        by_row = {"sample_weight": sample_weight, "groups": groups, "times": times}
        frame, targets = as_frame(X), self._targets(y)
        return self._adopt(FittedTable.fit(frame, targets, self._task, self.get_params(), **by_row))

    def _adopt(self, fitted: FittedTable) -> Self:
        self.model_, self.target_names_ = fitted.model_, fitted.target_names_
        self.leaks_, self.left_out_ = fitted.leaks_, fitted.left_out_
        if fitted.classes_ is not None:
            self.classes_ = fitted.classes_
        return self

    def predict_distribution(self, X: Any) -> Predictive:
        """The whole predictive distribution: in the target's units, or over `classes_`."""
        return self._predictive(X, whole=True)

    def unfamiliar(self, X: Any) -> np.ndarray:
        """Whether each row is unlike the training rows. About 5% of familiar rows are flagged."""
        check_is_fitted(self)
        with threads(self.n_jobs):
            return self.model_.unfamiliar(X).numpy()

    def _predictive(self, X: Any, whole: bool = False) -> Predictive:
        check_is_fitted(self)
        with threads(self.n_jobs):
            return self.model_.predict(X, whole)

    def importance(self, X: Any, level: float = 0.9) -> list[Importance]:
        """How much each column matters on rows like X, with an interval; the largest first."""
        check_is_fitted(self)
        check_level("level", level)
        return importances(self.model_, self.schema_.read(X), level)

    @property
    def schema_(self) -> Schema:
        """How each column is read; see its `describe()`."""
        return self.model_.schema

    @property
    def n_features_in_(self) -> int:
        return len(self.schema_.names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not self.schema_.named:
            raise AttributeError("The training columns had no names.")
        return np.array(self.schema_.names, dtype=object)

    def _targets(self, y: Any) -> Frame:
        if y is None:
            raise ValueError("Fitting requires y to be passed, but the target y is None.")
        if self._task == "regression":
            return as_columns(y)
        column = as_column(y)
        if len(y.shape if hasattr(y, "shape") else np.asarray(y).shape) == 2:
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=3)
        return column

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.target_tags.multi_output = self._task == "regression"
        return tags

    def saved_state(self) -> dict[str, Any]:
        check_is_fitted(self)
        settings = self.get_params()
        if isinstance(self.random_state, np.random.RandomState):
            settings["random_state"] = None
        names = "model_", "target_names_", "leaks_", "classes_", "left_out_"
        return {"settings": settings} | {name: getattr(self, name, None) for name in names}

    @classmethod
    def from_saved_state(cls, **state: Any) -> Self:
        fitted = FittedTable(**state)
        return cls(**fitted.settings)._adopt(fitted)


@saved
class BayesianRegressor(RegressorMixin, TableEstimator):
    """Numbers from a table, with honest intervals. `TableEstimator` describes the settings."""

    _task = "regression"

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Each row's mean; with `return_std`, its standard deviation too, noise included."""
        predictive = self._predictive(X)
        mean = _array(predictive.mean)
        return (mean, _array(predictive.std)) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of each row's central interval."""
        check_level("level", level)
        with threads(self.n_jobs):
            lower, upper = self.predict_distribution(X).interval(level)
        return _array(lower), _array(upper)


@saved
class BayesianClassifier(ClassifierMixin, TableEstimator):
    """Classes from a table, with honest probabilities. `TableEstimator` describes the settings."""

    _task = "classification"

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, classes), the columns following `classes_`."""
        return _array(self._predictive(X).log_probs.double().softmax(-1))

    def predict_set(self, X: Any, level: float = 0.9) -> np.ndarray:
        """A mask (rows, classes) that holds the true class for about `level` of rows or more."""
        return self.predict_distribution(X).prediction_set(level).numpy()

    def encode_labels(self, y: Any) -> np.ndarray:
        """Labels as positions in `classes_`, which is how `dubito.metrics` takes them."""
        check_is_fitted(self)
        return encode_labels(y, self.classes_)


def _array(values: torch.Tensor) -> np.ndarray:
    return values.numpy().astype(np.float64)
