import itertools

import numpy as np
import pytest
import torch
from scipy import stats

import dubito
from dubito import likelihoods, methods
from dubito.decisions import BanditAgent, BootstrappedAgent, Curious, DeepSea, TableBandit, play
from dubito.decisions.bandits import information_directed
from dubito.decisions.environments import Discrete
from dubito.nn import MLP


@pytest.mark.parametrize("seed", range(5))
def test_information_directed_sampling_minimises_the_ratio(seed):
    random = np.random.default_rng(seed)
    draws = random.normal(random.normal(0, 0.5, 3), random.uniform(0.05, 1.5, 3), (200, 3))
    regret, winners = (draws.max(1, keepdims=True) - draws).mean(0), draws.argmax(1)
    information = sum(
        (winners == a).mean() * (draws[winners == a].mean(0) - draws.mean(0)) ** 2
        for a in set(winners)
    )
    grid = random.dirichlet([0.2] * 3, 20_000)
    found = information_directed(torch.from_numpy(draws)).numpy()
    assert found.sum() == pytest.approx(1)
    least = ((grid @ regret) ** 2 / (grid @ information)).min()
    assert (found @ regret) ** 2 / (found @ information) <= least * (1 + 1e-9)


def signs():
    x = np.random.default_rng(0).normal(500, 100, (200, 1))
    return TableBandit(x, x[:, 0] > 500)


@pytest.mark.parametrize("strategy", ["thompson", "information_directed", "greedy"])
def test_a_bandit_agent_learns_from_the_context(strategy):
    bandit = signs()
    assert play(bandit, BanditAgent(bandit, strategy), 80)[-40:].mean() > 0.8


def test_a_bandit_agent_takes_a_posterior_that_cannot_update():
    def ensemble(x, y):
        method = methods.Ensemble(epochs=100)
        return dubito.fit(MLP([3, 16, 1]), (x, y), likelihoods.Gaussian(0.2), method)

    bandit = signs()
    agent = BanditAgent(bandit, "thompson", fit=ensemble, update_every=2)
    assert play(bandit, agent, 60)[-30:].mean() > 0.7


def test_one_way_through_the_deep_sea_pays():
    sea = DeepSea(4)
    totals = []
    for actions in itertools.product((0, 1), repeat=4):
        sea.reset()
        totals.append(sum(sea.step(action)[1] for action in actions))
    assert sorted(totals)[-2:] == pytest.approx([0, 0.99])


def test_deep_exploration_solves_the_deep_sea():
    sea, state = DeepSea(6), torch.get_rng_state()
    assert play(sea, BootstrappedAgent(sea), 120)[-20:].mean() > 0.5  # by chance, 1 in 64
    assert torch.equal(state, torch.get_rng_state())


class Corridor:
    """States and actions that are numbered from other than zero."""

    observation_space, action_space = Discrete(6, start=10), Discrete(2, start=-1)

    def reset(self, *, seed=None, options=None):
        self.state = 10
        return self.state, {}

    def step(self, action):
        assert action in (-1, 0)
        self.state = min(15, max(10, self.state + 2 * action + 1))
        return self.state, 0.0, self.state == 15, False, {}


def test_curiosity_fades_with_visits():
    corridor = Curious(Corridor(), weight=2.0, update_every=5)
    corridor.reset()
    outcomes = [corridor.step(action) for action in [0, 0, -1, -1] * 12]
    assert [outcome[1] for outcome in outcomes] == [2 * o[4]["curiosity"] for o in outcomes]
    assert corridor.bonus(14, 0) > 3 * corridor.bonus(10, 0)


def test_agents_read_numbered_spaces_and_refuse_others():
    assert play(Corridor(), BootstrappedAgent(Corridor(), epsilon=1.0), 2).tolist() == [0, 0]
    with pytest.raises(TypeError, match="Discrete `action_space`"):
        BanditAgent(object())
    with pytest.raises(ValueError, match="finite"):
        BanditAgent(Corridor()).observe(10, 0, float("nan"))


@pytest.mark.parametrize("exploration", [1.0, 1 / 3])
def test_thompson_sampling_takes_an_action_as_often_as_its_narrowed_draw_wins(exploration):
    def known(x, y):
        given = {
            "kernel": dubito.gp.kernels.Matern(0.1, 1.0),
            "likelihood": likelihoods.Gaussian(1.0),
        }
        return dubito.gp.fit(x, y, method=dubito.gp.Exact(optimize=False), mean=0.0, **given)

    bandit, choices = TableBandit(np.zeros((1, 1)), np.zeros((1, 2))), []
    for seed in range(6):
        agent = BanditAgent(bandit, "thompson", fit=known, exploration=exploration, seed=seed)
        for action in [0, 1] * 3:
            agent.observe([0.0], action, 0.4 * action)
        choices += [agent.act([0.0]) for _ in range(128)]
    # After three pulls each, the means are 0 and 0.3, and each variance is 1/4.
    expected = stats.norm.cdf(0.3 / exploration / 0.5**0.5)
    assert np.mean(choices) == pytest.approx(expected, abs=4 * 0.5 / 768**0.5)
