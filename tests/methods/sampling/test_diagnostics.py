import dataclasses

import pytest
import torch
from torch import nn

import dubito
from dubito import likelihoods, priors
from dubito.fitting import build_model
from dubito.methods import NUTS
from dubito.methods.sampling.diagnostics import Diagnostics
from dubito.methods.sampling.posterior import monitored

METHOD = NUTS(max_depth=8, start=None)


def judged(values, divergences=0):
    return Diagnostics.of(values.double(), torch.tensor([divergences]), {}, "these inputs")


def autoregressive(correlation, chains=4, draws=2000):
    values = torch.randn(chains, draws, 3, generator=torch.Generator().manual_seed(0))
    for t in range(1, draws):
        values[:, t] = correlation * values[:, t - 1] + (1 - correlation**2) ** 0.5 * values[:, t]
    return values


def test_effective_size_of_an_autoregressive_series():
    report = judged(autoregressive(0.5))
    assert report.converged
    assert report.median_effective_samples == pytest.approx(8000 / 3, rel=0.15)
    assert "no Metropolis test" in str(report)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda v: v + torch.tensor([0, 0, 0, 5.0])[:, None, None], "different modes do"),
        (lambda v: v * torch.tensor([1, 1, 1, 9.0])[:, None, None], "not converged"),
        (lambda v: v + torch.linspace(0, 6, 400)[:, None], "still drift"),
        (lambda v: v[:, :1].expand_as(v), "not converged"),
        (lambda v: v[:1], "one chain cannot show"),
        (lambda v: v[:, :5], "Keep more"),
        (lambda v: 0 * v, "never change"),
    ],
    ids=["modes", "scales", "drift", "stuck", "alone", "short", "constant"],
)
def test_what_is_not_convergence(change, words):
    report = judged(change(autoregressive(0, draws=400)))
    assert not report.converged
    assert words in report.verdict


def test_few_independent_draws_are_not_taken_for_drift():
    report = judged(torch.randn(4, 10, 64, generator=torch.Generator().manual_seed(0)))
    assert report.r_hat > 1.1
    assert "too short to judge" in report.verdict


def test_a_divergence_spoils_the_verdict():
    assert not judged(autoregressive(0, draws=400), divergences=1).converged


def test_mirrored_weights_are_one_function():
    """Chains in two copies of one mode disagree on every weight, and on no prediction."""
    x = torch.linspace(-2, 2, 200)[:, None]
    y = x[:, 0].tanh() + 0.1 * torch.randn(200, generator=torch.Generator().manual_seed(0))
    network = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Tanh(), nn.Linear(1, 1, bias=False))
    model = build_model(
        network, (x, y), likelihoods.Gaussian(std=0.1), prior=priors.Normal(std=1.0)
    )
    start = dataclasses.replace(model.start(4), theta=torch.tensor([[1.0, 1], [-1, -1]] * 2))
    posterior = monitored(METHOD.sample(start), start.model)
    assert not judged(posterior.theta.view(4, -1, 2)).converged
    assert posterior.diagnostics().converged
    assert posterior.diagnostics(3 * x[:5]).converged

    astray = dataclasses.replace(posterior, theta=posterior.theta.clone())
    astray.theta[-250:, 0] *= -1
    with pytest.warns(RuntimeWarning, match="Chain 3 fits"):
        assert "different modes do" in str(monitored(astray, start.model).diagnostics())


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_leave_one_out_of_linear_regression(regression, temperature):
    problem = regression(40, 3, correlation=0.5)
    method = dataclasses.replace(METHOD, steps=4000, draws=2000, temperature=temperature)
    posterior, x, y = problem.fit(method), problem.x.double(), problem.y.double()
    expected = torch.empty_like(y)
    for row, others in enumerate(~torch.eye(40, dtype=torch.bool)):
        covariance = (4 / temperature * x[others].T @ x[others] + torch.eye(3)).inverse()
        mean = x[row] @ covariance @ (4 / temperature * x[others].T @ y[others])
        std = (0.25 + x[row] @ covariance @ x[row]).sqrt()
        expected[row] = torch.distributions.Normal(mean, std).log_prob(y[row])
    result = posterior.leave_one_out((problem.x, problem.y))
    torch.testing.assert_close(result.pointwise, expected, atol=0.1, rtol=0)
    assert result.total == pytest.approx(float(expected.sum()), abs=0.3)
    assert not result.unreliable.any()
    assert 1.5 < result.effective_parameters < 4.5


def test_leave_one_out_names_rows_that_sway_the_fit(regression):
    problem = regression(20, 2)
    problem.x[0], problem.y[0], problem.x[1] = 40, -30, 0
    result = problem.fit(METHOD).leave_one_out((problem.x, problem.y))
    assert result.unreliable[0]
    assert not result.unreliable[1]  # no weight changes its likelihood
    assert result.pointwise.isfinite().all()
    assert "unreliable" in str(result)


def test_leave_one_out_trusts_labels_that_every_draw_is_sure_of():
    x = torch.linspace(-30, 30, 100)[:, None]
    y = (x[:, 0] + torch.randn(100, generator=torch.Generator().manual_seed(0)) > 0).long()
    posterior = dubito.fit(nn.Linear(1, 2), (x, y), likelihoods.Categorical(), METHOD)
    result = posterior.leave_one_out((x, y))
    assert result.pointwise.isfinite().all()
    assert not result.unreliable[x[:, 0].abs() > 10].any()
    with pytest.raises(ValueError, match="class"):
        posterior.leave_one_out((x, y + 5))


def test_diagnostics_survive_saving(regression, tmp_path):
    posterior = regression(20, 2).fit(METHOD)
    dubito.save(posterior, tmp_path / "file")
    loaded = dubito.load(tmp_path / "file", nn.Linear(2, 1, bias=False))
    assert loaded.diagnostics() == posterior.diagnostics()


def test_export_to_arviz(regression):
    pytest.importorskip("arviz_base")
    problem = regression(20, 2)
    posterior = problem.fit(METHOD)
    tree = posterior.to_arviz((problem.x, problem.y))
    assert tree["posterior"]["weight"].shape == (4, 250, 1, 2)
    assert tree["posterior"]["weight"][1, 0, 0, 1] == posterior.theta[250, 1].item()
    assert tree["log_likelihood"]["y"].shape == (4, 250, 20)
