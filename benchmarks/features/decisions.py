"""Choosing experiments, optimising over a box, and agents."""

import warnings
from functools import cache

import numpy as np
import torch

from benchmarks.features import feature
from benchmarks.suites.decisions import botorch_search, our_search
from dubito import decisions, gp
from dubito.nn import MLP

warnings.simplefilter("ignore")


def candidates(rows, seed=0):
    return np.random.default_rng(seed).uniform(size=(rows, 6))


@cache
def process():
    x = candidates(100, 1)
    return gp.fit(x, np.sin(4 * x).sum(1) + 0.1 * np.random.default_rng(2).normal(size=100))


def suggestion(goal, acquisition):
    @feature(f"suggest 10, {acquisition}", (100, 20_000, 200_000), baseline="predicting the rows")
    def prepare(rows):
        posterior, x = process(), candidates(rows)
        return (
            lambda: decisions.suggest(posterior, x, 10, goal, acquisition=acquisition),
            lambda: posterior.predict(x).std,
        )

    return prepare


SUGGESTIONS = [
    *(suggestion("max", name) for name in ("confidence_bound", "expected_improvement", "thompson")),
    *(suggestion("learn", name) for name in ("bald", "variance")),
]


@feature("Optimizer, one round in 4 dimensions", (10, 30, 300), "points", peer="BoTorch")
def optimizer(points):
    from botorch.test_functions import StyblinskiTang

    function = StyblinskiTang(4)
    x = torch.from_numpy(10 * candidates(points)[:, :4] - 5)
    return lambda: our_search(function, x, 1, 0), lambda: botorch_search(function, x, 1, 0)


def bandit(strategy):
    @feature(f"BanditAgent, {strategy}", (20, 60, 600), "steps", baseline="the greedy agent")
    def prepare(steps):
        x = candidates(1000)
        table = decisions.TableBandit(x, x[:, :3].argmax(1))
        return (
            lambda: decisions.play(table, decisions.BanditAgent(table, strategy), steps),
            lambda: decisions.play(table, decisions.BanditAgent(table, "greedy"), steps),
        )

    return prepare


BANDITS = [bandit("thompson"), bandit("information_directed")]


def adam_steps(steps, width):
    network, x = MLP([width, 32, 2]), torch.randn(128, width)
    adam = torch.optim.Adam(network.parameters())
    for _ in range(steps):
        adam.zero_grad()
        network(x).square().mean().backward()
        adam.step()


@feature("BootstrappedAgent", (8, 80, 800), "steps", baseline="Adam on each of 10 networks")
def bootstrapped(steps):
    sea = decisions.DeepSea(8)
    return (
        lambda: decisions.play(sea, decisions.BootstrappedAgent(sea), steps // 8),
        lambda: adam_steps(10 * steps, 64),
    )


@feature("Curious", (24, 48, 480), "steps", baseline="the agent without it")
def curious(steps):
    def played(sea):
        return decisions.play(sea, decisions.BootstrappedAgent(sea), steps // 4)

    return lambda: played(decisions.Curious(decisions.DeepSea(4))), lambda: played(
        decisions.DeepSea(4)
    )
