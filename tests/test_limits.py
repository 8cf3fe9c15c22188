"""The page of limits states the sizes that the code refuses."""

import pkgutil
import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs" / "limits.md"
CONSTANTS = {
    "Rows": "tables.frames:MAX_ROWS",
    "Columns": "tables.frames:MAX_COLUMNS",
    "Cells": "tables.frames:MAX_CELLS",
    "Rows times encoded inputs": "tables.networks:MAX_INPUT_VALUES",
    "Classes": "tables.targets:MAX_CLASSES",
    "Entries of `FullCovariance`": "methods.variational.full:_MOST_ENTRIES",
    "Features of a one-pass Gaussian head": "nn.heads.spread:MOST_FEATURES",
    "Directions times weights in `Subspace`": "methods.sampling.subspace:_MOST_VALUES",
    "Particles times weights in `Annealing`": "methods.sampling.evidence:_MOST_VALUES",
    "Draws times weights in `priors.predictive`": "priors.checks:_MOST_VALUES",
    "Features for `ood.Mahalanobis`": "ood.distances:_WIDEST",
    "Rows for `ConjugateGradients`": "gp.solvers.iterative:_MOST_ROWS",
    "Rows for `BayesianDeepKernel`": "gp.deep.bayesian:_MOST_ROWS",
    "Inputs for `KISS`": "gp.solvers.operators:_MOST_AXES",
    "Inducing points or random features": "gp.solvers.bases:MOST_FEATURES",
    "Classes of a process": "gp.targets:_MOST_CLASSES",
    "Values in an infinite network's matrix, on a CPU": "gp.infinite.kernels:_MOST_VALUES",
    "Rows times weights for `MonteCarlo`'s tangent kernel": (
        "gp.infinite.monte_carlo:_MOST_GRADIENT_VALUES"
    ),
    "Symbols of a hidden Markov model": "classical.emissions:MOST_SYMBOLS",
    "States of one season": "classical.parts:MOST_STATES",
    "Labels of a CRF": "classical.crf:MOST_LABELS",
    "Table entries for exact inference on a factor graph": "classical.propagation:MOST_ENTRIES",
    "Inputs of `BayesianLinearRegression`": "classical.regression:MOST_INPUTS",
    "Units summed for an exact `log_partition`": "generative.partition:MOST_ENUMERATED",
    "Columns for exact score matching": "generative.energy:_MOST_EXACT",
}
RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹"
ROWS = re.findall(
    rf"^\| (.+?) \| ([0-9,]+)([{RAISED}]*) \|", PAGE.read_text(encoding="utf-8"), re.MULTILINE
)


def test_the_page_has_every_limit():
    assert [what for what, *_ in ROWS] == list(CONSTANTS)


@pytest.mark.parametrize(("what", "base", "power"), ROWS, ids=[row[0] for row in ROWS])
def test_a_stated_limit_is_the_codes(what, base, power):
    exponent = int(power.translate(str.maketrans(RAISED, "0123456789")) or 1)
    stated = int(base.replace(",", "")) ** exponent
    assert stated == pkgutil.resolve_name(f"dubito.{CONSTANTS[what]}")
