"""The samplers with a Metropolis test, which must have no bias at all."""

import dataclasses
import math
import tracemalloc

import pytest
import torch
from scipy import stats
from torch import nn

import dubito
from dubito import likelihoods, priors
from dubito.core.prior import Density
from dubito.fitting import build_model
from dubito.methods import HMC, NUTS, Microcanonical
from dubito.methods.sampling import chains
from dubito.methods.sampling import chains as chains_module

ADJUSTED = pytest.mark.parametrize(
    "method",
    [NUTS(start=None), HMC(start=None), Microcanonical(adjusted=True, start=None)],
    ids=lambda method: type(method).__name__,
)


def lasting(method, transitions, **changes):
    """For a few parameters, where a microcanonical transition has ten steps."""
    steps = transitions * (10 if isinstance(method, Microcanonical) else 1)
    return dataclasses.replace(method, steps=steps, **changes)


@ADJUSTED
@pytest.mark.parametrize("size", [1, 6])
def test_linear_regression_is_exact_even_with_long_steps(regression, method, size):
    problem = regression(30, size, correlation=1.0, decades=3)
    posterior = problem.fit(lasting(method, 40_000, warmup=0.02, draws=20_000, acceptance=0.6))
    problem.check(posterior, bias=0)
    assert 0.45 < posterior.record["acceptance"].mean() < 0.9


@ADJUSTED
def test_pytorch_back_end(regression, method):
    problem = regression(30, 2, torch.float64, correlation=0.5, decades=1)
    method = dataclasses.replace(method, max_depth=3) if isinstance(method, NUTS) else method
    method = dataclasses.replace(method, leaps=3) if isinstance(method, HMC) else method
    if isinstance(method, Microcanonical):
        method = dataclasses.replace(method, decoherence=3, steps=300, chains=32)
    else:
        method = dataclasses.replace(method, steps=100, chains=32)
    posterior = problem.fit(method)
    assert posterior.theta.dtype == torch.float64
    problem.check(posterior, bias=0)


def test_nuts_stops_at_half_a_period(regression):
    """On independent normal coordinates the scales are exact, and a half turn takes time pi."""
    problem = regression(5000, 30, decades=2)
    record = problem.fit(NUTS(start=None)).record
    time = record["step_size"] * record["leaps"] / record["steps"]
    assert ((time > 2) & (time < 2 * 3.2)).all()
    assert not record["cut_short"].any()


def test_a_chain_does_not_depend_on_how_long_the_others_take(regression):
    problem = regression(30, 2, torch.float64)
    few, many = (problem.fit(NUTS(chains=n, steps=30, max_depth=3, start=None)) for n in (2, 3))
    torch.testing.assert_close(few.theta, many.theta[: len(few.theta)], atol=1e-5, rtol=0)


def test_chunks_do_not_change_the_draws(regression, monkeypatch):
    problem, method = regression(30, 2), NUTS(steps=60, max_depth=8, start=None)
    expected = problem.fit(method).theta
    monkeypatch.setattr(chains_module, "_CHUNK_SECONDS", 0)
    assert torch.equal(problem.fit(method).theta, expected)


@dataclasses.dataclass(frozen=True)
class Funnel(Density):
    """Neal's: the first weight is the log variance of the others."""

    spread: float

    def log_prob(self, weights):
        v, rest = weights[:, 0], weights[:, 1:]
        return -((v / self.spread) ** 2 + (rest**2 / v.exp()[:, None] + v[:, None]).sum(1)) / 2

    def sample(self, n, generator):
        raise NotImplementedError

    def curvature(self, weights):
        return torch.ones_like(weights)


def in_funnel(method, spread, size):
    network, rows = nn.Linear(size, 1, bias=False), (torch.zeros(2, size), torch.tensor([0.0, 1]))
    return dubito.fit(network, rows, likelihoods.Gaussian(std=1.0), method, prior=Funnel(spread))


def test_a_mild_funnel_is_sampled_into_its_neck():
    method = NUTS(chains=96, steps=80, max_depth=4, acceptance=0.9, start=None)
    v = in_funnel(method, 1.0, 3).theta[:, 0].view(96, -1)
    for values, expected in ((v, 0), (v**2, 1), ((v < -1.5).float(), stats.norm.cdf(-1.5))):
        each = values.mean(1)
        assert abs(each.mean() - expected) < 4 * each.std() / 96**0.5


def test_a_sharp_funnel_is_reported():
    method = HMC(chains=16, steps=120, leaps=6, acceptance=0.6, start=None)
    report = in_funnel(method, 3.0, 10).diagnostics(torch.eye(10))
    assert report.divergences > 0
    assert not report.converged
    assert "diverged" in report.verdict


@pytest.mark.parametrize(
    "runs", [pytest.param(60, id="few"), pytest.param(600, id="many", marks=pytest.mark.slow)]
)
def test_simulation_based_calibration(runs):
    """Talts et al. (2018): on data simulated from the prior, the truth ranks uniformly among the
    draws. Here for a prediction, the log likelihood and a weight."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1))
    x, ranks = torch.linspace(-2, 2, 8)[:, None], []
    prior = priors.Normal(std=1.0)
    model = build_model(network, (x, x[:, 0] > 0), likelihoods.Bernoulli(), prior=prior)
    for run in range(runs):
        truth = model.density.sample(1, model.generator("truth", run))
        y = model.network.outputs(truth, x).flatten().sigmoid().bernoulli()
        own = model.replace(data=type(model.data)(x, y), seed=run)
        draws = NUTS(chains=1, steps=300, max_depth=8, draws=19).sample(own.start(1, False)).theta
        theta = torch.cat([truth, draws])
        values = (
            own.network.outputs(theta, x)[:, 0, 0],
            own.log_likelihood(theta, own.data),
            theta[:, 0],
        )
        ranks.append([int((value[1:] < value[0]).sum()) for value in values])
    for column in torch.tensor(ranks).T:
        assert stats.chisquare((column // 4).bincount(minlength=5)).pvalue > 1e-3


@ADJUSTED
def test_a_warm_up_step_into_nan_is_rejected_and_counted(regression, walled, method):
    problem = regression(20, 1, torch.float64)
    std = float(problem.precision**-0.5)
    wall = float(problem.mean) + 1.5 * std
    method = dataclasses.replace(
        method, **{NUTS: {"max_depth": 2}, HMC: {"leaps": 2}}.get(type(method), {"decoherence": 2})
    )
    method = dataclasses.replace(method, steps=200 if isinstance(method, Microcanonical) else 100)
    posterior = problem.fit(method, network=walled(wall - std, wall).double())
    assert posterior.warmup_divergences.min() > 0
    assert posterior.theta.max() < wall
    assert posterior.theta.std() > std / 2


def test_a_chain_whose_tuned_step_always_diverges_is_freed(regression, monkeypatch):
    """As in the neck of a funnel: here the warm-up leaves a step 30 times too long."""
    run = chains.Chains.run

    def spoiled(self, step, state, steps, kept=0):
        if kept:
            state.walk.tuner.mean_log_step.add_(math.log(30))
            state.walk.step_size.mul_(30)
        return run(self, step, state, steps, kept)

    monkeypatch.setattr(chains.Chains, "run", spoiled)
    problem = regression(50, 20)
    posterior = problem.fit(NUTS(max_depth=8, start=None))
    assert posterior.divergences.min() > 0
    assert not posterior.diagnostics().converged
    ratios = posterior.theta.var(0) / problem.precision.inverse().diagonal()
    assert 0.3 < ratios.mean() < 1.5


def test_memory_does_not_grow_with_the_warm_up(regression):
    problem, peaks = regression(10, 200), []
    for steps in (100, 100, 3000):
        tracemalloc.start()
        problem.fit(NUTS(steps=steps, warmup=0.9, max_depth=8, draws=5, chains=1, start=None))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 100_000


def test_draws_are_thinned_to_the_memory_budget(regression):
    problem = regression(10, 50)
    method = HMC(steps=400, draws=200, max_bytes=8000, start=None)
    assert problem.fit(method).theta.nbytes == 8000
    with pytest.raises(ValueError, match="takes 800 bytes"):
        problem.fit(dataclasses.replace(method, max_bytes=799))


@pytest.mark.slow
def test_a_small_network_agrees_with_pyro():
    pyro = pytest.importorskip("pyro")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1))
    x, grid = torch.linspace(-1, 1, 10)[:, None], torch.tensor([[-3.0], [0], [0.5], [2]])
    y = (2 * x[:, 0]).sin() + 0.3 * torch.randn(10)

    def forward(w, x):
        return (x * w[:3] + w[3:6]).tanh() @ w[6:9] + w[9]

    def joint():
        w = pyro.sample("w", pyro.distributions.Normal(torch.zeros(10), 1.0).to_event(1))
        pyro.sample("y", pyro.distributions.Normal(forward(w, x), 0.5).to_event(1), obs=y)

    run = pyro.infer.MCMC(pyro.infer.NUTS(joint), 600, 150, disable_progbar=True)
    run.run()
    theirs = torch.stack([forward(w, grid) for w in run.get_samples()["w"]])
    method, prior = NUTS(steps=8000, draws=4000), priors.Normal(std=1.0)
    posterior = dubito.fit(network, (x, y), likelihoods.Gaussian(std=0.5), method, prior=prior)
    ours = torch.stack([forward(w, grid) for w in posterior.theta])
    for power in (1, 2):
        stretches = (theirs**power).view(20, -1, len(grid)).mean(1)
        error = stretches.std(0) / 20**0.5
        assert ((stretches.mean(0) - (ours**power).mean(0)).abs() < 4.5 * error).all()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (NUTS, {"max_depth": 16}),
        (NUTS, {"acceptance": 1}),
        (NUTS, {"chains": None}),
        (HMC, {"leaps": 0}),
        (HMC, {"evidence": True}),
    ],
)
def test_bad_settings_are_named(kind, settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        kind(**settings)
