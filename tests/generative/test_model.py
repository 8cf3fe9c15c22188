"""What every model promises."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dubito
from dubito import generative
from dubito.generative import RBM, SPEN, VAE, Flow, ScoreModel
from dubito.nn import MLP

X = (torch.rand(60, 2, 3, generator=torch.Generator().manual_seed(0)) < 0.3).float()
KINDS = [getattr(generative, name) for name in generative.__all__]


def fitted(kind, x=X):
    return kind(epochs=2).fit(x, x[:, 0]) if kind is SPEN else kind(epochs=2).fit(x)


def answer(model, x):
    method = "predict_proba" if isinstance(model, SPEN) else "log_prob"
    if isinstance(model, generative.EnergyModel):
        model.log_partition(chains=20, steps=3)
    return getattr(model, method)(x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_repeatable_private_and_saved_whole(kind, device, tmp_path):
    before, x = torch.get_rng_state(), X.to(device, torch.float64)
    model = fitted(kind, x)
    values = answer(model, x)
    assert (values.dtype, values.device.type, len(values)) == (torch.float64, device, 60)
    torch.testing.assert_close(answer(model, x[7:8]), values[7:8])
    with torch.inference_mode():
        torch.testing.assert_close(answer(fitted(kind, x.clone()), x), values)
    short = {} if kind in (VAE, Flow) else {"steps": 10}
    samples = model.sample(50, **short)
    assert samples.shape == ((50, 3) if kind is SPEN else (50, 2, 3))
    assert samples.isfinite().all()
    assert torch.equal(samples, model.sample(50, **short))
    assert not torch.equal(samples, model.sample(50, seed=1, **short))
    dubito.save(model, tmp_path / "model")
    loaded = answer(dubito.load(tmp_path / "model"), x)
    assert torch.equal(loaded, values) if device == "cpu" else loaded.isfinite().all()
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("kind", KINDS)
def test_loaders_and_arrays_are_read_alike(kind):
    before, pairs = torch.get_rng_state(), list(zip(X, X[:, 0], strict=True))
    expected = answer(fitted(kind), X)
    for data in (DataLoader(pairs, 7), TensorDataset(X, X[:, 0])):
        torch.testing.assert_close(answer(kind(epochs=2).fit(data), data), expected)
    torch.testing.assert_close(answer(fitted(kind, X.bool().numpy()), X.numpy()), expected)
    assert torch.equal(before, torch.get_rng_state())


def test_loaders_that_do_not_give_one_tensor_are_refused():
    with pytest.raises(TypeError, match="as a dict, but"):
        VAE().fit(DataLoader([{"a": row} for row in X], 7))
    with pytest.raises(ValueError, match="Pad or crop"):
        VAE().fit(DataLoader([torch.ones(2), torch.ones(3)]))
    with pytest.raises(ValueError, match="no rows"):
        VAE().fit(DataLoader([]))
    with pytest.raises(TypeError, match="labels in the loader"):
        RBM().fit(DataLoader(X, 7, shuffle=True), X[:, 0, 0])


@pytest.mark.parametrize("kind", [VAE, Flow, generative.EnergyModel, ScoreModel])
def test_a_frame_in_any_units_gives_the_same_density(kind):
    import pandas

    x = torch.randn(40, 2, generator=torch.Generator().manual_seed(0)).double()
    frame = pandas.DataFrame(x.numpy() * [1e5, 1e-5] + [1e9, 0], columns=["a", "b"])
    model = fitted(kind, frame)
    torch.testing.assert_close(answer(model, frame), answer(fitted(kind, x), x), atol=1e-4, rtol=0)
    assert (answer(model, frame + 1e12) < -1e6).all()
    with pytest.raises(ValueError, match="in that order"):
        model.log_prob(frame[["b", "a"]])


@pytest.mark.parametrize("kind", [VAE, Flow, RBM])
def test_two_rows_of_one_column_are_enough(kind):
    model = fitted(kind, [0.0, 1.0])
    assert model.sample(3).shape == (3,)
    assert model.log_prob([1.0]).isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_bad_input_is_named_and_loses_nothing(kind):
    with pytest.raises(ValueError, match="not fitted"):
        answer(kind(), X)
    with pytest.raises(ValueError, match="epochs must be"):
        kind(epochs=0)
    model, broken = fitted(kind), X.clone()
    values, broken[4, 1, 1] = answer(model, X), torch.nan
    with pytest.raises(ValueError, match="NaN in row 4"):
        model.fit(*((broken, X[:, 0]) if kind is SPEN else (broken,)))
    with pytest.raises(ValueError, match="3 values each, but the fitted ones had 6"):
        answer(model, X[:, 0])
    with pytest.raises(ValueError, match=r"shape \(3, 2\), but the fitted ones had \(2, 3\)"):
        answer(model, X.mT)
    with pytest.raises(ValueError, match="number of rows must be"):
        model.sample(None)
    assert torch.equal(answer(model, X), values)


def test_a_fit_that_diverges_leaves_the_earlier_one():
    model = fitted(VAE)
    values, model.learning_rate = model.log_prob(X), 1e30
    with pytest.raises(ValueError, match="diverged"):
        model.fit(X)
    assert torch.equal(model.log_prob(X), values)


def test_own_networks_are_left_alone_and_given_again_to_load(tmp_path):
    def networks(activation=nn.ReLU):
        frozen = MLP([6, 8]).requires_grad_(False)
        encoder = nn.Sequential(nn.Flatten(), frozen, nn.BatchNorm1d(8), nn.Dropout(), MLP([8, 4]))
        return nn.ModuleList([encoder, nn.Sequential(MLP([2, 8]), activation(), MLP([8, 6]))])

    own, path = networks(), tmp_path / "model"
    before = copy.deepcopy(own.state_dict())
    model = VAE(encoder=own[0], decoder=own[1], epochs=20).fit(X)
    torch.testing.assert_close(own.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(model.parts.encoder[1].layers[0].weight, own[0][1].layers[0].weight)
    assert not torch.equal(model.parts.encoder[4].layers[0].weight, own[0][4].layers[0].weight)
    dubito.save(model, path)
    torch.testing.assert_close(dubito.load(path, networks()).log_prob(X), model.log_prob(X))
    with pytest.raises(ValueError, match=r"nn.ModuleList\(\[encoder, decoder\]\)"):
        dubito.load(path)
    with pytest.raises(ValueError, match="was a ReLU and is now a Tanh"):
        dubito.load(path, networks(nn.Tanh))


def test_a_convolutional_network_sees_images_and_is_left_alone():
    images = torch.randn(40, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.SiLU(), nn.Flatten(), nn.Linear(32, 1)).eval()
    before = copy.deepcopy(network.state_dict())
    model = generative.EnergyModel(network=network, epochs=3).fit(images.numpy())
    assert model.score(images).shape == images.shape
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert (network.training, type(network[3])) == (False, nn.Linear)
    assert all(p.grad is None and p.requires_grad for p in network.parameters())


@pytest.mark.slow
def test_a_new_process_loads_a_model(tmp_path):
    dubito.save(model := fitted(RBM), tmp_path / "model")
    script = "import sys, dubito; print(dubito.load(sys.argv[1]).log_prob([[1] * 6]).item())"
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model"])
    assert float(output) == pytest.approx(float(model.log_prob([[1] * 6])))


def test_densities_feed_the_likelihood_ratio():
    noise = torch.randn(3, 500, 2, generator=torch.Generator().manual_seed(0))
    model, background = (Flow(depth=2, epochs=2).fit(x) for x in (noise[0], 5 * noise[1]))
    near, far = (dubito.ood.likelihood_ratio(model, background, noise[2] + s) for s in (0, 6))
    assert near.quantile(0.99) < far.quantile(0.01)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind is not SPEN])
def test_densities_feed_the_detector(kind):
    generator = torch.Generator().manual_seed(0)
    causes = torch.rand(1500, 3, generator=generator) < 0.5
    x = causes.repeat_interleave(4, 1) ^ (torch.rand(1500, 12, generator=generator) < 0.02)
    # The same values in each column, but with no relation between the columns.
    odd = x.take_along_dim(torch.rand(1500, 12, generator=generator).argsort(0), 0)[:200]
    if kind in (Flow, ScoreModel, generative.EnergyModel):
        x, odd = (rows + 0.2 * torch.randn(rows.shape, generator=generator) for rows in (x, odd))
    model = kind(epochs=3 if x.is_floating_point() else 30).fit(x[:1000])
    if hasattr(model, "log_partition"):
        model.log_partition(steps=5)
    detector = dubito.ood.DensityDetector.fit(model, x[1000:1250])
    assert detector(x[1250:]).float().mean() < 0.05 + 4 * (2 * 0.05 / 250) ** 0.5
    assert detector(odd).float().mean() > 0.7


@pytest.mark.parametrize("kind", [VAE, Flow, generative.EnergyModel, ScoreModel])
def test_constant_columns_stay_constant_and_wild_rows_get_a_number(kind, tmp_path):
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)) / 1000
    x[:, 1] = 0.002
    dubito.save(fitted(kind, x), tmp_path / "model")
    model = dubito.load(tmp_path / "model")
    samples = model.sample(20, **({} if kind in (VAE, Flow) else {"steps": 10}))
    assert (samples == x[0]).all(0).tolist() == [False, True, False]
    assert answer(model, torch.tensor([[1e37, 0, -1e37]])) < -1e6


def test_large_whole_numbers_keep_their_digits():
    x = torch.randint(20, (200, 2), generator=torch.Generator().manual_seed(0))
    late = x + 1_700_000_000
    torch.testing.assert_close(
        answer(fitted(Flow, late), late), answer(fitted(Flow, x.double()), x)
    )


def test_a_network_may_hold_its_channels_last():
    images = torch.randn(20, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    network = nn.Sequential(nn.Conv2d(2, 3, 3), nn.SiLU(), nn.Flatten(), nn.Linear(12, 1))
    first, last = (
        generative.EnergyModel(network=network.to(memory_format=order), epochs=2)
        .fit(images)
        .score(images)
        for order in (torch.contiguous_format, torch.channels_last)
    )
    torch.testing.assert_close(first, last)


def test_networks_that_do_not_suit_an_autoencoder_are_named():
    with pytest.raises(TypeError, match="encoder gives a tuple, but must give one tensor"):
        VAE(encoder=nn.GRU(3, 2, batch_first=True)).fit(X)
    with pytest.raises(ValueError, match="decoder was given latents=3"):
        VAE(decoder=nn.Linear(5, 6)).fit(X)
