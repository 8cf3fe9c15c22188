"""Generative models against published figures, enumeration, Pyro and scikit-learn.

Training times are seconds of processor time on one thread. Settings are the defaults.
"""

import time

import numpy as np
import torch

import dubito
from benchmarks import data
from benchmarks.harness import ROOT, case, side_by_side
from dubito import generative
from dubito.nn import MLP

MODELS = data.CACHE / "generative"  # the MNIST cases leave their models here for `picture`


def timed(function, *arguments, **options):
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def digits():
    """Flat MNIST: grey training images, their labels, grey test images, theirs, and test bits."""
    x, y, x_test, y_test = map(torch.from_numpy, data.mnist())
    bits = torch.bernoulli(x_test.flatten(1), generator=torch.Generator().manual_seed(0))
    return x.flatten(1), y, x_test.flatten(1), y_test, bits


def keep(model):
    MODELS.mkdir(parents=True, exist_ok=True)
    dubito.save(model, MODELS / f"{type(model).__name__}.safetensors")


@case
def vae():
    """MNIST, binarised anew at each step; the bound from 256 draws on all test images."""
    x, *_, bits = digits()
    model, seconds = timed(generative.VAE(likelihood="bernoulli").fit, x)
    keep(model)
    yield {
        "seconds": seconds,
        "test nats": -float(model.log_prob(bits).mean()),
        "amortisation gap, 100 images": float(model.amortization_gap(bits[:100]).mean()),
    }


@case
def rbm():
    """An RBM of 500 units on MNIST."""
    x, *_, bits = digits()
    model, seconds = timed(generative.RBM(hidden=500).fit, x)
    value, error = model.log_partition()
    keep(model)
    nats = -float(model.log_prob(bits).mean())
    yield {"seconds": seconds, "log Z": value, "error": error, "test nats": nats}


@case
def rbm_enumerated():
    """RBMs of 20 units on MNIST: the annealed log Z against all 2^20 states."""
    x, *_, bits = digits()
    for settings in ({}, {"persistent": False, "epochs": 5}, {"seed": 1, "epochs": 3}):
        model = generative.RBM(hidden=20, **settings).fit(x)
        (value, error), seconds = timed(model.log_partition, exact=False)
        exact = model.log_partition(exact=True).value
        row = {"settings": settings or "default", "exact log Z": exact, "off by": value - exact}
        nats = -float(model.log_prob(bits).mean())
        yield {**row, "error": error, "annealing seconds": seconds, "test nats": nats}


def classifier(kind):
    x, y, x_test, y_test, _ = digits()
    model, seconds = timed(kind().fit, x, y)
    keep(model)
    error = 100 * float((model.predict(x_test) != y_test).float().mean())
    return {"seconds": seconds, "test error %": error}


@case
def belief_network():
    """A deep belief network of 784-500-500 on MNIST, fine-tuned."""
    yield classifier(generative.DeepBeliefNetwork)


@case
def boltzmann_machine():
    """A deep Boltzmann machine of 784-500-500 on MNIST, fine-tuned."""
    yield classifier(generative.DeepBoltzmannMachine)


@case
def rbm_speed():
    """100 units on 10,000 images in float32: scikit-learn, then dubito until it does as well."""
    from sklearn.neural_network import BernoulliRBM

    x, *_, bits = digits()
    x = torch.bernoulli(x[:10_000], generator=torch.Generator().manual_seed(1))

    def row(trainer, epochs, seconds, model):
        model.log_partition(steps=2000)
        nats = -float(model.log_prob(bits).mean())
        return {"trainer": trainer, "epochs": epochs, "seconds": seconds, "test nats": nats}

    best, holder = np.inf, generative.RBM(hidden=100, epochs=1).fit(x[:1000])
    (machine,) = holder.parts.machines
    for rate, size in [(0.1, 10), (0.02, 10), (0.1, 100)]:
        peer = BernoulliRBM(100, learning_rate=rate, batch_size=size, n_iter=10, random_state=0)
        _, seconds = timed(peer.fit, x.numpy())
        values = peer.components_.T, peer.intercept_visible_, peer.intercept_hidden_
        for parameter, value in zip(machine.parameters(), values, strict=True):
            parameter.copy_(torch.from_numpy(value))
        yield (result := row(f"scikit-learn, rate {rate}, batches of {size}", 10, seconds, holder))
        best = min(best, result["test nats"])
    for epochs in range(3, 20):
        model, seconds = timed(generative.RBM(hidden=100, epochs=epochs).fit, x)
        yield (result := row("dubito", epochs, seconds, model))
        if result["test nats"] <= best:
            return


def pyro_vae(encoder, decoder, latents):
    """Pyro's model and guide for the same networks, with its validation off."""
    import pyro
    from pyro import distributions

    def model(rows):
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(rows)):
            z = pyro.sample("z", distributions.Normal(torch.zeros(latents), 1.0).to_event(1))
            pyro.sample("x", distributions.Bernoulli(logits=decoder(z)).to_event(1), obs=rows)

    def guide(rows):
        pyro.module("encoder", encoder)
        with pyro.plate("rows", len(rows)):
            mean, log_scale = encoder(rows).chunk(2, -1)
            pyro.sample("z", distributions.Normal(mean, log_scale.exp()).to_event(1))

    pyro.clear_param_store()
    pyro.enable_validation(False)
    return model, guide


def vae_race(rows, width, hidden, latents, epochs):
    """dubito's whole `fit`, as many of Pyro's steps of 128 rows, and that number."""
    import pyro

    x = torch.rand(rows, width, generator=torch.Generator().manual_seed(0)).lt(0.3).float()

    def networks():
        return MLP([width, hidden, 2 * latents]), MLP([latents, hidden, width])

    encoder, decoder = networks()
    ours = generative.VAE(encoder=encoder, decoder=decoder, epochs=epochs)
    trained = rows - min(1024, max(rows // 10, min(50, rows // 5)))  # the rest are held out
    pair = pyro_vae(*networks(), latents)
    svi = pyro.infer.SVI(*pair, pyro.optim.Adam({"lr": 3e-3}), pyro.infer.Trace_ELBO())

    def peer():
        for _ in range(epochs):
            for index in torch.randperm(trained).split(128):
                svi.step(x[index])

    return lambda: ours.fit(x), peer, epochs * -(-trained // 128)


@case
def vae_step():
    """Milliseconds a step, with the same networks. dubito's include all of `fit`."""
    for width, hidden, latents, epochs in [(64, 64, 8, 20), (784, 200, 20, 12)]:
        ours, peer, steps = vae_race(1024 + 80 * 128, width, hidden, latents, epochs)
        seconds = side_by_side({"dubito": ours, "Pyro": peer}, repeats=3, warm_up=0)
        row = {name: 1000 * value / steps for name, value in seconds.items()}
        yield {
            "network": f"{width}-{hidden}-{latents}",
            **row,
            "ratio": row["Pyro"] / row["dubito"],
        }


@case
def spen():
    """Bibtex: the mean F1 of test rows, in per cent."""
    with np.load(data.find("multilabel/bibtex.npz")) as arrays:
        x, y, x_test, y_test = (arrays[name] for name in data.Split._fields)
    model, seconds = timed(generative.SPEN().fit, x, y)
    scores = {"SPEN": model.f1(x_test, y_test), "feed-forward": model.f1(x_test, y_test, False)}
    yield {"seconds": seconds, **{name: 100 * score for name, score in scores.items()}}


@case
def mode_weights():
    """A score model's shares of three far modes in the plane: 10,000 rows and as many samples."""
    weights, centers = torch.tensor([0.1, 0.3, 0.6]), torch.tensor([[-5.0, -5], [5, -4], [0, 5]])
    for seed in range(3):
        generator = torch.Generator().manual_seed(seed)
        x = centers[weights.multinomial(10_000, True, generator=generator)]
        x += 0.5 * torch.randn(x.shape, generator=generator)
        model, seconds = timed(generative.ScoreModel(seed=seed).fit, x)
        shares = torch.cdist(model.sample(10_000), centers).argmin(1).bincount() / 10_000
        found = {
            f"{weight:.1f}": float(share) for weight, share in zip(weights, shares, strict=True)
        }
        yield {"seed": seed, "seconds": seconds, **found}


@case
def picture():
    """Draws the manual's samples. The MNIST cases must have run."""
    from matplotlib.figure import Figure
    from sklearn.datasets import make_moons

    figure = Figure(figsize=(10, 6.8), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
    top, middle, bottom = figure.subfigures(3, height_ratios=[6, 4.5, 2.8])
    names = ["VAE", "RBM", "DeepBeliefNetwork", "DeepBoltzmannMachine"]
    for name, ax in zip(names, top.subplots(1, 4), strict=True):
        images = dubito.load(MODELS / f"{name}.safetensors").sample(25).view(5, 5, 28, 28)
        ax.imshow(images.transpose(1, 2).reshape(140, 140), cmap="gray_r")
        ax.set_title(name)
    moons = make_moons(4000, noise=0.06, random_state=0)[0].astype(np.float32)
    clouds = {"data": moons[:1500]}
    for kind in (generative.Flow, generative.EnergyModel, generative.ScoreModel):
        clouds[kind.__name__] = kind().fit(moons).sample(1500)
    axes = middle.subplots(1, 4, sharex=True, sharey=True)
    for (name, points), ax in zip(clouds.items(), axes, strict=True):
        ax.scatter(*points.T, s=3, color="gray" if name == "data" else "C0")
        ax.set_title(name)
    # Three neighbouring labels of twelve, whose place the input gives only roughly.
    random = np.random.default_rng(0)
    place = random.integers(1, 11, (4000, 1))
    x, y = place + 2 * random.standard_normal(place.shape), abs(np.arange(12) - place) <= 1
    model = generative.SPEN().fit(x, y)
    alone = random.random((40, 12)) < model.predict_proba(x[:40], structured=False).numpy()
    sets = {"sets of labels": y[:40], "a feed-forward network": alone}
    sets["SPEN"] = model.sample(1, x=x[:40])[0]
    for (name, labels), ax in zip(
        sets.items(), bottom.subplots(1, 3, gridspec_kw={"wspace": 0.15}), strict=True
    ):
        ax.imshow(labels.T, cmap="gray_r")
        ax.set_title(name)
    for ax in figure.axes:
        ax.set(xticks=[], yticks=[], frame_on=False)
    figure.savefig(path := ROOT / "docs" / "images" / "generative.png", dpi=90)
    yield {"written": path.relative_to(ROOT).as_posix()}
