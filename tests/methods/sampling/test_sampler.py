import pytest
import torch
from torch import nn

import dubito
from dubito import likelihoods, priors
from dubito.fitting import build_model
from dubito.methods import HMC, SGHMC, SGLD, ConstantSGD, Microcanonical, Subspace
from dubito.methods.sampling import budget, subspace


@pytest.mark.parametrize(
    "method",
    [
        HMC(temperature=4, start=None),
        SGHMC(temperature=4),
        Subspace(Microcanonical(chains=32, steps=300, temperature=2), epochs=30, temperature=2),
    ],
    ids=lambda method: type(method).__name__,
)
def test_a_temperature_of_four_is_noise_of_twice_the_size(regression, method):
    problem = regression(200, 3)
    posterior, x = problem.fit(method), problem.x.double()
    problem.precision = x.T @ x + torch.eye(3)
    problem.mean = torch.linalg.solve(problem.precision, x.T @ problem.y.double())
    problem.check(posterior)
    assert "`temperature` 4" in str(posterior.diagnostics())


@pytest.mark.parametrize(
    ("method", "changes", "expected"),
    [
        (SGHMC(epochs=16, start=None), {}, 0.5),
        (SGLD(epochs=16, start=None), {}, 0.5),
        (Microcanonical(steps=16, start=None), {}, 0.5),
        (SGHMC(epochs=16, start=None, temperature=1), {}, 1),
        (SGHMC(epochs=16, start=None), {"prior": priors.Normal(std=0.1)}, 1),
        (SGHMC(epochs=16, start=None), {"likelihood": likelihoods.Poisson()}, 1),
        (ConstantSGD(epochs=1, start=None), {}, 1),
        (HMC(steps=4, leaps=2, start=None), {}, 1),
    ],
)
def test_only_a_large_classifier_left_to_the_defaults_is_cooled(method, changes, expected):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(199, 100, bias=False), nn.Linear(100, 1, bias=False))
    data = torch.randn(8, 199), torch.arange(8) % 2
    options = {"likelihood": likelihoods.Bernoulli(), "method": method} | changes
    assert dubito.fit(network, data, **options).temperature == expected


def test_default_runs_shorten_as_gradients_grow_costly():
    lengths = []
    for rows in (100, 10_000, 100_000):
        data = torch.randn(rows, 1), torch.randn(rows)
        model = build_model(dubito.nn.MLP([1, 200, 200, 1]), data, likelihoods.Gaussian())
        lengths.append([budget.affordable_gradients(model, effort) for effort in (1, 10)])
    assert lengths[0] == [10_000, 100_000]
    assert 50 <= lengths[2][0] < 100 < lengths[1][0] < 1000
    assert lengths[2][1] < 300


def test_a_subspace_of_a_costly_model_is_sampled_on_minibatches(regression, monkeypatch):
    monkeypatch.setattr(budget, "_WORK", 100)
    monkeypatch.setattr(subspace, "SGHMC", lambda: SGHMC(epochs=14))
    assert regression(40, 3).fit(Subspace(epochs=8)).record["steps"].tolist() == [7] * 4


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"chains": None}, {"step_size": None}])
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        SGLD(**settings)
