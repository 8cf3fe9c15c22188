"""What every classical model shares: scikit-learn's protocol, seeds and saved files."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from dubito.core.inputs import check_columns, column_names


class Estimator(BaseEstimator):
    """Subclasses are dataclasses of settings. What `fit` finds ends in an underscore."""

    def _require_fit(self, name: str, otherwise: str = "") -> None:
        if not hasattr(self, name):
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted. Call `fit` first{otherwise}."
            )

    def _keep_columns(self, x: Any) -> None:
        self.columns_ = list(column_names(x[0] if isinstance(x, list | tuple) else x))

    def _check_columns(self, x: Any) -> None:
        """Of a data frame, or a list of them."""
        for part in x if isinstance(x, list | tuple) and x and column_names(x[0]) else [x]:
            check_columns(part, getattr(self, "columns_", ()))

    def saved_state(self) -> dict[str, Any]:
        settings = self.get_params(deep=False)
        if not isinstance(settings.get("random_state"), Integral | None):
            settings["random_state"] = None  # A generator's state is of no use after the fit.
        fitted = {name: value for name, value in vars(self).items() if name.endswith("_")}
        return {"settings": settings, "fitted": fitted}

    @classmethod
    def from_saved_state(cls, settings: dict[str, Any], fitted: dict[str, Any]) -> Self:
        model = cls(**settings)
        for name, value in fitted.items():
            if name.endswith("_") and not name.startswith("_"):
                setattr(model, name, value)
        if fitted:
            model._check_fitted()
        return model

    def _check_fitted(self) -> None:
        """Refuse values from a file that disagree in shape: compiled loops check no indices."""


def generator(random_state: Any) -> np.random.Generator:
    """NumPy's global state is never read: None draws a fresh seed."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    return np.random.default_rng(random_state)
