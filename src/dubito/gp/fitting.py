"""`dubito.gp.fit`."""

import dataclasses
import math
from numbers import Real
from typing import Any

import torch

from dubito.core.checks import checked_device
from dubito.core.data import TensorData
from dubito.core.errors import check_kind, check_seed
from dubito.core.inputs import column_names, map_inputs, row_tensors
from dubito.core.likelihood import Likelihood
from dubito.core.randomness import fitting_state
from dubito.core.sources import as_data
from dubito.gp.dates import in_days
from dubito.gp.deep.kernel import NetworkSolver
from dubito.gp.kernels import Kernel, Matern
from dubito.gp.kernels.sample import as_points
from dubito.gp.posterior import Solver
from dubito.gp.problem import Problem
from dubito.gp.solvers.exact import Exact
from dubito.gp.solvers.full_scale import FullScale
from dubito.gp.solvers.sites import ExpectationPropagation
from dubito.gp.solvers.variational import Variational
from dubito.gp.targets import as_targets, row_variances, settle
from dubito.likelihoods import Bernoulli, Gaussian

EXACT_ROWS = 20_000
_PROPAGATION_ROWS = 1000


def fit(
    x: Any,
    y: Any,
    *,
    kernel: Kernel | None = None,
    likelihood: Likelihood | None = None,
    method: Solver | None = None,
    mean: float | None = None,
    noise_std: Any = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> Any:
    """Fit a Gaussian process, tuning its hyperparameters by the evidence.

    It gives a `GaussianProcess`, or for `BayesianDeepKernel` a mixture of them.

    Args:
        x: Inputs (rows,) or (rows, ...), on any scale. Dates count as days since 1970.
        y: Targets (rows,) or (rows, targets), on any scale.
        kernel: From `dubito.gp.kernels`; by default Matérn 5/2 with a length scale for each input.
        likelihood: From `dubito.likelihoods`; by default `Gaussian()`, or `Bernoulli()` for
            boolean targets.
        method: A solver, such as `gp.Exact()`; by default one chosen by likelihood and size.
        mean: The prior's constant mean; by default the targets' mean.
        noise_std: The known standard deviation of each row's Gaussian noise. New rows are
            predicted with its root mean square.
        seed: The same seed gives the same result. The global random state is not used.
        device: Where to compute; by default where x is.
        progress: Whether to show a bar; by default only on a terminal or in a notebook.
    """
    check_seed(seed)
    if mean is not None and not (isinstance(mean, Real) and math.isfinite(mean)):
        raise ValueError(f"mean must be a finite number, got {mean!r}.")
    data, columns = as_data((in_days(x), y)), column_names(x)
    assert isinstance(data, TensorData)
    x, y = data.whole.x, data.targets
    if likelihood is None:
        likelihood = Bernoulli() if y.dtype == torch.bool else Gaussian()
    kernel = Matern() if kernel is None else kernel
    check_kind("kernel", kernel, Kernel, "gp.kernels.Matern()")
    check_kind("likelihood", likelihood, Likelihood, "likelihoods.Gaussian()")
    if method is not None:
        check_kind("method", method, Solver, "gp.Exact()")
    place = checked_device(device) or next(row_tensors(x)).device

    with fitting_state(seed, place):
        if isinstance(method, NetworkSolver):
            x = map_inputs(lambda tensor: tensor.to(place, copy=True), x)
        elif isinstance(x, torch.Tensor) and x.numel():
            x = as_points(x, place).clone(memory_format=torch.contiguous_format)
        else:
            raise ValueError(
                "The inputs must be one array or tensor with at least one column. Only "
                "gp.DeepKernel takes a tuple or a mapping."
            )
        y = as_targets(y, likelihood, place)
        if (row_noise := row_variances(noise_std, y, likelihood)) is not None:
            assert isinstance(likelihood, Gaussian)
            if likelihood.std:
                raise ValueError("Give either noise_std or Gaussian(std=...), not both.")
            likelihood = dataclasses.replace(likelihood, std=float(row_noise.mean().sqrt()))
        likelihood, outputs, noise = settle(likelihood, y, mean)
        problem = Problem(
            x=x,
            y=y,
            kernel=kernel,
            likelihood=likelihood,
            outputs=outputs,
            noise=noise,
            row_noise=row_noise,
            columns=columns,
            seed=int(seed),
            progress=progress,
        )
        return (method or default_solver(problem)).fit(problem)


def default_solver(problem: Problem) -> Solver:
    if isinstance(problem.likelihood, Gaussian):
        return Exact() if problem.rows <= EXACT_ROWS else FullScale()
    binary = problem.likelihood.labels and problem.outputs == 1
    return (
        ExpectationPropagation() if binary and problem.rows <= _PROPAGATION_ROWS else Variational()
    )
