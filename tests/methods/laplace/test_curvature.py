"""Every form, on every kind of layer, against a Jacobian built by brute force."""

import functools
import itertools

import pytest
import torch
from torch import nn

import dubito
from dubito import likelihoods, methods, priors
from dubito.core.inputs import take_rows
from tests.methods.laplace.reference import (
    in_double,
    jacobian,
    linear_problem,
    plain_double,
    precision_matrix,
)
from tests.zoo import ZOO, specimen

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
PRIOR = priors.Normal(std=0.5)


@pytest.fixture(autouse=True)
def any_weights_will_do(monkeypatch):
    monkeypatch.setattr("dubito.methods.laplace.untrained._refuse", lambda reason: None)


class Awkward(nn.Module):
    """Changes in place, rows on other axes, a weight used two ways, and a scaled output."""

    def __init__(self):
        super().__init__()
        self.same = nn.Conv2d(2, 4, (2, 3), padding="same", dilation=(1, 2), groups=2)
        self.up = nn.ConvTranspose2d(4, 2, 2, 2, 1, 1, groups=2, dilation=2)
        self.volume = nn.Conv3d(1, 2, 2, stride=(1, 3, 3), padding=1, padding_mode="reflect")
        self.norm = nn.GroupNorm(1, 2)
        self.step = nn.Linear(9, 4)
        self.position = nn.Embedding(6, 4, padding_idx=1)
        self.square = nn.Parameter(torch.randn(4, 4) / 2)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        x = self.norm(self.volume(self.up(self.same(x).relu_())[:, None, :, :6, :6]))
        x = self.step(x.flatten(3).flatten(1, 2).transpose(0, 1)).relu_().transpose(0, 1)
        x = x + self.position(torch.arange(6)[None] // 2) + self.position.weight.new_ones(())
        x = nn.functional.linear((x @ self.square).tanh(), self.square).mean(1)
        return self.head(x).mul_(5.6)


class Routed(nn.Module):
    """Each row goes to one of two experts, and a third is never called."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 2) for _ in range(3))

    def forward(self, x):
        outputs = x.new_zeros(len(x), 2)
        for expert, chosen in zip(self.experts, (x[:, 0] > 0, x[:, 0] <= 0), strict=False):
            if chosen.any():
                outputs[chosen] = expert(x[chosen])
        return outputs


OWN = {"awkward": (Awkward, (2, 4, 4)), "routed": (Routed, (3,))}


@functools.cache
def problem(name):
    """A network in double precision, a few rows, its likelihood, and J' F J by brute force."""
    if name in OWN:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            network, x = OWN[name][0]().double(), torch.randn(5, *OWN[name][1], dtype=torch.float64)
        case, y = specimen("cnn"), torch.arange(5) % 2
    else:
        case = specimen(name)
        network, y = plain_double(case.network), case.train[1][:5]
        x = in_double(take_rows(case.train[0], slice(5)))
    outputs, jacobians = jacobian(network, x)
    likelihood = likelihoods.Gaussian(0.3) if case.family == "Gaussian" else case.likelihood()
    if case.family == "Gaussian":
        fisher = torch.eye(outputs.numel(), dtype=torch.float64) / 0.09
    else:  # the Hessian of a softmax or sigmoid loss does not depend on the labels
        count = len(case.flatten(outputs, y)[1])
        hessian = torch.autograd.functional.hessian(lambda f: count * case.loss(f, y), outputs)
        fisher = hessian.reshape(outputs.numel(), -1)
    flat = jacobians.flatten(0, 1)
    return network, (x, y), likelihood, jacobians, flat.T @ fisher @ flat


NAMES = [*OWN, *(n for n in ZOO if n not in ("thousand_classes", "heteroscedastic"))]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", NAMES)
def test_forms_equal_their_brute_force(name):
    network, data, likelihood, jacobians, curvature = problem(name)
    exact = curvature + 4 * torch.eye(len(curvature))
    for form in ("auto", "diagonal", "kronecker"):
        posterior = dubito.fit(network, data, likelihood, methods.Laplace(form), prior=PRIOR)
        precision = precision_matrix(posterior)
        if form == "kronecker":  # the nearest matrix of its form: what it drops is orthogonal to it
            assert abs(((exact - precision) * precision).sum()) < 1e-7 * exact.square().sum()
            assert (exact - precision).norm() < (exact - exact.diag().diag()).norm()
        else:
            expected = exact if form == "auto" else exact.diag().diag()
            torch.testing.assert_close(precision, expected, rtol=1e-6, atol=1e-6)
        variance = ((jacobians @ precision.inverse()) * jacobians).sum(-1)
        torch.testing.assert_close(
            posterior.output_moments(data[0])[1].flatten(), variance.flatten()
        )
        offsets = torch.linspace(-1, 1, len(exact), dtype=torch.float64)[None]
        quadratic = (offsets @ precision @ offsets.T)[0]
        torch.testing.assert_close(posterior.curvature.quadratic(offsets), quadratic)


@pytest.mark.parametrize("name", ["mlp", "lstm", "transformer", "checkpointed_reentrant", "unet"])
@pytest.mark.parametrize("count", [1, 80])  # fewer draws than outputs take another path
def test_function_draws_are_the_jacobian_times_weight_draws(name, count):
    network, data, likelihood, jacobians, _ = problem(name)
    posterior = dubito.fit(network, data, likelihood, methods.Laplace("kronecker"), prior=PRIOR)
    offsets = posterior.draw(count, 3)[0] - posterior.weights
    outputs = posterior.linearization(32).gaussian(data[0])(1.0)
    moved = (outputs.draw(count, 3) - outputs.mean).flatten(2)
    torch.testing.assert_close(moved, torch.einsum("rdp,kp->krd", jacobians, offsets))


@pytest.mark.parametrize("name", ["transformer", "hugging_face_classifier", "gpt2_lora", "cnn"])
def test_attention_and_normalization_are_read_from_layer_calls(name):
    network, data, likelihood, _, _ = problem(name)
    posterior = dubito.fit(network, data, likelihood, methods.Laplace("kronecker"), prior=PRIOR)
    assert all(matrix.row_axis for matrix in posterior.curvature.matrices)


def test_batch_norm_has_its_own_block_in_the_kronecker_form():
    network, data, likelihood, _, curvature = problem("cnn")
    posterior = dubito.fit(network, data, likelihood, methods.Laplace("kronecker"), prior=PRIOR)
    measured = precision_matrix(posterior) - 4 * torch.eye(len(curvature))
    for span in (w.span for w in posterior.network.layout if w.name in ("1.weight", "1.bias")):
        torch.testing.assert_close(measured[span, span], curvature[span, span])
        assert curvature[span, span].diag().min() > 1e-4


def test_low_rank_keeps_the_leading_directions_and_is_full_at_full_rank():
    network, data, likelihood, _, curvature = problem("several_outputs")
    values, vectors = torch.linalg.eigh(curvature)
    for rank in (7, 15, 10_000):
        posterior = dubito.fit(
            network, data, likelihood, methods.Laplace("low_rank", rank=rank), prior=PRIOR
        )
        leading = (vectors[:, -rank:] * values[-rank:]) @ vectors[:, -rank:].T
        torch.testing.assert_close(
            precision_matrix(posterior), leading + 4 * torch.eye(len(values))
        )


def test_mixed_directions_are_unbiased():
    network, data, likelihood, _, curvature = problem("unet")
    settings = methods.Laplace("diagonal", directions=5)
    fits = [dubito.fit(network, data, likelihood, settings, prior=PRIOR, seed=s) for s in range(30)]
    traces = torch.stack([precision_matrix(fit).trace() - 4 * len(curvature) for fit in fits])
    assert abs(traces.mean() - curvature.trace()) < 4 * traces.std() / 30**0.5 < curvature.trace()


class Sorting(nn.Sequential):
    """Sorts its rows and puts them back, as is done for packed sequences."""

    def forward(self, x):
        order = x[:, 0].argsort(stable=True)
        return super().forward(x[order])[order.argsort()]


@pytest.mark.parametrize("name", ["sorting", "sparse_bag"])
def test_sorted_rows_and_sparse_gradients(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if name == "sorting":
            network, x = Sorting(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(3, 3)
        else:
            network = nn.Sequential(nn.EmbeddingBag(5, 3), nn.Linear(3, 1))
            x = torch.randint(5, (3, 4))
    network, x = network.double(), in_double(x)
    outputs, jacobians = jacobian(network, x)
    flat = jacobians[:, 0]
    covariance = torch.linalg.inv(flat.T @ flat + 4 * torch.eye(flat.shape[1]))
    expected = (flat @ covariance * flat).sum(1)
    network[0].sparse = True
    for order in map(list, itertools.permutations(range(3))):  # one of them is already sorted
        data, likelihood = (x[order], outputs[order, 0]), likelihoods.Gaussian(1.0)
        posterior = dubito.fit(network, data, likelihood, methods.Laplace(), prior=PRIOR)
        for rows in ([0, 1, 2], [2, 1, 0]):
            torch.testing.assert_close(posterior.predict(x[rows]).epistemic, expected[rows])
    assert posterior.predict(x).sample_functions(1).isfinite().all()


def test_a_low_rank_form_is_held_back_for_what_it_leaves_out():
    layer, data, *_ = linear_problem(rows=200, inputs=12, noise=0.05)
    posterior = dubito.fit(layer, data, likelihoods.Gaussian(), methods.Laplace("low_rank", rank=3))
    predictive = posterior.predict(data[0])
    assert 0.1 < predictive.epistemic.mean() / predictive.aleatoric.mean() < 0.41
