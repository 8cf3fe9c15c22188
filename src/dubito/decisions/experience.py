"""A posterior over what follows an observation and an action, kept up to date as they arrive."""

import contextlib
import math
from collections.abc import Callable
from typing import final

import torch
from torch import Tensor

from dubito import gp
from dubito.core.errors import UnavailableError, require_count
from dubito.core.posterior import Posterior
from dubito.decisions.environments import Spaces

Fit = Callable[[Tensor, Tensor], Posterior]

_GROWTH = 1.5  # of the rows, between fits from scratch
_TUNING_ROWS = 300
_EXACT_ROWS = 1500


@final
class Experience:
    """A row's inputs are the standardised observation, and then the action as a one-hot vector.

    The posterior is fitted afresh each time the rows have grown by half. In between it takes in
    every `every` rows by `update`, if it can.
    """

    def __init__(self, spaces: Spaces, fit: Fit | None, every: int, first: int, seed: int) -> None:
        require_count("update_every", every)
        self.posterior: Posterior | None = None
        self._spaces, self._fit, self._seed = spaces, fit or self._gaussian_process, seed
        self._every, self._first, self._next_fit, self._known = every, first, first, 0
        self._rows: list[tuple[Tensor, Tensor, Tensor]] = []
        self._center, self._scale = torch.zeros(spaces.width), torch.ones(spaces.width)

    def __len__(self) -> int:
        return len(self._rows)

    def inputs(self, observations: Tensor, actions: Tensor) -> Tensor:
        scaled = ((observations - self._center) / self._scale).clamp(-5, 5)
        chosen = torch.nn.functional.one_hot(actions, self._spaces.actions)
        return torch.cat([scaled.expand(len(actions), -1), chosen], 1)

    def add(self, observation: Tensor, action: int, target: Tensor) -> None:
        self._rows.append((observation, torch.tensor(action), target))
        if len(self) >= self._next_fit:
            observations, actions, targets = map(torch.stack, zip(*self._rows, strict=True))
            self._center, spread = observations.mean(0), observations.std(0, correction=0)
            self._scale = spread.where(spread > 1e-6 * self._center.abs() + 1e-30, 1.0)
            self.posterior = self._fit(self.inputs(observations, actions), targets)
            self._next_fit, self._known = math.ceil(_GROWTH * len(self)), len(self)
        elif self.posterior and len(self) - self._known >= self._every:
            news = self._rows[self._known :]
            observations, actions, targets = map(torch.stack, zip(*news, strict=True))
            with contextlib.suppress(UnavailableError):  # then they wait for the next fit
                self.posterior = self.posterior.update(
                    (self.inputs(observations, actions), targets)
                )
            self._known = len(self)

    def _gaussian_process(self, x: Tensor, y: Tensor) -> Posterior:
        """Few hyperparameters, since the rows that a policy chooses can mislead many."""
        # The first actions are spread evenly. Later ones are chosen for their rewards, and a prior
        # mean taken from those would make every untried action look as good.
        mean = float(y[: self._first].mean()) if y.ndim == 1 else None
        width, kernels = self._spaces.width, gp.kernels
        # A few rows with rare rewards look like pure noise, and such a model would never explore.
        fixed = ("lengthscale", "variance") if len(x) < _TUNING_ROWS else ()
        context = kernels.Matern(math.sqrt(width), fixed=fixed).on(*range(width))
        action = kernels.SquaredExponential(0.25, 1.0, fixed=("lengthscale", "variance"))
        return gp.fit(
            x,
            y,
            kernel=context * action.on(*range(width, x.shape[1])),
            method=gp.Exact(tuning_rows=500) if len(x) <= _EXACT_ROWS else gp.Collapsed(),
            mean=mean,
            seed=self._seed,
            progress=False,
        )
