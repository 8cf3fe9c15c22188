"""The methods and likelihoods that the estimators and the shell know by name."""

import inspect
from types import ModuleType
from typing import Any

from dubito import likelihoods, methods
from dubito.core.errors import check_choice
from dubito.core.likelihood import Likelihood
from dubito.core.method import Method
from dubito.core.storage import saved

DEFAULT, LINEAR, GP = "default", "linear", "gp"


def _by_name(module: ModuleType, family: type) -> dict[str, Any]:
    kinds = (kind for kind in vars(module).values() if inspect.isclass(kind))
    return {
        kind.__name__.lower(): saved(kind)  # an estimator's file holds its settings
        for kind in kinds
        if issubclass(kind, family) and not inspect.isabstract(kind)
    }


_METHODS, _LIKELIHOODS = _by_name(methods, Method), _by_name(likelihoods, Likelihood)
METHOD_NAMES = (DEFAULT, LINEAR, GP, *sorted(_METHODS))


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def choose_method(method: Any) -> Method | str:
    """A method, or one of DEFAULT, LINEAR and GP."""
    if isinstance(method, Method):
        return method
    name = DEFAULT if method is None else _plain(str(method))
    check_choice("method", name, METHOD_NAMES)
    if name == "laplace":
        return methods.Laplace(start=methods.MAP())
    if name == "mcdropout":
        return methods.MCDropout(rate=0.1)
    return _METHODS[name]() if name in _METHODS else name


def named_likelihood(name: str) -> Likelihood:
    check_choice("likelihood", _plain(name), sorted(_LIKELIHOODS))
    return _LIKELIHOODS[_plain(name)]()


def choose_likelihood(likelihood: Any, labels: bool) -> Likelihood | None:
    if not isinstance(likelihood, Likelihood | None):
        likelihood = named_likelihood(str(likelihood))
    if isinstance(likelihood, likelihoods.Quantiles):
        raise ValueError("A table's model needs a density, which Quantiles lacks. Leave it out.")
    if likelihood is not None and likelihood.labels != labels:
        raise ValueError(
            f"The {type(likelihood).__name__} likelihood is not for "
            f"{'classes' if labels else 'numbers'}. Leave it out, or change the task."
        )
    return likelihood
