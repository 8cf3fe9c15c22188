"""All that an estimator learns and its file holds. The shell uses it without scikit-learn."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any, final

import numpy as np
import torch

from dubito.core.errors import check_choice
from dubito.core.predictive import Predictive
from dubito.tables.choices import choose_likelihood, choose_method
from dubito.tables.examples import read_examples
from dubito.tables.fitting import fit_model
from dubito.tables.frames import Frame
from dubito.tables.model import TableModel
from dubito.tables.recipe import EFFORTS
from dubito.tables.relevance import find_leaks


@final
@dataclass(frozen=True, eq=False)
class FittedTable:
    """The fields are named as an estimator's attributes, and as the entries of its file."""

    settings: dict[str, Any]  # the estimator's arguments
    model_: TableModel
    target_names_: tuple[str, ...]
    leaks_: tuple[str, ...]
    classes_: np.ndarray | None
    left_out_: int = 0
    compiled: bool = True  # whether predictions are worth loading the fused kernel for; not saved

    @classmethod
    def fit(
        cls, X: Frame, y: Frame, task: str, settings: dict[str, Any], **by_row: Any
    ) -> "FittedTable":
        """`by_row` are the sample weights, groups and times."""
        effort = settings.get("effort", "default")
        check_choice("effort", effort, EFFORTS)
        method = choose_method(settings.get("method"))
        likelihood = choose_likelihood(settings.get("likelihood"), task == "classification")
        seed = _seed(settings.get("random_state"))
        examples = read_examples(X, y, task, seed, **by_row)
        with threads(settings.get("n_jobs")):
            model = fit_model(examples, method, likelihood, effort, seed, settings.get("progress"))
        leaks = find_leaks(examples)
        return cls(settings, model, y.names, leaks, examples.classes, examples.left_out)

    def predict_distribution(self, X: Any) -> Predictive:
        with threads(self.settings.get("n_jobs")):
            return self.model_.predict(X, compiled=self.compiled)


def _seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if not isinstance(random_state, Integral | None):
        raise ValueError(f"random_state must be a whole number, got {random_state!r}.")
    return int(random_state or 0)


@contextmanager
def threads(n_jobs: int | None) -> Iterator[None]:
    """Give PyTorch that many cores for a while, counted as scikit-learn counts them."""
    if n_jobs is None:
        yield
        return
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a number of cores, or -1 for all; got {n_jobs!r}.")
    before, cores = torch.get_num_threads(), _cores()
    torch.set_num_threads(min(n_jobs, cores) if n_jobs > 0 else max(1, cores + 1 + n_jobs))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@cache
def _cores() -> int:
    from joblib import cpu_count  # which heeds a container's quota, and is slow to import

    return cpu_count()
