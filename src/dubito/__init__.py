"""Bayesian deep learning: models that can say "I'm not sure".

Names are imported on first use, so that `import dubito` and `dubito --help` are quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dubito import calibration as calibration
    from dubito import classical as classical
    from dubito import conformal as conformal
    from dubito import decisions as decisions
    from dubito import export as export
    from dubito import generative as generative
    from dubito import gp as gp
    from dubito import likelihoods as likelihoods
    from dubito import methods as methods
    from dubito import metrics as metrics
    from dubito import nn as nn
    from dubito import ood as ood
    from dubito import plots as plots
    from dubito import priors as priors
    from dubito import report as report
    from dubito.calibration import calibrate as calibrate
    from dubito.core.errors import UnavailableError as UnavailableError
    from dubito.core.evidence import log_bayes_factor as log_bayes_factor
    from dubito.core.evidence import model_probabilities as model_probabilities
    from dubito.core.posterior import Evidence as Evidence
    from dubito.core.posterior import Posterior as Posterior
    from dubito.core.predictive import Predictive as Predictive
    from dubito.core.storage import saved as saved
    from dubito.files import load as load
    from dubito.files import save as save
    from dubito.fitting import fit as fit
    from dubito.tables.estimators import BayesianClassifier as BayesianClassifier
    from dubito.tables.estimators import BayesianRegressor as BayesianRegressor

__version__ = "0.1.0"

_MODULES = (
    "calibration",
    "classical",
    "conformal",
    "decisions",
    "export",
    "generative",
    "gp",
    "likelihoods",
    "methods",
    "metrics",
    "nn",
    "ood",
    "plots",
    "priors",
    "report",
)
_HOMES = {
    "BayesianClassifier": "tables.estimators",
    "BayesianRegressor": "tables.estimators",
    "Evidence": "core.posterior",
    "Posterior": "core.posterior",
    "Predictive": "core.predictive",
    "UnavailableError": "core.errors",
    "calibrate": "calibration",
    "fit": "fitting",
    "load": "files",
    "log_bayes_factor": "core.evidence",
    "model_probabilities": "core.evidence",
    "save": "files",
    "saved": "core.storage",
}
__all__ = [*_MODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"dubito.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"dubito.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'dubito' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
