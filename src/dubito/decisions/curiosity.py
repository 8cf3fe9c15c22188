"""A reward for going where a model of the dynamics is unsure (Pathak et al. 2019)."""

from typing import Any, final

import torch
from torch import Tensor

from dubito.core.errors import check_positive
from dubito.decisions.environments import Outcome, Spaces
from dubito.decisions.experience import Experience, Fit

_FIRST_STEPS = 20


@final
class Curious:
    """An environment whose reward gains `weight` times the epistemic standard deviation of the next
    observation, as a share of the observations' spread. Noise that no data would remove earns
    nothing. `info["curiosity"]` is the bonus before weighting, and `info["reward"]` the reward
    without it. `fit` and `update_every` are as for `BanditAgent`.
    """

    def __init__(
        self,
        environment: Any,
        weight: float = 0.1,
        *,
        fit: Fit | None = None,
        update_every: int = 20,
        seed: int = 0,
    ) -> None:
        check_positive("weight", weight)
        self._spaces, self._weight = Spaces(environment), weight
        self.environment = environment
        self.observation_space = environment.observation_space
        self.action_space = environment.action_space
        self._experience = Experience(self._spaces, fit, update_every, _FIRST_STEPS, seed)
        self._present: Tensor | None = None
        self._mean, self._squares = torch.zeros(2, self._spaces.width, dtype=torch.float64)

    def bonus(self, observation: Any, action: int) -> float:
        """Near one for a step unlike any so far, and near zero for one that is well known."""
        return self._bonus(self._spaces.vector(observation), self._spaces.number(action))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Begin an episode of the environment. The model of the dynamics stays."""
        observation, info = self.environment.reset(seed=seed, options=options)
        self._present = self._spaces.vector(observation)
        return observation, info

    def step(self, action: int) -> Outcome:
        """The environment's step, with the bonus added to its reward."""
        if self._present is None:
            raise ValueError("Call `reset` before `step`.")
        number = self._spaces.number(action)
        observation, reward, terminated, truncated, info = self.environment.step(action)
        bonus, following = self._bonus(self._present, number), self._spaces.vector(observation)
        self._experience.add(self._present, number, following)
        offset = following - self._mean
        self._mean += offset / len(self._experience)
        self._squares += offset * (following - self._mean)
        self._present, info = following, {**info, "curiosity": bonus, "reward": reward}
        return observation, float(reward) + self._weight * bonus, terminated, truncated, info

    def _bonus(self, observation: Tensor, action: int) -> float:
        posterior, varied = self._experience.posterior, self._squares > 0
        if posterior is None or not varied.any():
            return 1.0
        predictive = posterior.predict(self._experience.inputs(observation, torch.tensor([action])))
        shares = predictive.epistemic.flatten().cpu() * len(self._experience) / self._squares
        return min(1.0, float(shares[varied].mean().sqrt()))
