"""Large outputs, bounded memory, refusals, shards and saved files."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dubito
from dubito import likelihoods, methods, priors
from dubito.core.data import TensorData
from dubito.fitting import build_model
from dubito.methods.laplace.accumulation import Accumulation
from dubito.methods.laplace.planning import choose_parts
from dubito.methods.laplace.tape import find_matrices
from tests.methods.laplace.reference import jacobian, plain_double, precision_matrix
from tests.zoo import specimen

LABELS, PRIOR = likelihoods.Categorical(), priors.Normal(std=0.5)


class Largest(TorchDispatchMode):
    """The most numbers that any one operation's result holds in memory."""

    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.values = max(self.values, result.untyped_storage().nbytes() // result.itemsize)
        return result


def self_labelled(build, *shape):
    """A network with the labels that it predicts itself, so that it counts as trained."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        network, x = build(), torch.randn(shape)
        for parameter in network.parameters():
            parameter.mul_(3)
        return network, (x, network(x).argmax(1))


@pytest.mark.parametrize("form", ["kronecker", "diagonal"])
@pytest.mark.parametrize("convolution", [False, True])
def test_a_last_layer_has_exact_variances_for_any_number_of_outputs(form, convolution):
    build = (lambda: nn.Conv2d(2, 3, 3)) if convolution else (lambda: nn.Linear(1, 260))
    network, (x, y) = self_labelled(build, 9, *((2, 12, 12) if convolution else (1,)))
    posterior = dubito.fit(network.double(), (x, y), LABELS, methods.Laplace(form), prior=PRIOR)
    outputs, jacobians = jacobian(network, x[:1].double())
    covariance = precision_matrix(posterior).inverse()
    variance = (jacobians @ covariance * jacobians).sum(-1).view_as(outputs)
    torch.testing.assert_close(posterior.output_moments(x[:1])[1], variance)
    jacobians = jacobians.view(*outputs.shape, -1)
    jacobians = jacobians - (outputs.softmax(1)[..., None] * jacobians).sum(1, keepdim=True)
    centered = posterior.linearization(32).moments(x[:1])[1](1.0)
    torch.testing.assert_close(centered, (jacobians @ covariance * jacobians).sum(-1))


@pytest.mark.parametrize("hidden", [4, 150])  # a few weights get a whole basis, not draws
def test_draws_estimate_the_variance_of_many_outputs(hidden):
    network, (x, y) = self_labelled(
        lambda: nn.Sequential(nn.Linear(2, hidden), nn.Tanh(), nn.Linear(hidden, 300)), 30, 2
    )
    posterior = dubito.fit(network, (x, y), LABELS, methods.Laplace(), prior=PRIOR, uncertain=["0"])
    exact, sampled = (posterior.output_moments(x[:1], draws)[1] for draws in (300, 200))
    assert (sampled / exact - 1).abs().max() < (1e-4 if hidden == 4 else 5 * (2 / 200) ** 0.5)


@pytest.mark.parametrize("form", ["auto", "diagonal"])
def test_labels_of_many_classes_or_pixels_agree_with_joint_draws(form):
    case = specimen("unet")
    posterior = dubito.fit(case.network, case.train, LABELS, methods.Laplace(form), prior=PRIOR)
    p = posterior.predict(case.test[0][:4])
    assert (p.sample_functions(2000).mean(0) - p.probs).abs().mean() < 0.01


def test_a_wide_head_builds_no_array_of_classes_by_weights():
    network, data = self_labelled(lambda: nn.Linear(200, 500), 64, 200)
    with Largest() as largest:
        dubito.fit(network, data, LABELS, methods.Laplace()).predict(data[0]).probs.sum()
    assert largest.values < 5 * 500 * 200


def test_image_outputs_take_the_memory_of_a_batch():
    network, data = self_labelled(
        lambda: nn.Sequential(nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 3)), 4, 1, 48, 48
    )
    with Largest() as largest:
        posterior = dubito.fit(network, data, LABELS, methods.Laplace("diagonal"), prior=PRIOR)
        assert posterior.predict(data[0]).epistemic.shape == (4, 44, 44)
    assert largest.values < 4 * 44 * 44 * 100  # a row's Jacobian alone holds more


def test_memory_does_not_grow_with_the_rows():
    peaks = []
    for rows in (9000, 27_000):
        network, (x, y) = self_labelled(
            lambda: nn.Sequential(nn.Linear(2, 64), nn.Linear(64, 3)), rows, 2
        )
        with Largest() as largest:
            dubito.fit(network, (x, y), LABELS, methods.Laplace("kronecker"), prior=PRIOR)
        peaks.append(largest.values)
    assert peaks[1] < 1.2 * peaks[0]


def test_half_precision_is_summed_in_single():
    layer = nn.utils.skip_init(nn.Linear, 1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.constant_(layer.weight, 2)
    x = torch.tensor([[1.0], [-1.0]]).repeat(2500, 1)
    batches = [(part, 2 * part) for part in x.split(10)]
    method = methods.Laplace("diagonal")
    posterior = dubito.fit(layer, batches, likelihoods.Gaussian(1.0), method, prior=PRIOR)
    assert posterior.predict(x[:1]).epistemic.item() == pytest.approx(1 / 5004)


def test_ignored_tokens_leave_the_flattened_problem():
    network, (x, y) = self_labelled(lambda: nn.Linear(3, 4), 60, 3)
    y = y.masked_fill(torch.arange(60) % 4 == 0, -100)
    tokens, flat = (
        dubito.fit(network.double(), data, LABELS, methods.Laplace(), prior=PRIOR)
        for data in ((x.view(12, 5, 3), y.view(12, 5)), (x[y >= 0], y[y >= 0]))
    )
    torch.testing.assert_close(precision_matrix(tokens), precision_matrix(flat))
    assert tokens.log_evidence() == pytest.approx(flat.log_evidence())


def test_a_request_too_large_is_refused_with_its_size_and_a_form_that_fits():
    network, data = self_labelled(lambda: nn.Linear(1000, 1000), 8, 1000)
    with Largest() as largest, pytest.raises(ValueError, match=r"needs 29,86\d.* GiB.*'kronecker'"):
        dubito.fit(network, data, LABELS, methods.Laplace("full"))
    assert largest.values < 2 * 1001 * 1000
    posterior = dubito.fit(network, data, LABELS, methods.Laplace(max_bytes=2**24), prior=PRIOR)
    assert set(posterior.forms.values()) == {"diagonal"}


@pytest.mark.parametrize("width", [2, 64])  # too few weights to tell by their values, and enough
def test_an_untrained_network_is_refused(width):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))
    x, y = specimen("mlp").train
    with pytest.raises(ValueError, match="start="):
        dubito.fit(network, (x, y + 3), likelihoods.Gaussian(), methods.Laplace())


def test_a_new_head_is_refused_though_it_beats_a_constant_by_luck():
    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3))
    x, y = torch.randn(400, 4, generator=generator), torch.randint(3, (400,), generator=generator)
    y[:80] = network(x[:80]).argmax(1)
    arguments = network, (x, y), likelihoods.Categorical()
    with pytest.raises(ValueError, match=r"2\.weight looks newly made.*start=MAP"):
        dubito.fit(*arguments, methods.Laplace(), uncertain="last_layer")
    dubito.fit(*arguments, methods.Laplace(start=methods.MAP(epochs=2)), uncertain="last_layer")


def test_quantiles_are_refused_before_training():
    network, method = nn.Linear(3, 3), methods.Laplace(start=methods.MAP())
    with pytest.raises(ValueError, match=r"needs a density.*Ensemble"):
        dubito.fit(network, specimen("mlp").train, likelihoods.Quantiles(), method)


def test_a_wide_table_with_no_rule_gets_no_factor_of_its_width():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(nn.EmbeddingBag(3000, 4), nn.Linear(4, 3))
        x = torch.randint(3000, (700, 2))
    method = methods.Laplace(start=methods.MAP(epochs=1), tune="none")
    posterior = dubito.fit(network, (x, x[:, 0] % 3), likelihoods.Categorical(), method)
    table = posterior.curvature.blocks[0]
    assert table.left is None
    assert table.right.shape == (1, 4, 4)


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.first = nn.Linear(8, 1), nn.Linear(3, 8)

    def forward(self, x):
        return self.head(self.first(x).tanh())


def test_precision_by_input_goes_to_the_layer_that_runs_first():
    method = methods.Laplace(start=methods.MAP(epochs=50), precision_by="input")
    posterior = dubito.fit(Backwards(), specimen("mlp").train, likelihoods.Gaussian(), method)
    assert len(posterior.prior_precision["first.weight"].unique()) == 3
    assert len(posterior.prior_precision["head.weight"].unique()) == 1


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"curvature": "kron"}, {}, "curvature must be one of"),
        ({"epochs": 3}, {}, "start=MAP"),
        ({"rank": 0}, {}, "rank must be"),
        ({"tune": "validation"}, {}, "Give validation="),
        ({}, {"prior": priors.Horseshoe()}, "needs a normal prior"),
    ],
)
def test_bad_settings_name_a_remedy(settings, arguments, message):
    case = specimen("mlp")
    with pytest.raises(ValueError, match=message):
        dubito.fit(
            case.network, case.train, case.likelihood(), methods.Laplace(**settings), **arguments
        )


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_weights_that_no_gradient_reaches_are_refused():
    case = specimen("checkpointed_reentrant")
    with pytest.raises(ValueError, match="use_reentrant=False"):
        dubito.fit(
            case.network, case.train, case.likelihood(), methods.Laplace(), uncertain="block"
        )


def test_bad_priors_are_refused_after_fitting():
    case = specimen("mlp")
    posterior = dubito.fit(
        case.network, case.train, case.likelihood(), methods.Laplace("kronecker")
    )
    for prior, message in [
        (-1.0, "above zero"),
        ({"9.weight": 1.0}, "not an uncertain weight"),
        (torch.ones(3), "does not match"),
        ({"0.weight": 1.0 + torch.arange(8)[:, None]}, "Use curvature='full'"),
    ]:
        with pytest.raises(ValueError, match=message):
            posterior.with_prior(prior)


def test_the_file_holds_no_mean_and_refuses_other_weights(tmp_path):
    case, path = specimen("mlp"), tmp_path / "posterior.safetensors"
    posterior = dubito.fit(case.network, case.train, case.likelihood(), methods.Laplace())
    dubito.save(posterior, path)
    loaded = dubito.load(path, case.network)
    assert loaded.trained is None
    assert loaded.with_prior(3.0).log_evidence() == posterior.with_prior(3.0).log_evidence()
    other = plain_double(case.network).float()
    other[2].weight.data[0, 0] += 1
    with pytest.raises(ValueError, match=r"2\.weight"):
        dubito.load(path, other)


def test_prediction_works_in_inference_mode():
    case = specimen("unet")
    posterior = dubito.fit(case.network, case.train, LABELS, methods.Laplace(), prior=PRIOR)
    expected = posterior.predict(case.test[0][:2])
    with torch.inference_mode():
        p = posterior.predict(case.test[0][:2].clone())
        assert torch.equal(p.sample_functions(2, 0), expected.sample_functions(2, 0))
        assert torch.equal(p.probs, expected.probs)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_an_ensemble_of_laplace_posteriors(name):
    case = specimen(name)
    method = methods.Ensemble(methods.Laplace(start=methods.MAP()), members=2, epochs=5)
    posterior = dubito.fit(case.network, case.train, case.likelihood(), method)
    within = torch.stack([member.predict(case.test[0]).epistemic for member in posterior.members])
    assert posterior.predict(case.test[0]).epistemic.mean() > within.mean() > 0
    with pytest.raises(ValueError, match="start=MAP"):
        dubito.fit(case.network, case.train, case.likelihood(), methods.Ensemble(methods.Laplace()))


@pytest.mark.parametrize("form", ["full", "low_rank", "kronecker", "diagonal"])
def test_shards_of_the_data_sum_to_the_whole(form):
    case, barrier, slots = specimen("float64"), threading.Barrier(2, timeout=30), [None, None]

    def measure(rows, **hooks):
        data = TensorData(*(part[rows] for part in case.train))
        model = build_model(case.network, data, likelihoods.Gaussian(0.2), prior=PRIOR)
        weights, precision = model.network.weights, model.density.precision
        matrices = find_matrices(model.network, weights, model.example)
        parts = choose_parts(form, 64, matrices, precision, 64, None)
        curvature, misfit = Accumulation(model, weights, weights[:0], parts, 1).run(
            precision, **hooks
        )
        return curvature.quadratic(weights[None]), misfit.constant

    def shard(number):
        def gather(tensor):
            barrier.wait()
            slots[number] = tensor.clone()
            barrier.wait()
            return list(slots)

        return measure(slice(number, None, 2), gather=gather)

    with ThreadPoolExecutor(2) as threads:
        for result in threads.map(shard, range(2)):
            torch.testing.assert_close(result, measure(slice(None)))
