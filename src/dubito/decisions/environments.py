"""Gymnasium's interface, two environments that test exploration, and the loop that plays them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, final

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import require_count
from dubito.core.inputs import as_tensor, check_finite

# The observation, the reward, whether it terminated, whether it was truncated, and `info`.
Outcome = tuple[Any, float, bool, bool, dict[str, Any]]


class Discrete(NamedTuple):
    n: int
    start: int = 0


class Box(NamedTuple):
    shape: tuple[int, ...]


class Agent(Protocol):
    def act(self, observation: Any) -> int: ...

    def observe(
        self, observation: Any, action: int, reward: float, following: Any, terminated: bool
    ) -> None: ...

    def begin_episode(self) -> None: ...


@final
class Spaces:
    """An environment's observations as flat vectors, and its actions as numbers from zero."""

    def __init__(self, environment: Any) -> None:
        actions = getattr(environment, "action_space", None)
        observations = getattr(environment, "observation_space", None)
        readable = _is_discrete(observations) or getattr(observations, "shape", None) is not None
        if not (_is_discrete(actions) and readable):
            raise TypeError(
                "The environment needs a Discrete `action_space`, and a Box or Discrete "
                f"`observation_space`; got {actions!r} and {observations!r}. Gymnasium's "
                "FlattenObservation wrapper turns other observations into a Box."
            )
        assert actions is not None and observations is not None
        self.actions, self.first_action = int(actions.n), int(actions.start)
        self._first_state = int(observations.start) if _is_discrete(observations) else None
        self.width = (
            int(observations.n) if _is_discrete(observations) else math.prod(observations.shape)
        )

    def vector(self, observation: Any) -> Tensor:
        values = as_tensor(observation, "observations").cpu()
        if self._first_state is not None:
            values = torch.arange(self.width) == values - self._first_state
        if values.numel() != self.width:
            raise ValueError(
                f"The observation has {values.numel()} values, but its space has {self.width}."
            )
        check_finite(values.reshape(1, -1), "observations")
        return values.flatten().to(torch.float32, copy=True)

    def number(self, action: int) -> int:
        if not 0 <= (number := int(action) - self.first_action) < self.actions:
            raise ValueError(f"The action {action!r} is not one of the space's {self.actions}.")
        return number


def _is_discrete(space: Any) -> bool:
    return hasattr(space, "n") and hasattr(space, "start")


def checked_reward(reward: Any) -> float:
    if not math.isfinite(value := float(reward)):
        raise ValueError(f"A reward must be a finite number, got {value}.")
    return value


def play(environment: Any, agent: Agent, episodes: int, seed: int = 0) -> np.ndarray:
    """Let an agent act and learn for some episodes, and give the total reward of each."""
    require_count("episodes", episodes)

    def rewards(first: bool) -> Iterator[float]:
        observation, _ = environment.reset(seed=seed if first else None)
        agent.begin_episode()
        terminated = truncated = False
        while not (terminated or truncated):
            action, kept = agent.act(observation), np.array(observation)  # its buffer may be reused
            observation, reward, terminated, truncated, _ = environment.step(action)
            agent.observe(kept, action, reward, observation, terminated)
            yield float(reward)

    return np.array([sum(rewards(episode == 0)) for episode in range(episodes)])


@final
class TableBandit:
    """A contextual bandit from rows of numbers. Each episode shows one row and takes one action.

    `rewards` is a table (rows, actions), or labels (rows,), for which naming the label earns one.
    The rows come in random order, each once before any comes again.
    """

    def __init__(self, x: Any, rewards: Any) -> None:
        self.x, table = as_tensor(x, "inputs").cpu().numpy(), as_tensor(rewards, "rewards").cpu()
        if table.ndim == 1:
            table = table[:, None] == table.unique()
        if table.ndim != 2 or len(table) != len(self.x) or not len(table):
            raise ValueError(
                f"Got {len(self.x)} rows of inputs, and rewards of shape {tuple(table.shape)}. "
                "Give a label, or a reward for each action, for each row."
            )
        self.rewards = table.double().numpy()
        self.observation_space, self.action_space = Box(self.x.shape[1:]), Discrete(table.shape[1])
        self._random, self._row = np.random.default_rng(0), 0
        self._waiting: list[int] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Show the next row. A seed starts a new order."""
        if seed is not None:
            self._random, self._waiting = np.random.default_rng(seed), []
        self._waiting = self._waiting or self._random.permutation(len(self.x)).tolist()
        self._row = self._waiting.pop()
        return self.x[self._row], {}

    def step(self, action: int) -> Outcome:
        """The action's reward, which ends the episode. `info["regret"]` is what it missed."""
        row = self.rewards[self._row]
        regret = float(row.max() - row[action])
        return self.x[self._row], float(row[action]), True, False, {"regret": regret}


@final
class DeepSea:
    """A diver sinks through a square grid, going left or right at each row (Osband et al. 2019).

    Going right costs 0.01 / size, and going right every time earns one. Which action means right
    differs from cell to cell, so random actions find the reward once in 2^size episodes.
    """

    def __init__(self, size: int = 10, seed: int = 0) -> None:
        require_count("size", size)
        self.size, self._right = size, np.random.default_rng(seed).integers(2, size=(size, size))
        self.observation_space, self.action_space = Box((size, size)), Discrete(2)
        self._row = self._column = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Go back to the top left."""
        self._row = self._column = 0
        return self._observation(), {}

    def step(self, action: int) -> Outcome:
        """Sink by one row. The episode ends at the bottom."""
        right = action == self._right[self._row, self._column]
        self._row, self._column = self._row + 1, max(0, self._column + (1 if right else -1))
        reward = (self._column == self.size) - 0.01 / self.size * right
        return self._observation(), float(reward), self._row == self.size, False, {}

    def _observation(self) -> np.ndarray:
        grid = np.zeros((self.size, self.size), np.float32)
        if self._row < self.size:
            grid[self._row, self._column] = 1
        return grid
