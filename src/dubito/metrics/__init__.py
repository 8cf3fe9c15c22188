"""How good predictions are, and how honest their uncertainty is.

A metric takes `(predictive, y)` and gives a float: the mean over all targets, each output, pixel
or token counting once. Ignored labels are left out.
"""

from dubito.metrics.honesty import Reliability, calibration_error, ece, pit, reliability
from dubito.metrics.ranking import RiskCoverage, aurc, auroc, fpr_at_95, risk_coverage
from dubito.metrics.scores import (
    accuracy,
    brier,
    coverage,
    crps,
    interval_score,
    nll,
    rmse,
    width,
)
from dubito.metrics.tally import Accumulator, Estimate, bootstrap

__all__ = [
    "Accumulator",
    "Estimate",
    "Reliability",
    "RiskCoverage",
    "accuracy",
    "aurc",
    "auroc",
    "bootstrap",
    "brier",
    "calibration_error",
    "coverage",
    "crps",
    "ece",
    "fpr_at_95",
    "interval_score",
    "nll",
    "pit",
    "reliability",
    "risk_coverage",
    "rmse",
    "width",
]
