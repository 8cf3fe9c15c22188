"""Deep exploration by an ensemble of Q-networks with random priors (Osband et al. 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.data import Batch
from dubito.core.dense import dense_outputs
from dubito.core.errors import check_nonnegative, check_positive, check_share, require_count
from dubito.core.network import Network
from dubito.core.randomness import stream
from dubito.core.training import Adam, Step
from dubito.decisions.environments import Spaces, checked_reward
from dubito.nn import MLP

_TARGET_SHARE = 0.2  # of the way to the trained networks that their targets move at each step


@dataclass(frozen=True)
class _SteadyStep(Step):
    """Learning never ends, so the rate has no schedule."""

    @property
    def rate(self) -> float:
        return 1.0


@final
class BootstrappedAgent:
    """Each member's values are a trained network plus a fixed random one, and each learns from its
    own random half of the steps. One member acts for a whole episode, so where the members still
    disagree, the agent follows one guess far enough to test it.

    Args:
        environment: Anything with Gymnasium's `observation_space` and a discrete `action_space`.
            Observations should be of about unit size.
        members: How many networks.
        hidden: The widths of their hidden layers.
        prior_scale: The random networks' spread, which should be about as large as a return can be.
        discount: What a reward one step later is worth.
        learning_rate: Adam's, which stays level.
        batch_size: Steps replayed after each new one.
        memory: How many of the latest steps are kept for replay.
        epsilon: The share of actions that are random. With one member and no prior, that is
            ordinary deep Q-learning.
        seed: For the networks and the agent's own draws.
    """

    def __init__(
        self,
        environment: Any,
        *,
        members: int = 10,
        hidden: Sequence[int] = (32,),
        prior_scale: float = 1.0,
        discount: float = 0.99,
        learning_rate: float = 3e-3,
        batch_size: int = 128,
        memory: int = 20_000,
        epsilon: float = 0.0,
        seed: int = 0,
    ) -> None:
        for name, count in {"members": members, "batch_size": batch_size, "memory": memory}.items():
            require_count(name, count)
        check_positive("learning_rate", learning_rate)
        check_nonnegative("prior_scale", prior_scale)
        check_share("discount", discount)
        check_share("epsilon", epsilon)
        self._spaces = spaces = Spaces(environment)
        self._discount, self._epsilon, self._batch_size = discount, epsilon, batch_size
        self._generator, self._prior_scale = stream(seed, "agent"), prior_scale
        example = torch.zeros(2, spaces.width)
        network = Network(MLP([spaces.width, *hidden, spaces.actions]).float(), example=example)
        self._layers = network.dense_layers(example) or []
        # Scaled for inputs of length one, so that a one-hot state has a prior of its own.
        std = torch.zeros(network.size)
        for number, weight in enumerate(w for w in network.layout if w.role == "matrix"):
            std[weight.span] = (2 / weight.fan_in) ** 0.5 if number else 1.0
        self._priors, theta = std * torch.randn(2, members, network.size, generator=self._generator)
        self._adam = Adam(theta / spaces.width**0.25, torch.tensor(learning_rate))
        self._targets = self._adam.theta.clone()
        # Observations, then next ones; their prior values; and the rest of each step.
        self._observations = torch.empty(2, memory, spaces.width)
        self._prior_values = torch.empty(2, members, memory, spaces.actions)
        self._actions = torch.empty(memory, dtype=torch.long)
        self._rewards, self._discounts = torch.empty(2, memory)
        self._masks = torch.empty(members, memory)
        self._steps = self._member = 0

    def values(self, observation: Any) -> Tensor:
        """Each member's value of each action, (members, actions)."""
        x = self._spaces.vector(observation)[None]
        return (dense_outputs(self._layers, self._adam.theta, x) + self._prior(x))[:, 0]

    def begin_episode(self) -> None:
        """Choose the member that acts."""
        self._member = self._random(len(self._priors))

    def act(self, observation: Any) -> int:
        """The action that the acting member values most."""
        if torch.rand((), generator=self._generator) < self._epsilon:
            return self._spaces.first_action + self._random(self._spaces.actions)
        return self._spaces.first_action + int(self.values(observation)[self._member].argmax())

    def observe(
        self, observation: Any, action: int, reward: float, following: Any, terminated: bool
    ) -> None:
        """Remember a step, and take one step of learning."""
        pair = torch.stack([self._spaces.vector(observation), self._spaces.vector(following)])
        slot, members = self._steps % len(self._actions), len(self._priors)
        self._actions[slot], self._rewards[slot] = (
            self._spaces.number(action),
            checked_reward(reward),
        )
        self._observations[:, slot] = pair
        self._prior_values[:, :, slot] = self._prior(pair).movedim(1, 0)
        self._discounts[slot] = 0.0 if terminated else self._discount
        self._masks[:, slot] = torch.rand(members, generator=self._generator) < max(
            0.5, 1 / members
        )
        self._steps += 1
        self._learn()

    def _learn(self) -> None:
        kept = min(self._steps, len(self._actions))
        rows = torch.randint(kept, (self._batch_size,), generator=self._generator)
        (x, following), priors = self._observations[:, rows], self._prior_values[:, :, rows]
        ahead = (dense_outputs(self._layers, self._targets, following) + priors[1]).amax(2)
        targets = self._rewards[rows] + self._discounts[rows] * ahead
        with torch.enable_grad():
            leaf = self._adam.theta.detach().requires_grad_()
            values = dense_outputs(self._layers, leaf, x) + priors[0]
            errors = values[:, torch.arange(len(rows)), self._actions[rows]] - targets
            grad = torch.autograd.grad(-(self._masks[:, rows] * errors.square()).sum(), leaf)[0]
        self._adam.climb(grad, _SteadyStep(Batch(x, targets.T), self._steps, self._steps, False))
        self._targets.lerp_(self._adam.theta, _TARGET_SHARE)

    def _prior(self, x: Tensor) -> Tensor:
        return self._prior_scale * dense_outputs(self._layers, self._priors, x)

    def _random(self, choices: int) -> int:
        return int(torch.randint(choices, (), generator=self._generator))
