"""SciPy's L-BFGS, on a differentiable function of a tensor."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from dubito.core.progress import progress_bar
from dubito.gp.factors import SingularError, one_scipy_thread
from dubito.gp.problem import Problem

_REACH = 12.0  # how far a logarithm may move


def maximize(
    objective: Callable[[Tensor], Tensor],
    start: Tensor,
    problem: Problem,
    iterations: int = 200,
    tolerance: float = 2e-4,
) -> Tensor:
    """Climb by L-BFGS until steps gain under `tolerance` nats. It gives the best point seen."""
    if not len(start):
        return start
    first: list[float] = []  # the value at the start, and the unit of the loss
    best: tuple[float, Tensor] = (-math.inf, start)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        """The first step is the gradient itself, so the unit keeps that at most of length one."""
        nonlocal best
        vector = start.new_tensor(values).requires_grad_()
        try:
            with torch.enable_grad():
                result = objective(vector)
                grad = torch.autograd.grad(result, vector)[0].cpu().numpy()
            value = float(result.detach())
        except SingularError:
            value = math.nan
        if not (math.isfinite(value) and np.isfinite(grad).all()):
            return 1.0, np.zeros_like(values)  # worse than the start, so the search steps back
        first[:] = first or [value, max(problem.rows, float(np.linalg.norm(grad)))]
        if value > best[0]:
            best = (value, vector.detach())
        return (first[0] - value) / first[1], -grad / first[1]

    def after_step(_: np.ndarray) -> None:
        advance(1)
        heights.append(best[0])
        if len(heights) > 2 and heights[-1] - heights[-3] < 2 * tolerance:
            raise StopIteration

    origin = start.cpu().numpy()
    heights: list[float] = []
    with (
        one_scipy_thread(),
        progress_bar("Hyperparameters", iterations, problem.progress) as advance,
    ):
        optimize.minimize(
            loss,
            origin,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(origin - _REACH, origin + _REACH),
            callback=after_step,
            options={"maxiter": iterations, "ftol": 0, "gtol": 0, "maxcor": 30, "maxls": 10},
        )
    return best[1]
