import copy
import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from torch import distributions
from torch.nn import functional

from dubito.fused import dense
from dubito.fused.dense import DenseModel
from dubito.fused.spec import Activation, GroupedNormal, Head, Layer

HEADS = [
    *itertools.product(["gaussian", "student"], ["fixed", "learned", "exp", "softplus"]),
    *itertools.product(["categorical", "bernoulli", "poisson"], ["fixed"]),
]


def problem(seed, widths, activations, family="gaussian", scale="fixed", rows=70, chains=2):
    """The arguments of a DenseModel, and parameters. `widths` ends with the targets or classes."""
    random = np.random.default_rng(seed)
    targets = widths[-1]
    widths = [*widths[:-1], targets * (2 if scale in ("exp", "softplus") else 1)]
    layers, spread, groups = [], [], []
    for inputs, outputs, activation in zip(widths, widths[1:], activations, strict=False):
        start, biased = len(spread), random.random() < 0.7
        bias = start + inputs * outputs if biased else None
        layers.append(Layer(inputs, outputs, start, bias, activation, slope=0.2))
        spread += [inputs**-0.5] * (inputs + biased) * outputs
        by_column = random.integers(-1, 4, (1 if random.random() < 0.5 else outputs, inputs))
        groups += [*np.broadcast_to(by_column, (outputs, inputs)).flat, *[-1] * biased * outputs]
    floor = random.uniform(0, 0.3, targets) if random.random() < 0.5 else None
    df = random.uniform(1, 30) if family == "student" else None
    head = Head(family, scale, random.uniform(0.5, 2, targets), floor, df)
    head = head if family in ("gaussian", "student") else Head(family)
    own = targets * (scale == "learned")
    spread, groups = np.array(spread + [0.5] * own), np.array(groups + [-1] * own)
    mean = 0.1 * random.normal(size=(random.choice([1, chains]), len(spread)))
    prior = GroupedNormal(mean, random.uniform(0.5, 2, len(spread)), groups, 0.5, 0.05)
    y = {
        "categorical": random.integers(-1, targets, (rows, 1)),
        "bernoulli": random.integers(-1, 2, (rows, targets)),
        "poisson": random.poisson(3, (rows, targets)),
    }.get(family, random.normal(size=(rows, targets)))
    x = random.normal(size=(rows, widths[0]))
    weights = random.uniform(0, 2, rows) if random.random() < 0.5 else None
    theta = (spread * random.normal(size=(chains, len(spread)))).astype(np.float32)
    return [layers, head, prior, x.astype(np.float32), y.astype(np.float32), weights], theta


def row_densities(head, theta, outputs, y):
    if head.family == "categorical":
        return -functional.cross_entropy(outputs, y[:, 0].long(), ignore_index=-1, reduction="none")
    if head.family == "bernoulli":
        losses = functional.binary_cross_entropy_with_logits(outputs, y, reduction="none")
        return -(losses * (y >= 0)).sum(1)
    if head.family == "poisson":
        return (y * outputs - outputs.exp() - torch.lgamma(y + 1)).sum(1)
    targets, df = y.shape[1], head.df
    scale = {
        "fixed": torch.from_numpy(head.std),
        "learned": theta[-targets:].exp(),
        "exp": outputs[:, targets:].exp(),
        "softplus": functional.softplus(outputs[:, targets:]),
    }[head.scale]
    scale = (scale**2 + (0 if head.floor is None else torch.from_numpy(head.floor))).sqrt()
    if head.family == "gaussian":
        return distributions.Normal(outputs[:, :targets], scale).log_prob(y).sum(1)
    return distributions.StudentT(df, outputs[:, :targets], scale).log_prob(y).sum(1)


def autograd(arguments, thetas, rows=None, weight=1.0):
    layers, head, prior, x, y, weights = arguments
    rows = np.arange(len(x)) if rows is None else rows
    rows = np.broadcast_to(rows, (len(thetas), rows.shape[-1]))
    weights = np.ones(len(x)) if weights is None else weights
    thetas = torch.tensor(thetas, dtype=torch.float64, requires_grad=True)
    values = []
    for chain, (theta, chosen) in enumerate(zip(thetas, rows, strict=True)):
        h = torch.from_numpy(x[chosen]).double()
        for layer in layers:
            h = h @ theta[layer.weight :][: layer.inputs * layer.outputs].view(layer.outputs, -1).T
            if layer.bias is not None:
                h = h + theta[layer.bias :][: layer.outputs]
            if layer.activation == "leaky_relu":
                h = functional.leaky_relu(h, layer.slope)
            elif layer.activation != "identity":
                h = getattr(functional, layer.activation)(h)
        densities = row_densities(head, theta, h, torch.from_numpy(y[chosen]).double())
        mean = torch.from_numpy(prior.mean[chain % len(prior.mean)])
        q = torch.from_numpy(prior.precision) * (theta - mean) ** 2
        value = (
            weight * densities @ torch.from_numpy(weights[chosen]) - q[prior.groups < 0].sum() / 2
        )
        for group in range(prior.groups.max() + 1):
            members = q[prior.groups == group]
            value = (
                value - (prior.shape + len(members) / 2) * (prior.rate + members.sum() / 2).log()
            )
        values.append(value)
    values = torch.stack(values)
    return values.detach().numpy(), torch.autograd.grad(values.sum(), thetas)[0].numpy()


def assert_matches(arguments, theta, rows=None, weight=1.0, tolerance=2e-5):
    values, gradients = DenseModel(*arguments).value_and_grad(theta, rows, weight)
    expected_values, expected = autograd(arguments, theta, rows, weight)
    np.testing.assert_allclose(values, expected_values, rtol=tolerance, atol=tolerance)
    largest = np.abs(expected).max(axis=1, keepdims=True)
    np.testing.assert_allclose(gradients / largest, expected / largest, rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("family", "scale"), HEADS)
def test_equals_autograd_on_random_networks(seed, family, scale):
    seed = 100 * HEADS.index((family, scale)) + seed
    random = np.random.default_rng(seed)
    hidden = random.choice([1, 3, 7, 16, 23, 50], random.integers(0, 4)).tolist()
    widths = [int(random.choice([1, 5, 16, 17, 70])), *hidden, int(random.integers(1, 6))]
    activations = [*random.choice(get_args(Activation), len(hidden)), "identity"]
    count = int(random.choice([1, 20, 32, 257, 600]))
    arguments, theta = problem(seed, widths, activations, family, scale, count)
    assert_matches(arguments, theta)
    assert_matches(arguments, theta, random.integers(0, count, 45), 3.5)
    assert_matches(arguments, theta, random.integers(0, count, (2, 300)), 0.25)


@pytest.mark.parametrize("activation", get_args(Activation))
@pytest.mark.parametrize("size", [1e-3, 1, 300])
def test_each_activation_hidden_and_last(activation, size):
    arguments, theta = problem(1, [4, 9, 2], [activation, activation])
    arguments[3] *= size
    assert_matches(arguments, theta, tolerance=1e-4)


@pytest.mark.parametrize(("family", "scale"), HEADS)
@pytest.mark.parametrize("output", [-200.0, -60.0, 60.0, 200.0])
def test_extreme_outputs_stay_finite(family, scale, output):
    if family == "poisson":
        output = min(output, 70.0)
    (layers, head, prior, x, y, weights), theta = problem(2, [1, 2], ["identity"], family, scale)
    theta[:, : layers[0].outputs] = output * np.linspace(1, 0.5, layers[0].outputs)
    head = head if head.std is None else replace(head, floor=np.array([0.01, 0.1]))
    assert_matches([layers, head, prior, np.ones_like(x), y, weights], theta, tolerance=1e-4)


@pytest.mark.parametrize("activation", get_args(Activation))
@pytest.mark.parametrize(("family", "scale"), HEADS[3::2])
def test_nan_propagates_in_its_own_chain_and_leaves_no_trace(activation, family, scale):
    arguments, theta = problem(3, [3, 5, 2], [activation, "identity"], family, scale)
    arguments[3][5, 1] = np.nan
    arguments[4][5] = 1
    model, rows = DenseModel(*arguments), np.array([[4, 5, 6], [1, 2, 3]])
    values, gradients = model.value_and_grad(theta, rows)
    assert np.isnan(values[0]) and np.isnan(gradients[0]).any()
    assert np.isfinite(values[1]) and np.isfinite(gradients[1]).all()


@pytest.fixture
def large():
    threads = torch.get_num_threads()
    yield problem(4, [70, 32, 1], ["tanh", "identity"], "student", "exp", rows=15_001, chains=3)
    torch.set_num_threads(threads)


def test_result_is_the_same_on_any_number_of_threads(large):
    arguments, theta = large
    assert_matches(arguments, theta)
    model, results = DenseModel(*arguments), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        results.append(model.value_and_grad(theta))
    with ThreadPoolExecutor(4) as pool:
        results += pool.map(model.value_and_grad, [theta] * 8)
    for result in results:
        np.testing.assert_equal(result, results[0])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_works_after_fork(large):
    arguments, theta = large
    torch.set_num_threads(2)
    model = DenseModel(*arguments)
    expected = model.value_and_grad(theta)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_equal(model.value_and_grad(theta), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_table_too_large_to_copy(monkeypatch):
    monkeypatch.setattr(dense, "_TILED_BYTES", 0)
    assert_matches(*problem(5, [37, 8, 1], ["relu", "identity"], rows=555))


def test_copies_stand_alone():
    arguments, theta = problem(6, [3, 4, 1], ["relu", "identity"])
    model = DenseModel(*arguments)
    before = model.value_and_grad(theta)
    arguments[2] = replace(arguments[2], precision=10 * arguments[2].precision)
    other = model.with_prior(arguments[2])
    np.testing.assert_equal(
        other.value_and_grad(theta), DenseModel(*arguments).value_and_grad(theta)
    )
    np.testing.assert_equal(copy.deepcopy(model).value_and_grad(theta), before)
    np.testing.assert_equal(model.value_and_grad(np.asfortranarray(theta, float)), before)


def test_groups_in_long_runs_that_ignore_the_layers():
    arguments, theta = problem(5, [70, 90, 2], ["relu", "identity"])
    lengths = [5000, 3, 64, 700, theta.shape[1] - 5767]
    arguments[2] = replace(arguments[2], groups=np.repeat([1, 0, -1, 1, 2], lengths))
    assert_matches(arguments, theta)


def test_no_rows_leaves_the_prior():
    assert_matches(*problem(7, [3, 4, 1], ["relu", "identity"]), rows=np.zeros(0, dtype=np.int64))


def test_denormals_work_afterwards():
    arguments, theta = problem(8, [3, 1], ["identity"])
    DenseModel(*arguments).value_and_grad(theta)
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_refuses_what_would_read_out_of_bounds():
    arguments, theta = problem(9, [3, 4, 1], ["relu", "identity"])
    model = DenseModel(*arguments)
    with pytest.raises(ValueError, match="Expected parameters"):
        model.value_and_grad(theta[:, 1:])
    with pytest.raises(ValueError, match="Expected rows"):
        model.value_and_grad(theta, np.zeros((3, 5), dtype=np.int64))
    for row in (-1, 70):
        with pytest.raises(IndexError, match="from 0 to 69"):
            model.value_and_grad(theta, np.array([0, row]))
    with pytest.raises(ValueError, match="do not fit"):
        DenseModel(*arguments[:3], arguments[3][:, 1:], arguments[4])
