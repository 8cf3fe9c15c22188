"""`dubito.fit` with the methods that train, the likelihoods and priors, and its posteriors."""

import copy
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import dubito
from benchmarks.features import feature
from benchmarks.suites.variational import trainers
from dubito import likelihoods, methods, priors

EPOCHS, BATCH = 5, 128
TRAINING, PREDICTED = (256, 2_560, 25_600), (1, 1_000, 10_000)
FOLDER = tempfile.TemporaryDirectory()


def network(outputs=5):
    torch.manual_seed(0)
    return dubito.nn.MLP([24, 96, 96, outputs]).layers


@cache
def examples(rows):
    x = torch.randn(rows, 24, generator=torch.Generator().manual_seed(rows))
    return x, (x[:, :5] * x[:, 5:10]).argmax(1)


def plain_training(own, x, y, loss=functional.cross_entropy):
    own = copy.deepcopy(own)
    optimizer = torch.optim.AdamW(p for p in own.parameters() if p.requires_grad)
    for rows in (part for _ in range(EPOCHS) for part in torch.randperm(len(y)).split(BATCH)):
        optimizer.zero_grad()
        loss(own(x[rows]), y[rows]).backward()
        optimizer.step()


def training(kind, *arguments, peer=None, prior=None):
    name = f"fit, {kind.__name__}" + (f" under {type(prior).__name__}" if prior else "")

    @feature(name, TRAINING, peer=peer, baseline=None if peer else "an AdamW loop")
    def prepare(rows):
        own, data = network(), examples(rows)
        method = kind(*arguments, epochs=EPOCHS, batch_size=BATCH)
        return (
            lambda: dubito.fit(own, data, likelihoods.Categorical(), method, prior=prior),
            trainers(own, *data, EPOCHS)[peer] if peer else lambda: plain_training(own, *data),
        )

    return prepare


FITS = [
    training(methods.MAP, peer="AdamW"),
    training(methods.MAP, prior=priors.Horseshoe()),
    training(methods.MAP, prior=priors.ARD()),
    training(methods.MeanField, peer="bayesian-torch"),
    training(methods.IVON, peer="bayesian-torch"),
    training(methods.MCDropout, 0.1),
    *map(training, [methods.ConcreteDropout, methods.VariationalDropout]),
    *map(training, [methods.LowRankCovariance, methods.KroneckerCovariance]),
    *map(training, [methods.MultiplicativeFlow, methods.Hypernetwork, methods.InducingWeights]),
    *map(training, [dubito.nn.VariationalLastLayer, dubito.nn.NeuralGLM]),
    *map(training, [dubito.nn.GaussianProcessHead, dubito.nn.NaturalPosteriorNetwork]),
]


def under(likelihood, outputs):
    @feature(f"fit, MAP with {type(likelihood).__name__}", TRAINING, baseline="an AdamW loop")
    def prepare(rows):
        own, (x, y) = network(outputs), examples(rows)
        method = methods.MAP(epochs=EPOCHS, batch_size=BATCH)
        return (
            lambda: dubito.fit(own, (x, y.float()), likelihood, method),
            lambda: plain_training(own, x, y, lambda f, y: (f[:, 0] - y).square().mean()),
        )

    return prepare


LIKELIHOODS = [
    under(likelihoods.Gaussian(), 1),
    under(likelihoods.StudentT(), 2),
    under(likelihoods.Poisson(), 1),
    under(likelihoods.Mixture(), 9),
    under(likelihoods.Quantiles((0.1, 0.5, 0.9)), 3),
]


@feature("fit, a new head on a convolutional backbone", TRAINING, peer="AdamW")
def new_head(rows):
    torch.manual_seed(0)
    layers = nn.Conv1d(1, 32, 5), nn.ReLU(), nn.Conv1d(32, 32, 5), nn.ReLU(), nn.Flatten()
    own = nn.Sequential(nn.Sequential(*layers).requires_grad_(False), nn.Linear(512, 5))
    x, y = examples(rows)[0][:, None], examples(rows)[1]
    method = methods.MAP(epochs=EPOCHS, batch_size=BATCH)
    return (
        lambda: dubito.fit(own, (x, y), likelihoods.Categorical(), method),
        lambda: plain_training(own, x, y),
    )


@cache
def fitted(method):
    return dubito.fit(network(), examples(1_000), likelihoods.Categorical(), method)


def prediction(name, posterior, passes):
    baseline = f"{passes} forward passes" if passes > 1 else "a forward pass"

    @feature(f"predict, {name}", PREDICTED, baseline=baseline)
    def prepare(rows):
        ours, own, x = posterior(), network(), examples(rows)[0]
        loop = torch.no_grad()(lambda: sum(own(x).softmax(1) for _ in range(passes)))
        return lambda: ours.predict(x).probs, loop

    return prepare


def of(kind, passes, *arguments):
    return prediction(kind.__name__, lambda: fitted(kind(*arguments, epochs=EPOCHS)), passes)


PREDICTIONS = [
    of(methods.MAP, 1),
    of(methods.MeanField, 32),
    of(methods.KroneckerCovariance, 32),
    of(methods.MCDropout, 32, 0.1),
    of(dubito.nn.VariationalLastLayer, 1),
    of(dubito.nn.GaussianProcessHead, 1),
    of(dubito.nn.NaturalPosteriorNetwork, 1),
    prediction(
        "calibrated MeanField",
        lambda: dubito.calibrate(fitted(methods.MeanField(epochs=EPOCHS)), examples(2_000)),
        32,
    ),
]


@feature("calibrate, MeanField", (100, 1_000, 10_000), baseline="predicting those rows")
def calibrate(rows):
    posterior, held_out = fitted(methods.MeanField(epochs=EPOCHS)), examples(rows)
    return (
        lambda: dubito.calibrate(posterior, held_out),
        lambda: posterior.predict(held_out[0]).probs,
    )


@feature("save, then load", (10_000, 1_000_000, 10_000_000), "weights", baseline="PyTorch's")
def save_and_load(weights):
    own, path = nn.Linear(weights // 5, 5), Path(FOLDER.name) / "model"
    data = torch.randn(4, weights // 5), torch.arange(4)
    posterior = dubito.fit(own, data, likelihoods.Categorical(), methods.MAP(epochs=1))
    return (
        lambda: (dubito.save(posterior, path), dubito.load(path, own)),
        lambda: (torch.save(own.state_dict(), path), own.load_state_dict(torch.load(path))),
    )
