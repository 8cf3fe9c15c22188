"""Choosing experiments, optimising, learning over time, and exploring."""

import math
import time
import warnings

import numpy as np
import torch

import dubito
from benchmarks import data
from benchmarks.harness import added_gib, case, side_by_side
from dubito import decisions, gp, likelihoods, methods, metrics, priors
from dubito.nn import MLP


def spread(values):
    return f"{np.mean(values):.4g} ± {np.std(values, ddof=1) / len(values) ** 0.5:.2g}"


@case
def esol(seeds=8, batch=10):
    """Experiments until half of ESOL's most soluble 5% are found, from 10 random molecules."""
    table, solubility = data.mixed_table("esol")
    x, y = table.select_dtypes("number").to_numpy(float), solubility.to_numpy()
    top = np.argsort(-y)[: round(0.05 * len(y))]
    half = math.ceil(len(top) / 2)
    chance = half * (len(y) + 1) / (len(top) + 1)  # the mean of a negative hypergeometric
    for acquisition in ("confidence_bound", "thompson"):
        counts = []
        for seed in range(seeds):
            done = np.random.default_rng(seed).choice(len(y), batch, replace=False)
            while np.isin(done, top).sum() < half:
                rest, posterior = np.setdiff1d(np.arange(len(y)), done), gp.fit(x[done], y[done])
                rows = decisions.suggest(posterior, x[rest], batch, acquisition=acquisition)
                done = np.r_[done, rest[rows]]
            counts.append(len(done))
        yield {
            "acquisition": acquisition,
            "experiments": spread(counts),
            "most": max(counts),
            "at random": chance,
            "share": np.mean(counts) / chance,
        }


def our_search(function, x, steps, seed):
    search = decisions.Optimizer(function.bounds.T, "min", seed=seed)
    search.tell(x, function(x))
    for _ in range(steps):
        x = torch.from_numpy(search.ask())
        search.tell(x, function(x))
    return search.y.min()


def botorch_search(function, x, steps, seed):
    """The loop of BoTorch's "Getting started", with the analytic form of its acquisition."""
    from botorch.acquisition import LogExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(seed)
    for _ in range(steps):
        y = -function(x)[:, None]
        model = SingleTaskGP(x, y, input_transform=Normalize(x.shape[1], bounds=function.bounds))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        acquisition = LogExpectedImprovement(model, y.max())
        point, _ = optimize_acqf(acquisition, function.bounds, 1, num_restarts=10, raw_samples=512)
        x = torch.cat([x, point])
    return float(function(x).min())


@case
def optimization(seeds=6, searches=(our_search, botorch_search)):
    """Simple regret, from the same 2d + 2 Sobol points. Seconds are of the processor."""
    from botorch.test_functions import Branin, Hartmann

    warnings.simplefilter("ignore")
    for function, total in ((Branin(), 30), (Hartmann(6), 50)):
        lower, upper = function.bounds
        for search in searches:
            regrets, start = [], time.process_time()
            for seed in range(seeds):
                engine = torch.quasirandom.SobolEngine(function.dim, scramble=True, seed=seed)
                x = lower.lerp(upper, engine.draw(2 * function.dim + 2, dtype=torch.float64))
                regrets.append(search(function, x, total - len(x), seed) - function.optimal_value)
            yield {
                "function": type(function).__name__,
                "search": search.__name__,
                "median regret": float(np.median(regrets)),
                "mean regret": spread(regrets),
                "seconds a run": (time.process_time() - start) / seeds,
            }


def digits():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


@case
def active_learning(seeds=4):
    """Accuracy on 600 held-out 8 x 8 digits: batches of 20, against random labels."""
    x, y = digits()
    method = methods.Laplace("kronecker", start=methods.MAP(epochs=200))
    prior, scores = priors.Normal(1.0), {}
    for seed in range(seeds):
        order = np.random.default_rng(seed).permutation(len(y))
        test, pool = order[:600], order[600:]

        def fitted(name, rows, seed=seed, test=test):
            network, train = MLP([64, 64, 10], seed=seed), (x[rows], y[rows])
            posterior = dubito.fit(
                network, train, likelihoods.Categorical(), method, prior=prior, seed=seed
            )
            accuracy = metrics.accuracy(posterior.predict(x[test]), y[test])
            scores.setdefault((name, len(rows)), []).append(100 * accuracy)
            return posterior

        for rule in ("margin", "bald"):
            done = pool[:20]
            while len(done) < 180:
                rest, posterior = np.setdiff1d(pool, done), fitted(rule, done)
                rows = decisions.suggest(posterior, x[rest], 20, "learn", acquisition=rule)
                done = np.r_[done, rest[rows]]
            fitted(rule, done)
        for count in (200, 300):
            fitted("random", pool[:count])
    for (name, labels), values in scores.items():
        if labels >= 100:
            yield {"choice": name, "labels": labels, "accuracy %": spread(values)}


PERMUTED = {
    "Kronecker Laplace": methods.Laplace("kronecker", start=methods.MAP(epochs=3, batch_size=256)),
    "diagonal Laplace": methods.Laplace("diagonal", start=methods.MAP(epochs=3, batch_size=256)),
    "mean field": methods.MeanField(epochs=3, batch_size=256),
}


def permuted_accuracies(method, split, seed, tasks=10, **options):
    x, y, x_test, y_test = (torch.from_numpy(part) for part in split)
    x, x_test, generator = x.flatten(1), x_test.flatten(1), torch.Generator().manual_seed(seed)
    orders = [torch.randperm(784, generator=generator) for _ in range(tasks)]
    network, first = MLP([784, 100, 100, 10], seed=seed), (x.index_select(1, orders[0]), y)
    posterior = dubito.fit(network, first, likelihoods.Categorical(), method, seed=seed)
    for order in orders[1:]:
        task = (x.index_select(1, order), y)
        posterior = posterior.update(task, **{"epochs": 3, "batch_size": 256} | options)
    weights = getattr(posterior, "weights", None)
    weights = posterior.family.mean if weights is None else weights
    outputs = (posterior.network.outputs(weights[None], x_test[:, order])[0] for order in orders)
    return [100 * float((logits.argmax(1) == y_test).float().mean()) for logits in outputs]


@case
def permuted_mnist(seeds=2):
    """Test accuracy at the posterior's mean after 10 tasks: 784-100-100-10, 3 epochs a task."""
    split = data.mnist()
    for name, method in PERMUTED.items():
        count, start = seeds if name.startswith("Kronecker") else 1, time.process_time()
        runs = np.array([permuted_accuracies(method, split, seed) for seed in range(count)])
        yield {
            "method": name,
            "mean, by seed": ", ".join(f"{mean:.1f}" for mean in runs.mean(1)),
            "first task": runs[:, 0].mean(),
            "last task": runs[:, -1].mean(),
            "seconds a run": (time.process_time() - start) / count,
        }


@case
def bandit(seeds=5, steps=600):
    """Wrong answers in 600 rounds of naming an 8 x 8 digit. All agents have the same model."""
    environment = decisions.TableBandit(*digits())
    agents = [("greedy", {"epsilon": epsilon}) for epsilon in (0.0, 0.03, 0.1, 0.2)]
    agents += [("thompson", {}), ("thompson", {"exploration": 1}), ("information_directed", {})]
    for strategy, settings in agents:
        regrets = []
        for seed in range(seeds):
            agent = decisions.BanditAgent(environment, strategy, seed=seed, **settings)
            regrets.append(steps - decisions.play(environment, agent, steps, seed).sum())
        yield {"strategy": strategy, "settings": settings, "regret": spread(regrets)}


@case
def deep_sea(seeds=4, episodes=400):
    """Deep Sea of size 10. Solved: the reward is found in most of the last 50 of 400 episodes."""
    agents = {
        "bootstrapped, random priors": {},
        "epsilon-greedy (0.1)": {"members": 1, "prior_scale": 0, "epsilon": 0.1},
    }
    for name, options in agents.items():
        found = []
        for seed in range(seeds):
            sea = decisions.DeepSea(10, seed)
            agent = decisions.BootstrappedAgent(sea, seed=seed, **options)
            found.append(decisions.play(sea, agent, episodes) > 0.5)
        yield {
            "agent": name,
            "solved": f"{sum(run[-50:].mean() > 0.5 for run in found)} of {seeds}",
            "first found in episode": [
                int(run.argmax()) + 1 if run.any() else None for run in found
            ],
        }


@case
def million():
    """A batch of 10 from a million candidates of 8 columns, against their means and variances."""
    generator = torch.Generator().manual_seed(0)
    pool = torch.rand(1_000_000, 8, generator=generator)
    x, y = pool[:200], pool[:200].mul(3).sin().sum(1) + 0.1 * torch.randn(200, generator=generator)
    ensemble = methods.Ensemble(epochs=200)
    table = dubito.BayesianRegressor(effort="quick").fit(x.numpy(), y.numpy())
    models = {
        "Gaussian process": gp.fit(x, y),
        "ensemble of 5, 8-50-50-1": dubito.fit(
            MLP([8, 50, 50, 1]), (x, y), likelihoods.Gaussian(), ensemble
        ),
        "BayesianRegressor, quick": table,
    }
    for name, model in models.items():

        def predict(model=model):
            return model.predict(pool.numpy(), True) if model is table else model.predict(pool).std

        def choose(model=model):
            return decisions.suggest(model, pool.numpy(), 10)

        memory = added_gib(choose)
        seconds = side_by_side({"predict": predict, "suggest": choose}, repeats=1, warm_up=0)
        ratio = seconds["suggest"] / seconds["predict"]
        yield {"model": name, **seconds, "ratio": ratio, "GiB added": memory}
