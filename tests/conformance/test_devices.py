"""Every method on a pretend accelerator: no tensor on the wrong side, and no waiting in a loop."""

import dataclasses
import zlib

import pytest
import torch

import dubito
from dubito import methods
from dubito.core.data import TensorData
from tests.conformance import all_entries
from tests.conformance.remote import REMOTE, remote_device
from tests.zoo import ZOO, specimen

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ENTRIES = {entry.name: entry for entry in all_entries()}


def pairs():
    """`make test` gives each method one network, and `make test-all` the rest."""
    for entry in ENTRIES.values():
        taken = [name for name in ZOO if name not in entry.refuses]
        usual = taken[zlib.crc32(entry.name.encode()) % len(taken)]
        for name in taken:
            yield pytest.param(entry.name, name, marks=[] if name == usual else [pytest.mark.slow])


def fit(method, case):
    return dubito.fit(case.network, case.train, case.likelihood(), method, device=REMOTE)


@pytest.mark.parametrize(("entry", "name"), list(pairs()))
def test_every_tensor_is_on_the_networks_device(entry, name):
    case = specimen(name)
    with remote_device():
        posterior = fit(ENTRIES[entry].quick, case)
        p = posterior.predict(case.test[0])
        results = [p.mean, p.epistemic, p.log_prob(case.test[1]), p.sample(2)]
        results += [p.prediction_set(0.9)] if p.classes else p.interval(0.9)
        results += [p.sample_functions(2), *posterior.sample_weights(2).values()]
        assert {result.device for result in results} == {REMOTE}


def lasting(method, steps):
    """The method with that many gradients in each of its loops, on 64 rows."""
    changes = {"epochs": steps // 4, "batch_size": 16}
    changes |= {"chains": 1, "start": methods.MAP(epochs=1)}
    if isinstance(method, methods.Subspace):
        changes |= {"sampler": lasting(method.sampler, steps)}
    changes |= {
        methods.Microcanonical: {"steps": steps},
        methods.HMC: {"steps": 2, "leaps": steps // 2},
        methods.NUTS: {"steps": steps // 4},
    }.get(type(method), {})
    return dataclasses.replace(method, **{k: v for k, v in changes.items() if hasattr(method, k)})


def repeated_waits(method, name):
    """The lines that wait more often when the steps are doubled. Each phase of either run looks for
    divergence 20 times, and a learned noise takes two phases."""
    case, counts = specimen(name), []
    for steps in (80, 160) if name == "heteroscedastic" else (20, 40):
        with remote_device() as waits:
            fit(lasting(method, steps), case)
        counts.append(waits)
    return counts[1] - counts[0]


@pytest.mark.parametrize("name", ["cnn", pytest.param("heteroscedastic", marks=pytest.mark.slow)])
@pytest.mark.parametrize("entry", [name for name in ENTRIES if not name.startswith("Laplace")])
def test_no_step_waits_for_the_device(entry, name):
    waits = repeated_waits(ENTRIES[entry].quick, name)
    # Trajectories are looked at once in 32 leaps, and a head's basis is renewed once in 10 steps.
    most = 12 if name == "heteroscedastic" else 3
    assert not {line: count for line, count in waits.items() if count > most}


@pytest.mark.parametrize("curvature", ["diagonal", "kronecker", "low_rank", "full"])
def test_no_batch_of_laplaces_pass_waits_for_the_device(curvature, monkeypatch):
    case, batches, counts = specimen("cnn"), TensorData.batches, []
    for size in (16, 8):
        monkeypatch.setattr(
            TensorData, "batches", lambda data, _, shuffle=None, n=size: batches(data, n, shuffle)
        )
        with remote_device() as waits:
            fit(methods.Laplace(curvature), case)
        counts.append(waits)
    # Tuning the prior counts the targets in each block of its few trial rows.
    assert not [line for line in counts[1] - counts[0] if "tuning" not in line]


@pytest.mark.parametrize(
    "wait",
    [bool, float, torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero, lambda x: x[x > 0]],
)
def test_the_pretence_sees_a_wait(wait):
    with remote_device() as waits:
        x = torch.ones(1, device=REMOTE) + 1
        assert not waits
        wait(x)
    assert waits


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: x.numpy(),
    ],
)
def test_the_pretence_sees_a_tensor_on_the_wrong_side(mistake):
    with remote_device(), pytest.raises(AssertionError):
        mistake(torch.ones(2, device=REMOTE))
