"""Generative models. Fits take a fixed number of epochs, so that their work follows the rows."""

import copy
from functools import cache

import numpy as np
import torch
from torch.nn import functional

from benchmarks.features import feature
from benchmarks.suites.generative import pyro_vae, vae_race
from dubito import generative
from dubito.nn import MLP

ROWS, QUERIES, FEW = (200, 2000, 20_000), (10, 500, 5000), (2, 20, 200)
WIDTH = 64


@cache
def numbers(rows, width=8):
    rng = np.random.default_rng(0)
    mixing, causes = rng.standard_normal((3, width)), rng.standard_normal((rows, 3))
    noise = 0.2 * rng.standard_normal((rows, width))
    return torch.from_numpy(np.tanh(causes @ mixing) + noise).float()


def bits(rows):
    return (numbers(rows, WIDTH) > 0).float()


def labels(rows):
    return numbers(rows, WIDTH)[:, :12] > 0.5


@cache
def fitted(name, **settings):
    kind = getattr(generative, name)
    x = numbers(2000) if name in ("Flow", "EnergyModel", "ScoreModel") else bits(2000)
    return kind(epochs=5, **settings).fit(*((x, labels(2000)) if name == "SPEN" else (x,)))


def passes(rows, count, width=WIDTH, hidden=256):
    """Plain forward passes of a network the size of the ready ones."""
    network, x = MLP([width, hidden, hidden, width], "silu"), torch.zeros(rows, width)
    return torch.no_grad()(lambda: [network(x).sum() for _ in range(count)])


def plain_training(x, hidden, epochs):
    def train():
        network = MLP([x.shape[1], *hidden, x.shape[1]], "silu")
        optimizer = torch.optim.Adam(network.parameters())
        for _ in range(epochs):
            for index in torch.randperm(len(x)).split(128):
                optimizer.zero_grad()
                functional.mse_loss(network(x[index]), x[index]).backward()
                optimizer.step()

    return train


def their_rbm(x, epochs):
    from sklearn.neural_network import BernoulliRBM

    return BernoulliRBM(WIDTH, n_iter=epochs, random_state=0).fit(np.asarray(x))


def their_sweeps(rows, sweeps):
    theirs, x = their_rbm(bits(200), 1), bits(rows).numpy()
    return lambda: [theirs.gibbs(x).sum() for _ in range(sweeps)]


@feature("VAE.fit, 5 epochs", ROWS, peer="Pyro")
def vae_fit(rows):
    return vae_race(rows, WIDTH, 64, 8, 5)[:2]


def vae_fit_of(posterior):
    @feature(f"VAE.fit, {posterior} posterior", ROWS, baseline="the normal posterior")
    def prepare(rows):
        ours, normal = generative.VAE(posterior=posterior, epochs=1), generative.VAE(epochs=1)
        return lambda: ours.fit(bits(rows)), lambda: normal.fit(bits(rows))

    return prepare


POSTERIORS = [vae_fit_of(name) for name in ("planar", "radial", "coupling", "binary")]


@feature("VAE.log_prob, 64 draws", (10, 200, 2000), peer="Pyro")
def vae_log_prob(rows):
    import pyro

    model, x = fitted("VAE"), bits(rows)
    encoder, decoder = MLP([WIDTH, 256, 256, 64], "silu"), MLP([32, 256, 256, WIDTH], "silu")
    pair = pyro_vae(encoder, decoder, 32)
    bound = pyro.infer.RenyiELBO(0, 64, max_plate_nesting=1, vectorize_particles=True)
    return lambda: model.log_prob(x, 64), torch.no_grad()(lambda: bound.loss(*pair, x))


@feature("VAE.amortization_gap", FEW, baseline="250 forward passes of 8 draws")
def vae_gap(rows):
    model, x = fitted("VAE"), bits(rows)
    return lambda: model.amortization_gap(x), passes(8 * rows, 250)


def impute_of(posterior):
    @feature(
        f"VAE.impute, 32 draws, {posterior} latents", (1, 5, 50), baseline="200 forward passes"
    )
    def prepare(rows):
        model, x = fitted("VAE", posterior=posterior), bits(rows)
        x[:, ::2] = torch.nan
        return lambda: model.impute(x, 32), passes(32 * rows, 200)

    return prepare


IMPUTING = [impute_of("normal"), impute_of("binary")]


@feature("VAE.sample", (10, 10_000, 100_000), baseline="a forward pass")
def vae_sample(rows):
    model = fitted("VAE")
    return lambda: model.sample(rows), passes(rows, 1)


def their_flow():
    """Pyro's couplings, of the same depth and width."""
    from pyro import distributions
    from pyro.distributions import transforms

    steps = [transforms.affine_coupling(8, [64]) for _ in range(8)]
    swap = transforms.Permute(torch.arange(8).flip(0))
    base = distributions.Normal(torch.zeros(8), 1.0).to_event(1)
    law = distributions.TransformedDistribution(base, [t for step in steps for t in (step, swap)])
    return law, torch.nn.ModuleList(steps)


@feature("Flow.fit, 2 epochs", ROWS, peer="Pyro")
def flow_fit(rows):
    x = numbers(rows)

    def theirs():
        law, steps = their_flow()
        optimizer = torch.optim.Adam(steps.parameters())
        for _ in range(2):
            for index in torch.randperm(rows).split(128):
                optimizer.zero_grad()
                law.log_prob(x[index]).mean().neg().backward()
                optimizer.step()
                law.clear_cache()

    return lambda: generative.Flow(epochs=2).fit(x), theirs


@feature("Flow.log_prob", (10, 10_000, 100_000), peer="Pyro")
def flow_log_prob(rows):
    model, law, x = fitted("Flow"), their_flow()[0], numbers(rows)
    return lambda: model.log_prob(x), torch.no_grad()(lambda: law.log_prob(x.clone()))


@feature("Flow.sample", (10, 10_000, 100_000), peer="Pyro")
def flow_sample(rows):
    model, law = fitted("Flow"), their_flow()[0]
    return lambda: model.sample(rows), lambda: law.sample((rows,))


@feature("RBM.fit, 5 epochs", ROWS, peer="scikit-learn")
def rbm_fit(rows):
    x = bits(rows)
    return lambda: generative.RBM(epochs=5).fit(x), lambda: their_rbm(x, 5)


@feature("RBM.transform", (10, 10_000, 100_000), peer="scikit-learn")
def rbm_transform(rows):
    model, theirs, x = fitted("RBM"), their_rbm(bits(200), 1), bits(rows).numpy()
    return lambda: model.transform(x), lambda: theirs.transform(x)


@feature("RBM.sample, 200 sweeps", (10, 100, 1000), baseline="scikit-learn's Gibbs sweeps")
def rbm_sample(rows):
    model = fitted("RBM", hidden=100)
    return lambda: model.sample(rows, steps=200), their_sweeps(rows, 200)


@feature("RBM.log_partition", (10, 50, 500), "units", baseline="1,000 sweeps of 100 chains")
def rbm_log_partition(units):
    return fitted("RBM", hidden=units).log_partition, their_sweeps(100, 1000)


def deep_fit(name):
    @feature(f"{name}.fit, 4 epochs", ROWS, baseline="two of scikit-learn's RBMs")
    def prepare(rows):
        model, x = getattr(generative, name)(epochs=4), bits(rows)
        return lambda: model.fit(x), lambda: their_rbm(their_rbm(x, 4).transform(x.numpy()), 4)

    return prepare


def fine_tuning(name):
    @feature(f"{name}.fine_tune, 4 epochs", ROWS, baseline="a plain training loop")
    def prepare(rows):
        model, x = copy.copy(fitted(name, tuning_epochs=4)), bits(rows)
        return lambda: model.fine_tune(x, x[:, 0]).predict(x), plain_training(x, [64, 64], 4)

    return prepare


def binary_log_prob(name, count):
    @feature(f"{name}.log_prob", QUERIES, baseline=f"forward passes: {count}")
    def prepare(rows):
        model, x = fitted(name), bits(rows)
        model.log_partition(steps=2)
        return lambda: model.log_prob(x), passes(rows, count, hidden=64)

    return prepare


DEEP = ("DeepBeliefNetwork", "DeepBoltzmannMachine")
MACHINES = [
    *map(deep_fit, DEEP),
    *map(fine_tuning, DEEP),
    *map(binary_log_prob, ("RBM", *DEEP), (1, 64, 25)),
]


def dense_fit(name, label, hidden, **settings):
    @feature(f"{name}.fit, {label}", ROWS, baseline="a plain training loop")
    def prepare(rows):
        model, x = getattr(generative, name)(epochs=2, **settings), numbers(rows)
        return lambda: model.fit(x), plain_training(x, hidden, 2)

    return prepare


def dense_query(name, method, count, sizes=QUERIES):
    @feature(f"{name}.{method}", sizes, baseline=f"forward passes: {count}")
    def prepare(rows):
        call, argument = (
            getattr(fitted(name), method),
            rows if method == "sample" else numbers(rows),
        )
        return lambda: call(argument), passes(rows, count, width=8, hidden=64)

    return prepare


OBJECTIVES = ("contrastive", "denoising", "sliced", "exact")
ENERGIES = [
    *(dense_fit("EnergyModel", name, [64, 64], objective=name) for name in OBJECTIVES),
    dense_query("EnergyModel", "log_prob", 1),
    dense_query("EnergyModel", "score", 2),
    dense_query("EnergyModel", "sample", 800),
    dense_fit("ScoreModel", "2 epochs", [64, 64, 64]),
    dense_query("ScoreModel", "score", 1),
    dense_query("ScoreModel", "log_prob", 500),
    dense_query("ScoreModel", "sample", 400),
]


@feature("EnergyModel.log_partition", (10, 100, 1000), "chains", baseline="1,000 forward passes")
def energy_log_partition(chains):
    model = fitted("EnergyModel")
    return lambda: model.log_partition(chains=chains), passes(chains, 1000, width=8, hidden=64)


@feature("SPEN.fit, 3 epochs", ROWS, baseline="a plain training loop")
def spen_fit(rows):
    x, y = bits(rows), labels(rows)
    return lambda: generative.SPEN(epochs=3).fit(x, y), plain_training(x, [256], 3)


@feature("SPEN.predict", QUERIES, baseline="its feed-forward network")
def spen_predict(rows):
    model, x = fitted("SPEN"), bits(rows)
    return lambda: model.predict(x), lambda: model.predict(x, structured=False)


@feature("SPEN.sample", QUERIES, baseline="SPEN.predict")
def spen_sample(rows):
    model, x = fitted("SPEN"), bits(rows)
    return lambda: model.sample(1, x=x), lambda: model.predict(x)
