"""Every method, with its defaults, learns a curve and is unsure where it should be."""

from functools import cache

import pytest
import torch

import dubito
from dubito import likelihoods
from tests.conformance import all_entries

ENTRIES = {entry.name: entry for entry in all_entries()}
NOISE = 0.2


def curve(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    x = 4 * torch.rand(rows, 1, generator=generator) - 2
    return x, torch.sin(1.5 * x[:, 0]) + NOISE * torch.randn(rows, generator=generator)


@cache
def fitted(name, rows):
    network = dubito.nn.MLP([1, 24, 24, 1])
    return dubito.fit(network, curve(rows, 0), likelihoods.Gaussian(), ENTRIES[name].default)


def named(promise):
    """Methods that run on the fused kernel, or train nothing, are quick enough for `make test`."""
    return [
        pytest.param(name, marks=[] if entry.whole_zoo or name == "MAP" else [pytest.mark.slow])
        for name, entry in ENTRIES.items()
        if entry.default is not None and promise(entry)
    ]


@pytest.mark.parametrize("name", named(lambda entry: True))
def test_defaults_find_the_curve_and_its_noise(name):
    x, y = curve(2000, 1)
    p = fitted(name, 400).predict(x)
    lower, upper = p.interval(0.9)
    assert (p.mean - y).square().mean().sqrt() < 1.2 * NOISE
    assert 0.84 < ((lower <= y) & (y <= upper)).float().mean() < 0.97


@pytest.mark.parametrize("name", named(lambda entry: entry.learns))
def test_more_data_leave_less_doubt(name):
    x, _ = curve(200, 1)
    few, many = (fitted(name, rows).predict(x).epistemic.mean() for rows in (15, 400))
    assert many < few / 1.5


@pytest.mark.parametrize("name", named(lambda entry: entry.wary))
def test_doubt_grows_away_from_the_data(name):
    x, _ = curve(200, 1)
    near, far = (fitted(name, 400).predict(z).epistemic.mean() for z in (x, x + 5 * x.sign()))
    assert far > 4 * near
