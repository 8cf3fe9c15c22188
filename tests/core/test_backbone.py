"""A fixed backbone runs once, and that changes no result."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import dubito
from dubito import likelihoods, methods
from dubito.core.backbone import head_inputs
from dubito.core.network import Network
from dubito.fitting import build_model
from tests.conformance import all_entries
from tests.zoo import ZOO, specimen

ROWS = 96


class Counted(nn.Conv1d):
    rows = 0

    def forward(self, x):
        Counted.rows += len(x)
        return super().forward(x)


class Pretrained(nn.Module):
    def __init__(self, head=None, finish=lambda outputs: outputs):
        super().__init__()
        torch.manual_seed(0)
        layers = Counted(2, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.AdaptiveAvgPool1d(1)
        self.backbone = nn.Sequential(*layers).requires_grad_(False)
        self.head, self.finish = head or nn.Sequential(nn.Flatten(), nn.Linear(8, 3)), finish

    def forward(self, x):
        return self.finish(self.head(self.backbone(x)))


@pytest.fixture
def data():
    Counted.rows = 0
    x = torch.randn(ROWS, 2, 12, generator=torch.Generator().manual_seed(0))
    y = torch.arange(ROWS) % 3
    return x + 2 * y[:, None, None] - 2, y


@pytest.mark.parametrize("form", ["pair", "loader", "rows"])
def test_training_a_head_reads_each_row_once(data, form):
    rows = [{"x": x, "labels": int(y)} for x, y in zip(*data, strict=True)]
    given = {"pair": data, "loader": DataLoader(rows, 16, shuffle=True), "rows": rows}[form]
    method = methods.Laplace(start=methods.MAP())
    posterior = dubito.fit(Pretrained(), given, likelihoods.Categorical(), method)
    assert Counted.rows < 2 * ROWS
    assert dubito.metrics.accuracy(posterior.predict(data[0]), data[1]) > 0.9


def test_the_gradient_is_that_of_the_whole_network(data):
    head = nn.Sequential(nn.Flatten(), nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3))
    whole = build_model(Pretrained(head), data, likelihoods.Categorical())
    short, full = whole.replace(skips_backbone=True).start(), whole.start()
    assert short.model.fused is not None
    assert full.model.fused is None
    for ours, expected in zip(*(s.model.value_and_grad(s.theta) for s in (short, full))):  # noqa: B905
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("entry", all_entries(), ids=lambda entry: entry.name)
def test_every_method_predicts_alike_from_features(data, entry, tmp_path):
    network = Pretrained()
    posterior = dubito.fit(network, data, likelihoods.Categorical(), entry.quick)
    dubito.save(posterior, tmp_path / "head.safetensors")
    expected = dubito.load(tmp_path / "head.safetensors", network).predict(data[0])
    for x in (data[0], head_inputs(posterior.network, data[0])):
        torch.testing.assert_close(posterior.predict(x).probs, expected.probs, atol=1e-5, rtol=0)


def test_a_calibrated_head_predicts_and_flags_in_one_pass(data):
    posterior = dubito.fit(Pretrained(), data, likelihoods.Categorical(), methods.Ensemble())
    calibrated = dubito.calibrate(posterior, data)
    x, Counted.rows = torch.cat([data[0], 30 * data[0].flip(1)[:10] ** 3]), 0
    p = calibrated.predict(x)
    assert Counted.rows == len(x)
    assert torch.equal(p.unfamiliar, calibrated.unfamiliarity(x) > calibrated.detector.limit)
    assert torch.equal(p.top[1], posterior.predict(x).top[1])


@pytest.mark.parametrize("finish", [lambda f: f.clamp(-99, 99), lambda f: 2 * f])
def test_work_after_the_head_is_never_dropped(data, finish):
    assert head_inputs(Network(Pretrained(finish=finish)), data[0]) is None


def test_a_squeezed_output_keeps_its_shape(data):
    head = nn.Sequential(nn.Flatten(), nn.Linear(8, 1))
    network = Network(Pretrained(head, lambda outputs: outputs.squeeze(1)))
    short = network.outputs(network.weights[None], head_inputs(network, data[0]))
    torch.testing.assert_close(short, network.outputs(network.weights[None], data[0]))


def test_augmented_rows_are_read_anew_in_each_pass(data):
    class Jittered(Dataset):
        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            return data[0][row] + 0.1 * torch.randn(2, 12), data[1][row]

    dubito.fit(Pretrained(), Jittered(), likelihoods.Categorical(), methods.MAP(epochs=5))
    assert Counted.rows > 5 * ROWS


def test_dropout_in_the_backbone_still_counts(data):
    network = Pretrained()
    network.backbone.insert(3, nn.Dropout(0.5))
    method = methods.Ensemble(methods.MCDropout(epochs=3), members=2)
    posterior = dubito.fit(network, data, likelihoods.Categorical(), method)
    member = dubito.calibrate(posterior.members[0], data)
    assert member.predict(data[0]).epistemic.min() > 0


def test_a_key_of_text_is_named(data):
    rows = [{"x": x, "path": "a.png", "labels": y} for x, y in zip(*data, strict=True)]
    with pytest.raises(TypeError, match=r"'path'.*drop"):
        dubito.fit(Pretrained(), rows, likelihoods.Categorical(), methods.MAP())


@pytest.mark.parametrize("name", ZOO)
def test_the_last_layer_of_any_network_predicts_alike_from_features(name):
    case = specimen(name)
    method = methods.Laplace(start=methods.MAP(epochs=3))
    posterior = dubito.fit(
        case.network, case.train, case.likelihood(), method, uncertain="last_layer"
    )
    x = case.test[0]
    expected = posterior.predict(x)
    found = posterior.predict(head_inputs(posterior.network, x) or x)
    torch.testing.assert_close(found.mean, expected.mean, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(found.epistemic, expected.epistemic, atol=1e-4, rtol=1e-3)
    assert len(dubito.calibrate(posterior, case.train).predict(x).unfamiliar) == len(expected)


def test_a_head_that_works_in_place_leaves_the_features_alone(data):
    class Head(nn.Linear):
        def forward(self, features):
            dropped = nn.functional.dropout(features, 0.2, self.training, inplace=True)
            return super().forward(dropped.flatten(1))

    posterior = dubito.fit(Pretrained(Head(8, 3)), data, likelihoods.Categorical(), methods.MAP())
    assert dubito.metrics.accuracy(posterior.predict(data[0]), data[1]) > 0.9


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 16), nn.Tanh())
        self.head = nn.Linear(16, 1)

    def forward(self, x, attention_mask, shift=None):
        logits = self.head(self.body(x)).squeeze(-1)
        return logits if shift is None else logits + shift


@pytest.mark.parametrize("method", [methods.MAP(epochs=3), methods.RankOne(epochs=3)])
def test_a_loaded_calibrated_head_follows_padding_and_other_arguments(data, method, tmp_path):
    network, x = Tagger(), {"x": data[0].mT, "attention_mask": torch.ones(ROWS, 12)}
    rows = x, (x["x"][..., 0] > 0).long()
    posterior = dubito.fit(network, rows, likelihoods.Bernoulli(), method, uncertain="last_layer")
    dubito.save(dubito.calibrate(posterior, rows), tmp_path / "file")
    calibrated = dubito.load(tmp_path / "file", network)
    padded = {name: torch.cat([part, 0 * part], 1) for name, part in x.items()}
    p = calibrated.predict(padded)
    torch.testing.assert_close(p.mean[:, :12], calibrated.predict(x).mean)
    assert torch.equal(p.unfamiliar, calibrated.unfamiliarity(padded) > calibrated.detector.limit)
    assert calibrated.predict(x | {"shift": -1e4}).mean.max() < 1e-3
