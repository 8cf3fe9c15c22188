"""Contextual bandits: Thompson and information-directed sampling."""

from collections.abc import Callable
from typing import Any, Literal, final, get_args

import torch
from torch import Tensor

from dubito.core.errors import check_choice, check_nonnegative, check_share
from dubito.core.posterior import Posterior
from dubito.core.randomness import derive, stream
from dubito.decisions.environments import Spaces, checked_reward
from dubito.decisions.experience import Experience, Fit

Strategy = Literal["information_directed", "thompson", "greedy"]

_DRAWS = 128
_FIRST_PULLS = 3  # of each action, before any model is fitted


def information_directed(draws: Tensor) -> Tensor:
    """From draws (n, actions) of the mean rewards, the probabilities that minimise the squared
    expected regret over the information about the best action (Russo and Van Roy 2018).

    Information is the variance of an action's expected reward as the best action varies. The
    minimum mixes at most two actions.
    """
    draws = draws.double()
    (top, winners), means = draws.max(1), draws.mean(0)
    regret = top.mean() - means
    wins = torch.nn.functional.one_hot(winners, draws.shape[1]).double()
    sums, counts = wins.T @ (draws - means), wins.sum(0).clamp_min(1)
    information = (sums.square() / counts[:, None]).sum(0) / len(draws)
    probabilities = torch.zeros_like(means)
    if (winners == winners[0]).all():
        probabilities[winners[0]] = 1
        return probabilities
    # With a share q of action i and the rest of j, the ratio is (r + q dr)² / (v + q dv).
    dr, dv = regret[:, None] - regret, information[:, None] - information
    shares = (regret / dr - 2 * information / dv).nan_to_num(0.0).clamp(0, 1)
    ratios = (regret + shares * dr).square() / (information + shares * dv)
    first, second = divmod(int(ratios.nan_to_num(torch.inf).argmin()), len(means))
    probabilities[first] += shares[first, second]
    probabilities[second] += 1 - shares[first, second]
    return probabilities


@final
class BanditAgent:
    """Chooses each action for its immediate reward, and for what it would teach.

    Args:
        environment: Anything with Gymnasium's `observation_space` and a discrete `action_space`.
        strategy: "information_directed", "thompson", or "greedy", which does not explore.
        fit: From inputs (the standardised observation, then the action one-hot) and rewards, to
            any `Posterior`. By default a Gaussian process.
        update_every: So many rewards are taken in at a time.
        exploration: For Thompson sampling, a factor for each draw's distance from the mean. One is
            the exact rule, and the default for your own `fit`. The default model gets a third,
            since with exact draws it explores too much (Chapelle and Li 2011).
        epsilon: The share of actions that are random, whatever the strategy.
        seed: For the agent's own draws.
    """

    def __init__(
        self,
        environment: Any,
        strategy: Strategy = "information_directed",
        *,
        fit: Fit | None = None,
        update_every: int = 10,
        exploration: float | None = None,
        epsilon: float = 0.0,
        seed: int = 0,
    ) -> None:
        check_choice("strategy", strategy, get_args(Strategy))
        if exploration is None:
            exploration = 1 / 3 if fit is None else 1.0
        check_nonnegative("exploration", exploration)
        check_share("epsilon", epsilon)
        self._spaces = spaces = Spaces(environment)
        self._strategy, self._epsilon, self._seed = strategy, epsilon, seed
        self._exploration = exploration
        self._experience = Experience(
            spaces, fit, update_every, _FIRST_PULLS * spaces.actions, seed
        )
        self._generator, self._turns = stream(seed, "actions"), 0
        self._drawn: tuple[Posterior, Callable[[Tensor], Tensor]] | None = None

    def begin_episode(self) -> None:
        """Each step stands alone."""

    def act(self, observation: Any) -> int:
        """The action to take. Until each has been tried three times, they take turns."""
        context, actions = self._spaces.vector(observation), torch.arange(self._spaces.actions)
        posterior, self._turns = self._experience.posterior, self._turns + 1
        x = self._experience.inputs(context, actions)
        if posterior is None:
            choice = self._turns % len(actions)
        elif torch.rand((), generator=self._generator) < self._epsilon:
            choice = int(torch.randint(len(actions), (), generator=self._generator))
        elif self._strategy == "greedy":
            choice = int(posterior.predict(x).mean.argmax())
        elif self._strategy == "thompson":
            draws = self._draws(posterior, x)
            choice = int(
                draws.mean(0).lerp(draws[self._turns % _DRAWS], self._exploration).argmax()
            )
        else:
            probabilities = information_directed(self._draws(posterior, x))
            choice = int(probabilities.multinomial(1, generator=self._generator))
        return self._spaces.first_action + choice

    def observe(
        self,
        observation: Any,
        action: int,
        reward: float,
        following: Any = None,
        terminated: bool = True,
    ) -> None:
        """Learn from an action's reward. What follows it is ignored."""
        target = torch.tensor(checked_reward(reward), dtype=torch.float64)
        self._experience.add(self._spaces.vector(observation), self._spaces.number(action), target)

    def _draws(self, posterior: Posterior, x: Tensor) -> Tensor:
        """(draws, actions). A Gaussian process's functions are drawn once for each update."""
        seed = derive(self._seed, "functions", self._turns)
        if not hasattr(posterior, "functions"):
            return posterior.predict(x).sample_functions(_DRAWS, seed).reshape(_DRAWS, len(x)).cpu()
        if self._drawn is None or self._drawn[0] is not posterior:
            self._drawn = posterior, posterior.functions(_DRAWS, seed)
        return self._drawn[1](x).reshape(_DRAWS, len(x)).cpu()
