import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler

import dubito
from dubito import likelihoods, methods, priors
from dubito.core import checkpoints
from dubito.core.storage import SavedFile
from dubito.methods.sampling import chains
from tests.conformance import all_entries

QUICK = methods.MAP(epochs=2, batch_size=16)
USUAL = {"MAP", "SWAG", "MeanField", "MCDropout", "SGHMC", "NUTS"}


def problem(plain=False):
    """Unless it is plain, it has dropout and batch norm, which draw noise and keep statistics."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        middle = [] if plain else [nn.BatchNorm1d(6), nn.Dropout(0.2)]
        network = nn.Sequential(nn.Linear(3, 6), *middle, nn.Tanh(), nn.Linear(6, 1))
        x = torch.randn(48, 3)
        return network, (x, x.sum(1) + torch.randn(48) / 3)


def fit(method, network, data, **options):
    return dubito.fit(network, data, likelihoods.Gaussian(), method, **options)


def result(posterior):
    p = posterior.predict(problem()[1][0])
    return torch.stack([p.mean, p.epistemic, p.aleatoric])


class StoppedError(BaseException):
    pass


def in_stretches(run, monkeypatch, writes):
    """Stop `run` after every few writes, until it ends. Give its result, and the count of stops."""
    write, count = checkpoints.write, 0

    def write_and_stop(value, path):
        nonlocal count
        write(value, path)
        count += 1
        if count % writes == 0:
            raise StoppedError

    monkeypatch.setattr(checkpoints, "write", write_and_stop)
    for name in ("_SECONDS", "_WORK_PER_WRITE"):
        monkeypatch.setattr(checkpoints, name, 0)
    monkeypatch.setattr(chains, "_CHUNK_SECONDS", 0)
    for stops in range(200):
        try:
            return run(), stops
        except StoppedError:
            pass
    raise AssertionError("the run makes no progress")


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(e, id=e.name, marks=[] if e.name in USUAL else [pytest.mark.slow])
        for e in all_entries()
        if not isinstance(e.quick, methods.Laplace) or e.quick.start  # else it trains nothing
    ],
)
def test_every_method_resumes_to_the_same_result(entry, tmp_path, monkeypatch):
    try:
        expected = fit(entry.quick, *(case := problem()))
    except ValueError:  # It takes no batch norm.
        expected = fit(entry.quick, *(case := problem(plain=True)))
    resumed, stops = in_stretches(
        lambda: fit(entry.quick, *case, checkpoint=tmp_path), monkeypatch, 2
    )
    assert stops > 0
    assert torch.equal(result(resumed), result(expected))


@pytest.mark.parametrize(
    "method",
    [
        methods.NUTS(steps=24, max_depth=8, start=QUICK),
        methods.SGHMC(epochs=4, batch_size=16, cycles=2, start=QUICK),
        methods.Microcanonical(steps=9, start=None, evidence=methods.Annealing(steps=9)),
    ],
    ids=lambda method: type(method).__name__,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_compiled_chains_resume(method, tmp_path, monkeypatch):
    case, prior = problem(plain=True), priors.Normal(std=1.0)
    expected = fit(method, *case, prior=prior)
    resumed, stops = in_stretches(
        lambda: fit(method, *case, prior=prior, checkpoint=tmp_path), monkeypatch, 4
    )
    assert stops > 2
    assert torch.equal(resumed.theta, expected.theta)
    assert resumed.evidence == expected.evidence


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_shuffling_loader_resumes_within_a_pass(own_generator, tmp_path, monkeypatch):
    network, data = problem()

    def run(**options):
        generator = torch.Generator().manual_seed(1) if own_generator else None
        order = SubsetRandomSampler(range(48), generator)  # or the rows would be held as tensors
        loader = DataLoader(list(zip(*data, strict=True)), 10, sampler=order)
        return fit(methods.SGHMC(chains=1, epochs=2, start=QUICK), network, loader, **options)

    resumed, _ = in_stretches(lambda: run(checkpoint=tmp_path), monkeypatch, 3)
    assert torch.equal(resumed.theta, run().theta)


LONG = methods.SGHMC(chains=2, epochs=150, batch_size=16, start=QUICK)


def test_a_run_killed_outright_resumes(tmp_path):
    """It has finished its training and its warm-up, and is killed while it draws."""
    program = (
        "import sys; from tests.core.test_checkpoints import *;"
        "checkpoints._SECONDS = checkpoints._WORK_PER_WRITE = chains._CHUNK_SECONDS = 0;"
        "fit(LONG, *problem(), checkpoint=sys.argv[1])"
    )
    child = subprocess.Popen(
        [sys.executable, "-c", program, tmp_path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    stage = tmp_path / "process-0-stage-3.safetensors"
    while not stage.exists() and child.poll() is None:
        time.sleep(0.002)
    child.kill()
    assert child.wait() == -signal.SIGKILL
    assert 0 < SavedFile.open(stage).build()[0] < 225
    assert torch.equal(
        fit(LONG, *problem(), checkpoint=tmp_path).theta, fit(LONG, *problem()).theta
    )
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("part", ["seed", "method", "data", "network", "prior", "validation data"])
def test_the_checkpoint_of_another_run_is_refused(part, tmp_path):
    network, (x, y) = problem(plain=True)
    fit(QUICK, network, (x, y), checkpoint=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    x[-1, -1] += part == "data"
    network[0].bias.data += part == "network"
    options = {
        "seed": {"seed": 1},
        "prior": {"prior": priors.Normal(std=2.0)},
        "validation data": {"validation": (x, y)},
    }
    method = methods.MAP(epochs=3, batch_size=16) if part == "method" else QUICK
    with pytest.raises(ValueError, match=f"another run: the {part} was"):
        fit(method, network, (x, y), checkpoint=tmp_path, **options.get(part, {}))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_same_weights_under_another_dropout_rate_are_another_run(tmp_path):
    network, data = problem()
    fit(QUICK, network, data, checkpoint=tmp_path)
    network[2].p = 0.5
    with pytest.raises(ValueError, match="another run: the architecture was"):
        fit(QUICK, network, data, checkpoint=tmp_path)


def test_other_files_are_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, notes):
        with pytest.raises(ValueError, match="new or empty folder"):
            fit(QUICK, *problem(), checkpoint=path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_damaged_stage_is_refused(tmp_path):
    fit(QUICK, *problem(), checkpoint=tmp_path)
    stage = tmp_path / "process-0-stage-0.safetensors"
    stage.write_bytes(stage.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cut short"):
        fit(QUICK, *problem(), checkpoint=tmp_path)
