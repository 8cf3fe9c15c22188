"""Samplers and their diagnostics, ensembles and SWAG, and checkpoints."""

import copy
import tempfile
from functools import cache, partial

import torch
from torch import nn
from torch.nn import functional

import dubito
from benchmarks.features import feature
from benchmarks.features import networks as trained
from benchmarks.suites.sampling import blackjax_chain
from dubito import likelihoods, methods, priors
from dubito.fitting import build_model

ROWS = (100, 1_000, 10_000)
PRIOR = priors.Normal(std=1.0)
ONE_CHAIN = {"chains": 1, "start": None, "reinitialize": False}
EPOCHS, BATCH = trained.EPOCHS, trained.BATCH


@cache
def curve(rows):
    x = torch.randn(rows, 13, generator=torch.Generator().manual_seed(rows))
    return x[:, :12], (x[:, 0] * x[:, 1]).sin() + x[:, 2] + 0.3 * x[:, 12]


def dense(unit=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 24), unit(), nn.Linear(24, 24), unit(), nn.Linear(24, 1))


def fit(network, rows, method):
    return dubito.fit(network, curve(rows), likelihoods.Gaussian(), method, prior=PRIOR)


def start(rows):
    return build_model(dense(), curve(rows), likelihoods.Gaussian(), prior=PRIOR).start(1)


def pyro_gradients(network, rows, kernel, gradients, **settings):
    """Trajectories of 15 leaps, too short to turn back, and as many gradients as ours took."""
    import pyro.infer

    def potential(values):
        outputs = torch.func.functional_call(network, values, x, strict=False)[:, 0]
        fit = torch.distributions.Normal(outputs, values["noise"].exp(), False).log_prob(y).sum()
        return sum(value.square().sum() for value in values.values()) / 2 - fit

    x, y = curve(rows)
    first = {name: p.detach() for name, p in network.named_parameters()} | {"noise": y.new_zeros(1)}
    fixed = {"step_size": 1e-5, "adapt_step_size": False, **settings}
    own = getattr(pyro.infer, kernel)(potential_fn=potential, **fixed)
    options = {"initial_params": first, "disable_progbar": True}
    return lambda: pyro.infer.MCMC(own, gradients // 15, 0, **options).run()


def against_pyro(kernel, method, unit=nn.ReLU, **settings):
    name = f"fit, {kernel}" + ("" if unit is nn.ReLU else ", gradient by PyTorch")

    @feature(name, ROWS, peer="Pyro")
    def prepare(rows):
        ours = partial(fit, dense(unit), rows, method)
        gradients = 2 * int(ours().record["leaps"])  # the warm-up is half
        return ours, pyro_gradients(dense(unit), rows, kernel, gradients, **settings)

    return prepare


class Rectifier(nn.Module):
    """A ReLU in a form that the fused kernel does not know."""

    def forward(self, x):
        return x.clamp_min(0)


NUTS = methods.NUTS(steps=20, max_depth=4, **ONE_CHAIN)
HMC = methods.HMC(steps=20, leaps=15, **ONE_CHAIN)
ADJUSTED = [
    against_pyro("NUTS", NUTS, max_tree_depth=4),
    against_pyro("NUTS", NUTS, Rectifier, max_tree_depth=4),
    against_pyro("HMC", HMC, num_steps=15),
    against_pyro("HMC", HMC, Rectifier, num_steps=15),
]


@feature("fit, Microcanonical", ROWS, peer="BlackJAX")
def microcanonical(rows):
    point, method = start(rows), methods.Microcanonical(steps=2400, draws=30, **ONE_CHAIN)
    return partial(fit, dense(), rows, method), partial(blackjax_chain(point, 2400, 5e-4), point)


def convolutional():
    torch.manual_seed(0)
    layers = nn.Conv1d(1, 16, 5), nn.ReLU(), nn.Conv1d(16, 16, 5), nn.ReLU(), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 24)), *layers, nn.Linear(256, 5))


def posteriors_chain(network, x, y, name):
    import posteriors

    def density(parameters, batch):
        logits = torch.func.functional_call(network, parameters, batch[0])
        prior = posteriors.diag_normal_log_prob(parameters, normalize=False)
        return prior / len(y) - functional.cross_entropy(logits, batch[1]), logits

    transform = getattr(posteriors.sgmcmc, name).build(density, 1e-3, temperature=1 / len(y))
    state = transform.init({key: p.detach() for key, p in network.named_parameters()})
    for rows in (part for _ in range(EPOCHS) for part in torch.randperm(len(y)).split(BATCH)):
        state, _ = transform.update(state, (x[rows], y[rows]))


def on_minibatches(kind, build, theirs):
    name = f"fit, {kind.__name__}" + (", convolutional" if build is convolutional else "")

    @feature(name, trained.TRAINING, peer="posteriors")
    def prepare(rows):
        network, data = build(), trained.examples(rows)
        method = kind(epochs=EPOCHS, batch_size=BATCH, **ONE_CHAIN)
        return (
            lambda: dubito.fit(network, data, likelihoods.Categorical(), method, prior=PRIOR),
            lambda: posteriors_chain(network, *data, theirs),
        )

    return prepare


MINIBATCHES = [
    on_minibatches(methods.SGHMC, trained.network, "sghmc"),
    on_minibatches(methods.SGHMC, convolutional, "sghmc"),
    on_minibatches(methods.SGLD, trained.network, "sgld"),
    on_minibatches(methods.ConstantSGD, trained.network, "sgld"),
]


def autograd_gradients(rows, count):
    network, (x, y) = dense(), curve(rows)
    for _ in range(count):
        functional.mse_loss(network(x)[:, 0], y).backward()


@feature("fit, Subspace", ROWS, baseline="its 400 gradients by autograd")
def subspace(rows):
    method = methods.Subspace(methods.Microcanonical(steps=100), epochs=10)
    return partial(fit, dense(), rows, method), partial(autograd_gradients, rows, 400)


@feature("fit, Annealing", ROWS, baseline="its 800 gradients by autograd")
def annealing(rows):
    evidence = methods.Annealing(particles=4, steps=10)
    method = methods.Microcanonical(steps=10, evidence=evidence, **ONE_CHAIN)
    return partial(fit, dense(), rows, method), partial(autograd_gradients, rows, 800)


@cache
def chains():
    return fit(dense(), 1_000, methods.Microcanonical(steps=800, draws=50))


@torch.no_grad()
def each_draw(x):
    network, weights = dense(), chains().theta[:, :-1]
    outputs = []
    for vector in weights:
        nn.utils.vector_to_parameters(vector, network.parameters())
        outputs.append(network(x)[:, 0])
    return torch.stack(outputs)


@feature("predict, chains", trained.PREDICTED, baseline="a pass for each of 200 draws")
def predict(rows):
    x, posterior = curve(rows)[0], chains()
    return lambda: posterior.predict(x).variance, lambda: torch.var_mean(each_draw(x), 0)


@feature("diagnostics", (10, 100, 1_000), peer="arviz-stats")
def diagnostics(rows):
    from arviz_stats.base import array_stats

    def theirs():
        values = each_draw(x).T.reshape(rows, 4, -1).double().numpy()
        tails = array_stats.ess(values, method="tail", prob=(0.05, 0.95))
        return array_stats.rhat(values), array_stats.ess(values), tails

    x, posterior = curve(rows)[0], chains()
    return lambda: posterior.diagnostics(x), theirs


@feature("leave_one_out", (10, 100, 1_000), peer="arviz-stats")
def leave_one_out(rows):
    from arviz_stats.base import array_stats

    def theirs():
        values = torch.distributions.Normal(each_draw(x), posterior.theta[:, -1:].exp()).log_prob(y)
        return array_stats.loo(values.T.reshape(rows, 4, -1).double().numpy())

    (x, y), posterior = (part[:rows] for part in curve(1_000)), chains()
    return lambda: posterior.leave_one_out((x, y)), theirs


def members(method, loops):
    baseline = f"{loops} AdamW loops" if loops > 1 else "an AdamW loop"

    @feature(f"fit, {type(method).__name__}", (256, 1_280, 12_800), baseline=baseline)
    def prepare(rows):
        network, data = trained.network(), trained.examples(rows)
        return (
            lambda: dubito.fit(network, data, likelihoods.Categorical(), method),
            lambda: [trained.plain_training(network, *data) for _ in range(loops)],
        )

    return prepare


SCHEDULE = {"epochs": EPOCHS, "batch_size": BATCH}
ENSEMBLES = [
    members(methods.Ensemble(**SCHEDULE), 5),
    members(methods.AnchoredEnsemble(**SCHEDULE), 5),
    members(methods.NTKEnsemble(**SCHEDULE), 5),
    members(methods.RankOne(**SCHEDULE), 1),
    members(methods.SWAG(**SCHEDULE), 1),
]
PREDICTIONS = [
    trained.of(methods.Ensemble, 5),
    trained.of(methods.NTKEnsemble, 15),
    trained.of(methods.RankOne, 32),
    trained.of(methods.SWAG, 32),
]


@feature("SWAGCollector.step", (100, 100_000, 1_000_000), "weights", baseline="PyTorch's mean")
def collect(weights):
    network = nn.Linear(weights // 10, 10)
    average = torch.optim.swa_utils.AveragedModel(copy.deepcopy(network))
    return methods.SWAGCollector(network).step, lambda: average.update_parameters(network)


@feature("fit, with a checkpoint", trained.TRAINING, baseline="the same fit without")
def checkpoint(rows):
    arguments = trained.network(), trained.examples(rows), likelihoods.Categorical()
    run = partial(dubito.fit, *arguments, methods.Ensemble(**SCHEDULE))
    return lambda: run(checkpoint=tempfile.mkdtemp(dir=trained.FOLDER.name)), run
