"""Adam on a module's weights, ending at those that held-out rows favour."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import final

import torch
from torch import Tensor, nn

from dubito.core.data import Batch
from dubito.core.training import Adam, Step

# From a batch, a source of noise and the fraction of training done, to a value for each row.
Objective = Callable[[Batch, torch.Generator, float], Tensor]
Judge = Callable[[], Tensor]  # a score for each held-out row

_EARLY_CHECKS = (8, 16, 32, 64)  # steps: few rows are learned by heart before the first checkpoint
_PATIENCE = 5  # checkpoints in a row, each worse than the last, that end a run


def ascend(
    module: nn.Module,
    objective: Objective,
    steps: Callable[[Tensor], Iterable[Step]],
    rate: float,
    generator: torch.Generator,
    judge: Judge | None,
    may_stop: bool,
) -> None:
    """Raise the objective's mean. `steps` is given the flat weights, to watch for divergence."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        return
    theta = flattened(parameters)
    adam, grad = Adam(theta, theta.new_tensor(rate)), torch.empty_like(theta)
    record = None if judge is None else _Record(module, judge)
    module.train()
    for step in steps(theta):
        with torch.enable_grad():
            value = objective(step.batch, generator, step.fraction).mean()
        pieces = torch.autograd.grad(value, parameters, materialize_grads=True)
        torch.cat([piece.reshape(-1) for piece in pieces], out=grad)
        adam.climb(adam.clipped(grad, step), step)
        if record and (step.checkpoint or step.number in _EARLY_CHECKS):
            record.check(step.checkpoint)
            if may_stop and record.falls >= _PATIENCE:
                break
    module.eval()
    if record:
        module.load_state_dict(record.kept)


@final
class _Record:
    """Keeps the latest weights that are within a standard error of the best. The best alone would
    often be a lucky, unsettled point from the middle of the run."""

    def __init__(self, module: nn.Module, judge: Judge) -> None:
        self.module, self.judge = module, judge
        self.best, self.kept = judge(), copy.deepcopy(module.state_dict())
        self.last, self.falls = -math.inf, 0

    def check(self, counted: bool) -> None:
        self.module.eval()
        scores = self.judge()
        self.module.train()
        # Only the rows that gained count towards the error, or one ruined row would excuse itself.
        gains = (scores - self.best).double()
        error = (gains.clamp_min(0).square().mean() * 2 / len(gains)).sqrt()
        unscored = not self.best.isfinite().all()
        if gains.mean() >= -error or unscored:
            self.kept = copy.deepcopy(self.module.state_dict())
        if gains.mean() > 0 or unscored:
            self.best = scores
        if counted:
            mean = float(scores.mean())
            self.last, self.falls = mean, self.falls + 1 if mean < self.last else 0


def flattened(parameters: list[nn.Parameter]) -> Tensor:
    """One vector, of which the parameters become views."""
    theta = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
    nn.utils.vector_to_parameters(theta, parameters)
    return theta
