"""Flows, energy models and score models, against normals and their mixtures."""

import math

import pytest
import torch
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal

from dubito.core.flows import Coupling
from dubito.generative import EnergyModel, Flow, ScoreModel
from dubito.generative.couplings import Couplings

GENERATOR = torch.Generator().manual_seed(0)
WEIGHTS, CENTERS = torch.tensor([0.25, 0.75]), torch.tensor([[-3.0, 0.0], [2.0, 2.0]])
X = CENTERS[WEIGHTS.multinomial(4000, True, generator=GENERATOR)]
X = X + 0.7 * torch.randn(4000, 2, generator=GENERATOR)
LINE = torch.linspace(-12, 12, 161)
GRID, CELL = torch.cartesian_prod(LINE, LINE), 0.15


def mixture(noise=0.0):
    """With noise added in the shape of the data's covariance."""
    covariance = 0.49 * torch.eye(2) + noise**2 * X.T.cov()
    return MixtureSameFamily(Categorical(WEIGHTS), MultivariateNormal(CENTERS, covariance))


def score_error(scores, x, noise=0.0):
    true = torch.func.grad(lambda x: mixture(noise).log_prob(x).sum())(x)
    return float((scores - true).square().sum() / true.square().sum())


def left_share(samples):
    return float((samples[:, 0] < -0.5).float().mean())


@pytest.mark.parametrize("width", [1, 2])
def test_a_flow_integrates_to_one_and_samples_its_density(width):
    model = Flow(depth=4, epochs=10).fit(X[:, :width])
    grid = GRID if width == 2 else LINE[:, None]
    mass = model.log_prob(grid).exp() * CELL**width
    assert float(mass.sum()) == pytest.approx(1, abs=0.01)
    samples = model.sample(10_000)
    assert left_share(samples) == pytest.approx(float(mass[grid[:, 0] < -0.5].sum()), abs=0.02)
    torch.testing.assert_close(samples.mean(0), mass @ grid, atol=0.1, rtol=0)
    normal = torch.distributions.MultivariateNormal(X.mean(0)[:width], X.T.cov()[:width, :width])
    assert model.log_prob(X[:, :width]).mean() > normal.log_prob(X[:, :width]).mean() + 0.3


def test_a_flow_follows_the_datas_units_and_takes_a_transform():
    def density(x):
        return Flow(transform=Coupling(2, torch.Generator()), epochs=1).fit(x).log_prob(x[:9])

    moved = density(1e6 + 0.01 * X.double()) + 2 * torch.tensor(0.01).log()
    torch.testing.assert_close(moved, density(X), atol=1e-3, rtol=0)


def test_unsuitable_transforms_are_refused():
    with pytest.raises(TypeError, match="has no `inverse`"):
        Flow(transform=torch.nn.Linear(2, 2))
    transform = torch.nn.Linear(2, 2)
    transform.inverse = None
    with pytest.raises(ValueError, match=r"gives the shapes \[\(3, 2\)\]"):
        Flow(transform=transform).fit(X)


def test_constant_and_tied_columns_keep_a_flows_density_bounded():
    x = torch.stack([X[:, 0].round(), torch.full((4000,), 7.0)], 1)
    model = Flow(depth=2, epochs=8).fit(x)
    assert model.log_prob(x).max() < 0.5
    assert model.log_prob(x[:5] + 1).isfinite().all()


@pytest.mark.parametrize("objective", ["exact", "sliced", "denoising"])
def test_score_matching_finds_the_true_score(objective):
    model = EnergyModel(objective=objective, epochs=12, learning_rate=0.02).fit(X)
    assert score_error(model.score(X), X, 0.1 if objective == "denoising" else 0.0) < 0.1


def test_contrastive_estimation_finds_the_density_and_langevin_steps_sample_it():
    model = EnergyModel(epochs=20).fit(X)
    estimate = model.log_partition(steps=30)
    mass = model.log_prob(GRID).exp() * CELL**2
    assert estimate.standard_error < 0.05
    assert abs(mass.sum().log()) < 4 * estimate.standard_error
    assert (model.log_prob(X) - mixture().log_prob(X)).abs().mean() < 0.2
    samples = model.sample(1500, steps=30)
    assert left_share(samples) == pytest.approx(0.25, abs=0.06)
    assert len(samples.unique(dim=0)) == 1500


def test_exact_score_matching_refuses_many_columns():
    with pytest.raises(ValueError, match="up to 64 columns, got 80"):
        EnergyModel(objective="exact").fit(X.repeat(1, 40))


@pytest.fixture(scope="module")
def score_model():
    return ScoreModel(epochs=100).fit(X)


def test_the_probability_flow_integrates_to_one_and_is_the_mixtures_density(score_model):
    line = torch.linspace(-7, 6, 40)
    mass = score_model.log_prob(torch.cartesian_prod(line, line)).exp().sum() / 9
    assert float(mass) == pytest.approx(1, abs=0.01)
    divergence = (mixture().log_prob(X[:500]) - score_model.log_prob(X[:500])).mean()
    assert -0.03 < divergence < 0.1


def test_the_probability_flow_of_a_linear_network_has_its_closed_form():
    class Turning(torch.nn.Module):
        def __init__(self):
            super().__init__()
            matrix = 0.1 * torch.randn(12, 12, generator=torch.Generator().manual_seed(0))
            self.matrix = torch.nn.Parameter(matrix + 0.3 * torch.eye(12), requires_grad=False)

        def forward(self, x, noise):
            return x @ self.matrix

    x = torch.randn(50, 12, generator=torch.Generator().manual_seed(1))
    model = ScoreModel(network=Turning(), least_noise=1e-3).fit(x)
    flow = -(math.atan(10 * 12**0.5) - 1e-3) * model.network.matrix
    ends = (x - x.mean(0)) / x.std(0) @ flow.matrix_exp()
    exact = (
        torch.distributions.Normal(0, 1).log_prob(ends).sum(1) + flow.trace() - x.std(0).log().sum()
    )
    # Four pairs of columns share a probe at each step, which errs by 0.1 in all.
    torch.testing.assert_close(model.log_prob(x), exact, atol=0.3, rtol=0)


@pytest.mark.parametrize("kind", [Flow, EnergyModel, ScoreModel])
def test_few_wide_rows_do_as_well_as_a_shrunken_normal(kind):
    from sklearn.covariance import LedoitWolf

    generator = torch.Generator().manual_seed(0)
    x = torch.randn(140, 3, generator=generator) @ torch.randn(3, 60, generator=generator)
    x = (x + 0.3 * torch.randn(140, 60, generator=generator)).double()
    settings = {"objective": "contrastive"} if kind is EnergyModel else {}
    model = kind(epochs=40, **settings).fit(x[:40])
    if kind is EnergyModel:
        model.log_partition(chains=50, steps=10)
    assert model.log_prob(x[40:]).mean() > LedoitWolf().fit(x[:40].numpy()).score(x[40:].numpy())


def test_a_score_model_finds_noisy_scores_and_the_modes_weights(score_model):
    model, root = score_model, torch.linalg.cholesky(X.T.cov())
    for noise in (0.3, 1.0):
        x = X + noise * torch.randn(X.shape, generator=GENERATOR) @ root.T
        assert score_error(model.score(x, noise), x, noise) < 0.05
    samples = model.sample(3000, steps=100)
    assert left_share(samples) == pytest.approx(0.25, abs=0.03)
    assert float(samples[samples[:, 0] > -0.5].std(0).mean()) == pytest.approx(0.7, abs=0.07)


@pytest.mark.parametrize("width", [2, 5])
def test_a_flow_answers_as_the_couplings_that_it_last_trained(width):
    x = torch.randn(300, width, generator=torch.Generator().manual_seed(0)).double().exp()
    model = Flow(depth=3, epochs=4, learning_rate=0.02)
    model.fit(-x).log_prob(x)
    values, rows = model.fit(x).log_prob(x), model.layout.read(x)
    torch.testing.assert_close(values, model.parts.log_prob(rows) - model.layout.log_volume)
    noise = model.parts(rows)[0]
    assert (noise - rows).abs().max() > 0.1
    torch.testing.assert_close(Couplings(model.parts.transforms).inverse(noise), rows)
