"""Every method with its defaults, on one network for MNIST and one for UCI regression.

DUBITO_METHODS="SWAG,MCDropout" picks some of them. Nothing is cached. Times are CPU seconds on one
thread, and a method that needs more than DUBITO_LIMIT of them (default 30) is stopped.
"""

import copy
import dataclasses
import inspect
import itertools
import os
import resource
import subprocess
import time
from functools import partial

import numpy as np
import torch
from torch import nn

import dubito
from benchmarks import data
from benchmarks.harness import added_gib, case, isolated, side_by_side
from dubito import likelihoods, methods, metrics

EPOCHS, BATCH = 5, 128
PLAIN = "plain PyTorch"
SETTINGS = {"MCDropout": {"rate": 0.05}}  # the networks here have no dropout of their own


def exported():
    """Every method, by name."""
    kinds = {
        name: kind
        for name, kind in (vars(methods) | vars(dubito.nn)).items()
        if inspect.isclass(kind)
        and issubclass(kind, methods.Method)
        and not inspect.isabstract(kind)
    }
    return {name: kinds[name](**SETTINGS.get(name, {})) for name in sorted(kinds)}


def chosen(names):
    wanted = os.environ.get("DUBITO_METHODS", "").split(",")
    if unknown := set(filter(None, wanted)) - {PLAIN, *exported()}:
        raise ValueError(f"No method {', '.join(unknown)}. There are: {', '.join(exported())}.")
    return [name for name in names if name in wanted or not any(wanted)]


def limited(function, name):
    """One method's row, from a process of its own."""
    try:
        return isolated(_within_limit, function, name).value
    except subprocess.CalledProcessError as error:
        return {"method": name, "note": "over the time limit" if error.returncode < 0 else "failed"}


def _within_limit(function, name):
    limit = int(time.process_time()) + int(os.environ.get("DUBITO_LIMIT", 30))
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))
    row = {"method": name} | function(name)
    print(row)  # to standard error, as progress
    return row


def measured(function):
    """A call's value, its CPU seconds and the memory that it adds."""
    values, start = [], time.process_time()
    memory = added_gib(lambda: values.append(function()))
    return values[0], time.process_time() - start, 1024 * memory


# MNIST


def mnist_tensors(validation=False):
    """Training and test pairs. To tune on, `validation` holds out 10,000 training rows instead."""
    x, y, x_test, y_test = map(torch.from_numpy, data.mnist())
    if validation:
        x, y, x_test, y_test = x[:50_000], y[:50_000], x[50_000:], y[50_000:]
    return (x.flatten(1), y), (x_test.flatten(1), y_test)


def mnist_network():
    return dubito.nn.MLP([784, 128, 10])


def train_plainly(network, train, epochs=EPOCHS, rate=3e-3, batch=BATCH):
    """AdamW under a cosine schedule, in PyTorch alone."""
    (x, y), generator = train, torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(network.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * -(-len(y) // batch))
    for _ in range(epochs):
        for rows in torch.randperm(len(y), generator=generator).split(batch):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
    return network


def fit_mnist(method, train, network=None):
    """For EPOCHS epochs. Laplace and methods with no epochs start from the plain network, and full
    covariance is over its last layer. Their time includes its training."""
    network, last_layer = network or mnist_network(), type(method).__name__ == "FullCovariance"
    trains = hasattr(method, "epochs") and not isinstance(method, methods.Laplace)
    if last_layer or not trains:
        network = train_plainly(network, train)
    if trains:
        method = dataclasses.replace(method, epochs=EPOCHS)
    uncertain = "last_layer" if last_layer else None
    return dubito.fit(network, train, likelihoods.Categorical(), method, uncertain=uncertain)


def mnist_row(name):
    train, (x, y) = mnist_tensors()
    unfamiliar = torch.from_numpy(
        np.concatenate([data.fashion_mnist().x_test[:4000], data.notmnist()])
    )
    few = (train[0][:256], train[1][:256])  # to import and compile whatever is needed
    train_plainly(mnist_network(), few, 1)
    dubito.fit(mnist_network(), few, likelihoods.Categorical(), methods.MAP(epochs=1))
    if name == PLAIN:
        network, seconds, memory = measured(lambda: train_plainly(mnist_network(), train))

        def predict(inputs):
            return dubito.Predictive.from_logits(network(inputs))
    else:
        posterior, seconds, memory = measured(lambda: fit_mnist(exported()[name], train))
        predict = posterior.predict
    p, predicting, more = measured(lambda: with_summary(predict(x)))
    far = predict(unfamiliar.flatten(1))
    return {
        "accuracy %": 100 * metrics.accuracy(p, y),
        "NLL": metrics.nll(p, y),
        "ECE %": 100 * metrics.ece(p, y),
        "AUROC, entropy": metrics.auroc(p.epistemic + p.aleatoric, far.epistemic + far.aleatoric),
        "AUROC, epistemic": metrics.auroc(p.epistemic, far.epistemic),
        "fit s": round(seconds, 1),
        "predict s": round(predicting, 2),
        "MiB": round(max(memory, more)),
    }


def with_summary(predictive):
    assert predictive.epistemic is not None
    return predictive


@case
def mnist():
    """MLP 784-128-10, 5 epochs. Unfamiliar rows: 4,000 each of Fashion-MNIST and notMNIST."""
    for name in chosen([PLAIN, *exported()]):
        yield limited(mnist_row, name)


# UCI


def standardized(split):
    """Training and test pairs, with standardised inputs and targets in their own units."""
    center, spread = split.x_train.mean(0), split.x_train.std(0)
    spread[spread < 1e-9] = 1
    x, x_test = ((rows - center) / spread for rows in (split.x_train, split.x_test))
    x, y, x_test, y_test = (
        torch.tensor(a).float() for a in (x, split.y_train, x_test, split.y_test)
    )
    return (x, y), (x_test, y_test)


def uci_row(name):
    method = methods.Laplace(start=methods.MAP()) if name == "Laplace" else exported()[name]
    row, each = {}, []
    for table in ("boston", "concrete", "energy"):
        train, (x, y) = standardized(data.uci(table))
        network = dubito.nn.MLP([x.shape[1], 50, 1])
        fit = partial(dubito.fit, network, train, likelihoods.Gaussian(), method)
        posterior, seconds, memory = measured(fit)
        noise = torch.randn(1000, x.shape[1], generator=torch.Generator().manual_seed(0))
        p, far = posterior.predict(x), posterior.predict(noise)
        row[f"NLL {table}"] = round(metrics.nll(p, y), 2)
        error, area = metrics.rmse(p, y) / train[1].std(), metrics.auroc(p.epistemic, far.epistemic)
        each.append([error, metrics.coverage(p, y, 0.9), area, seconds, memory])
    error, covered, area, seconds, memory = np.array(each).T
    return row | {
        "RMSE / std": round(error.mean(), 3),
        "90% covers": round(100 * covered.mean(), 1),
        "AUROC, epistemic": round(area.mean(), 3),
        "fit s": round(np.median(seconds), 1),  # the first fit also pays for imports
        "MiB": round(np.median(memory)),
    }


@case
def uci():
    """50 ReLU units and `Gaussian()`, on the first split of three sets. Unfamiliar rows are
    independent normals with the columns' means and variances."""
    for name in chosen(exported()):
        yield limited(uci_row, name)


# Test NLL of deep ensembles (Lakshminarayanan et al. 2017, as quoted by Matsubara 2024), then NLL
# and RMSE of MC dropout (the grid-search columns of yaringal/DropoutUncertaintyExps).
PUBLISHED = {
    "boston": (2.41, 2.40, 2.90),
    "concrete": (3.06, 2.93, 4.82),
    "energy": (1.38, 1.21, 0.54),
    "yacht": (1.18, 1.25, 0.67),
    "wine-red": (0.94, 0.93, 0.62),
    "kin8nm": (-1.20, -1.14, 0.08),
    "naval": (-5.63, -4.45, 0.00),
    "power": (2.79, 2.80, 4.01),
    "protein": (2.83, 2.87, 4.27),
}


def on_splits(table, method, count=None):
    scores = []
    for split in itertools.islice(data.uci_splits(table), count):
        train, (x, y) = standardized(split)
        network = dubito.nn.MLP([x.shape[1], 50, 50, 2])
        p = dubito.fit(network, train, likelihoods.Heteroscedastic(), method).predict(x)
        scores.append([metrics.nll(p, y), metrics.rmse(p, y)])
    means, errors = np.mean(scores, 0), np.std(scores, 0, ddof=1) / np.sqrt(len(scores))
    return {
        "set": table,
        "splits": len(scores),
        "NLL": f"{means[0]:.2f} ± {errors[0]:.2f}",
        "RMSE": f"{means[1]:.3g} ± {errors[1]:.1g}",
    }


@case
def uci_ensembles():
    """`Ensemble()` of 2 x 50 ReLU units with `Heteroscedastic()`; 100 epochs on the large sets."""
    for table, (nll, _, _) in PUBLISHED.items():
        method = methods.Ensemble(epochs=100 if table in data.UCI_LARGE else None)
        yield on_splits(table, method) | {"published NLL": f"{nll:.2f}"}


def best_rate(table):
    """By NLL on the last fifth of the training rows of five splits, each shuffled."""
    totals = dict.fromkeys((0.005, 0.02, 0.08, 0.25), 0.0)
    for split in itertools.islice(data.uci_splits(table), 5):
        (x, y), _ = standardized(split)
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
        kept, held = order.tensor_split([4 * len(y) // 5])
        network, likelihood = dubito.nn.MLP([x.shape[1], 50, 50, 2]), likelihoods.Heteroscedastic()
        for rate in totals:
            fitted = dubito.fit(network, (x[kept], y[kept]), likelihood, methods.MCDropout(rate))
            totals[rate] += metrics.nll(fitted.predict(x[held]), y[held])
    return min(totals, key=totals.get)


@case
def uci_dropout():
    """`MCDropout` on the same. The large sets have a rate of 0.02, and their first two splits."""
    for table, (_, nll, rmse) in PUBLISHED.items():
        large = table in data.UCI_LARGE
        rate = 0.02 if large else best_rate(table)
        method = methods.MCDropout(rate, epochs=100 if large else None)
        row = on_splits(table, method, 2 if large else None) | {"rate": rate}
        yield row | {"published NLL": f"{nll:.2f}", "published RMSE": f"{rmse:.2f}"}


# Speed


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        nn.Conv2d(1, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(512, 10),
    )


@case
def swag_step():
    """Milliseconds a step at batch 128: a whole fit, set-up included, over its steps."""
    (x, y), _ = mnist_tensors()
    for name, network, steps in [
        ("MLP 784-128-10", mnist_network(), 460),
        ("MLP 784-1024-1024-10", dubito.nn.MLP([784, 1024, 1024, 10]), 200),
        ("CNN", convolutional(), 300),
    ]:
        train = (x[: steps * BATCH], y[: steps * BATCH])

        def plain(fused, network=network, train=train):
            own = copy.deepcopy(network)
            optimizer = torch.optim.AdamW(own.parameters(), fused=fused)
            for rows in torch.randperm(len(train[1])).split(BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(own(train[0][rows]), train[1][rows]).backward()
                optimizer.step()

        method = methods.SWAG(epochs=1, batch_size=BATCH)
        seconds = side_by_side(
            {
                "AdamW": partial(plain, None),
                "fused AdamW": partial(plain, True),
                "SWAG": partial(dubito.fit, network, train, likelihoods.Categorical(), method),
            },
            repeats=3,
        )
        times = {key: round(1000 * value / steps, 2) for key, value in seconds.items()}
        yield {
            "network": name,
            **times,
            "SWAG / AdamW": round(seconds["SWAG"] / seconds["AdamW"], 2),
        }


@case
def dropout_draws():
    """Milliseconds for the mean and variance over 32 masks, against a loop of plain passes."""
    for sizes, rows in [
        ([8, 50, 50, 1], 100),
        ([8, 50, 50, 1], 1000),
        ([784, 128, 1], 1000),
        ([784, 2048, 2048, 1], 256),
    ]:
        network, x = nn.Sequential(), torch.randn(rows, sizes[0])
        for layer in dubito.nn.MLP(sizes).layers:
            network.extend([layer, nn.Dropout(0.1)] if isinstance(layer, nn.ReLU) else [layer])
        train, method = (x, x[:, 0]), methods.MCDropout(epochs=1)
        posterior = dubito.fit(network, train, likelihoods.Gaussian(1.0), method)

        @torch.no_grad()
        def loop(network=network, x=x):
            return torch.var_mean(torch.stack([network(x) for _ in range(32)]), 0)

        seconds = side_by_side({"loop": loop, "dubito": lambda: posterior.predict(x, 32).variance})  # noqa: B023
        times = {key: round(1000 * value, 2) for key, value in seconds.items()}
        ratio = round(seconds["loop"] / seconds["dubito"], 1)
        yield {"network": "-".join(map(str, sizes)), "rows": rows, **times, "loop / dubito": ratio}
