import copy
import dataclasses
import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import dubito
from dubito import files, likelihoods, methods
from dubito.core import storage
from dubito.core.distributions import Bell
from dubito.nn import MLP

X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1)


def own_network(seed=0, activation=nn.ReLU):
    return nn.Sequential(MLP([3, 8], seed=seed), activation(), MLP([8, 1], seed=seed))


def fit(network, likelihood=None, **options):
    method = methods.Ensemble(members=2, epochs=2)
    return dubito.fit(network, (X, Y), likelihood or likelihoods.Gaussian(), method, **options)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    dubito.save(fit(MLP([3, 8, 1])), path)
    return path


def test_a_new_process_gives_the_same_predictions(path):
    script = """
import sys, torch, dubito
print(dubito.load(sys.argv[1]).predict(torch.ones(2, 3)).std.tolist())
"""
    output = subprocess.run([sys.executable, "-c", script, path], check=True, capture_output=True)
    assert json.loads(output.stdout) == fit(MLP([3, 8, 1])).predict(torch.ones(2, 3)).std.tolist()


def test_another_network_is_refused_by_its_first_difference(path):
    dubito.save(fit(own_network(), uncertain="last_layer"), path)
    with pytest.raises(ValueError, match=r"'0\.layers\.0\.weight' was .* and is now"):
        dubito.load(path, own_network(seed=1))
    with pytest.raises(ValueError, match="was a ReLU and is now a Tanh"):
        dubito.load(path, own_network(activation=nn.Tanh))
    with pytest.raises(ValueError, match="not the network"):
        dubito.load(path, MLP([3, 1]))
    with pytest.raises(ValueError, match=r"dubito.load\(path, network\)"):
        dubito.load(path)


def test_a_file_holds_only_what_differs_from_the_network(path):
    network = nn.Sequential(MLP([3, 300, 300]), MLP([300, 1]))
    dubito.save(fit(network, uncertain="last_layer"), path)
    assert path.stat().st_size < 10_000


def test_weights_that_were_all_replaced_need_only_the_architecture(path):
    def build(seed):
        return nn.Sequential(MLP([3, 8], seed=seed), nn.BatchNorm1d(8), MLP([8, 1], seed=seed))

    posterior = fit(build(0))
    dubito.save(posterior, path)
    assert torch.equal(dubito.load(path, build(1)).predict(X).mean, posterior.predict(X).mean)


def test_values_come_back_as_they_were(path):
    whole = torch.arange(6.0)
    view = whole.view(2, 3).T
    value = {
        "plain": [None, True, 1, 0.1, float("inf"), "é", (1, [2])],
        3: np.array(["a", "bc"]),
        "views": (view, view, view[1:], torch.zeros(0), torch.ones(2, dtype=torch.bfloat16)),
        "one memory": (whole, whole.view(3, 2), whole[:2]),
        "no stride": torch.tensor(7).expand(1),
        "arrays": (np.arange(3, dtype=np.int32), np.array([1, "a"], dtype=object)),
    }
    dubito.save(value, path)
    loaded = dubito.load(path)
    assert repr(loaded) == repr(value)
    assert loaded["views"][0] is loaded["views"][1]


@dubito.saved
@dataclasses.dataclass(frozen=True)
class Proportional(likelihoods.Likelihood):
    share: float = 0.1

    def distribution(self, outputs, noise):
        mean = self.shaped(outputs)
        return Bell(mean, 0.1 + self.share * mean.abs())


def test_a_users_own_likelihood_is_saved_once_registered(path, monkeypatch):
    posterior = fit(MLP([3, 8, 1]), Proportional(0.3))
    dubito.save(posterior, path)
    assert torch.equal(dubito.load(path).predict(X).std, posterior.predict(X).std)
    monkeypatch.delitem(storage._KINDS, "Proportional")
    with pytest.raises(ValueError, match="Proportional, which is not registered"):
        dubito.load(path)
    with pytest.raises(TypeError, match=r"@dubito\.saved"):
        dubito.save(posterior, path)


def test_an_object_can_be_read_and_written_unbuilt(path):
    original = dubito.load(path)
    root = files.load_unbuilt(path, ["DrawsPosterior"])
    assert root.kind == "DrawsPosterior"
    assert torch.equal(root.state["theta"], original.theta)
    dubito.save(root, path)
    assert torch.equal(dubito.load(path).predict(X).std, original.predict(X).std)


def test_the_search_of_the_source_names_each_kinds_module():
    for home in {*files._homes().values(), files._METHODS_HOME}:
        importlib.import_module(home)
    assert files._homes()
    for kind, home in files._homes().items():
        assert storage._KINDS[kind].__module__ == home


@pytest.mark.parametrize(
    ("name", "unneeded"),
    [
        ("regressor", "dubito.gp dubito.classical dubito.generative matplotlib"),
        ("poisson", "dubito.gp dubito.classical dubito.tables sklearn numba"),
        ("vae-of-bits", "dubito.gp dubito.classical dubito.tables sklearn"),
        ("methods", "dubito.gp dubito.classical dubito.generative sklearn"),
    ],
)
def test_loading_imports_only_what_the_file_needs(name, unneeded):
    script = "import sys, dubito; dubito.load(sys.argv[1]); print(*sys.modules)"
    path = Path(__file__).parent / "saved" / "version-1" / f"{name}.safetensors"
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert not set(output.split()) & set(unneeded.split())


def test_what_would_not_load_is_not_saved(path, monkeypatch):
    before, nested = path.read_bytes(), []
    for _ in range(260):
        nested = [nested]
    with pytest.raises(ValueError, match="would not load again: it is nested"):
        dubito.save(nested, path)
    with pytest.raises(TypeError, match=r"DrawsPosterior\.statistics must be"):
        dubito.save(dataclasses.replace(dubito.load(path), statistics={"mean": "text"}), path)
    monkeypatch.setattr(storage, "_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match="a file holds 1,000"):
        dubito.save(["word"] * 1000, path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("header", "message"),
    [(None, "dubito did not write"), ({"format": "dubito", "version": "2"}, "format version 2")],
)
def test_foreign_and_newer_files_are_refused_by_name(path, header, message):
    safetensors.torch.save_file({"weight": X}, path, header)
    with pytest.raises(ValueError, match=message):
        dubito.load(path)


def test_a_pickle_is_refused_and_a_missing_file_is_named(path):
    torch.save(own_network(), path)
    with pytest.raises(ValueError, match="not a saved dubito model"):
        dubito.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        dubito.load(path.with_name("absent"))


def test_an_interrupted_write_leaves_the_old_file(path):
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), storage.replacing(path) as temporary:
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_write_is_an_os_error_and_leaves_the_old_file(path):
    resource, before = pytest.importorskip("resource"), path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError, match="Cannot write"):
            dubito.save(torch.zeros(2**23), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_file_has_the_usual_permissions_or_those_it_had(path):
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode
    for each in path, plain:
        each.chmod(0o640)
    dubito.save(X, path)
    assert path.stat().st_mode == plain.stat().st_mode


def test_a_posterior_can_be_copied():
    posterior = fit(own_network())
    assert torch.equal(copy.deepcopy(posterior).predict(X).mean, posterior.predict(X).mean)
