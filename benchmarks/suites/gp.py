"""Gaussian processes against GPyTorch, scikit-learn and published figures."""

import math
import time
import warnings

import numpy as np
import pandas as pd
import torch

from benchmarks import data
from benchmarks.harness import case, isolated, peak_gib, side_by_side
from dubito import gp, likelihoods, metrics
from dubito.gp import infinite, kernels
from dubito.gp.kernels.sample import Sample
from dubito.gp.solvers.evidence import log_evidence


def timed(function, *arguments, **options):
    """With the seconds of the processor, which on one thread are those of an idle machine."""
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def standardized(split):
    """The split with standard inputs and targets, and the log of the targets' spread."""
    x, y, x_test, y_test = split
    scaled = [(v - x.mean(0)) / x.std(0) for v in (x, x_test)]
    targets = [(v - y.mean()) / y.std() for v in (y, y_test)]
    return data.Split(scaled[0], targets[0], scaled[1], targets[1]), math.log(y.std())


def scikit_learn_process(inputs, **options):
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

    kernel = ConstantKernel() * Matern(np.full(inputs, inputs**0.5), nu=2.5) + WhiteKernel(0.1)
    return GaussianProcessRegressor(kernel, **options)


@case
def evidence():
    """The exact evidence and its gradient: Matérn 5/2, 8 length scales, float64, on kin8nm."""
    import gpytorch

    class Model(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.ScaleKernel(
                gpytorch.kernels.MaternKernel(ard_num_dims=8)
            )

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    split, _ = standardized(data.uci("kin8nm"))

    def compare(rows):
        x, y = torch.tensor(split.x_train[:rows]), torch.tensor(split.y_train[:rows])
        kernel = kernels.Matern([8**0.5] * 8, 1.0).started(Sample(x))
        model = Model(x, y).double()
        model.kernel.base_kernel.lengthscale = x.new_tensor(8**0.5)
        model.kernel.outputscale, model.likelihood.noise = x.new_tensor(1.0), x.new_tensor(0.1)
        other = scikit_learn_process(8, optimizer=None, alpha=0).fit(x.numpy(), y.numpy())
        values = {}

        def ours():
            vector, noise = kernel.vector(x).requires_grad_(), x.new_tensor(0.1).requires_grad_()
            value = log_evidence(kernel, vector, x, y[:, None], noise.expand(rows))
            value.backward()
            values["dubito"] = value.item()

        def with_gpytorch():
            with gpytorch.settings.fast_computations(False, False, False):
                value = model.likelihood(model(x)).log_prob(y)
                value.backward()
            values["GPyTorch"] = value.item()

        def with_scikit_learn():
            values["scikit-learn"], _ = other.log_marginal_likelihood(other.kernel_.theta, True)

        seconds = side_by_side(
            {"dubito": ours, "GPyTorch": with_gpytorch, "scikit-learn": with_scikit_learn},
            repeats=15 if rows <= 1000 else 3 if rows <= 2000 else 1,
        )
        return {
            "rows": rows,
            **seconds,
            "ratio": min(seconds["GPyTorch"], seconds["scikit-learn"]) / seconds["dubito"],
            "largest gap, nats": float(np.ptp(list(values.values()))),
        }

    yield from map(compare, (500, 1000, 2000, 4000))


@case
def concrete():
    """The whole default fit, against scikit-learn with the same kernel and standardised data."""
    warnings.simplefilter("ignore")
    gp.fit(np.arange(5.0), np.arange(5.0))
    for number in range(3):
        split = data.uci("concrete", number)
        (x, y, _, _), log_spread = standardized(split)
        ours, seconds = timed(gp.fit, split.x_train, split.y_train)
        other, other_seconds = timed(scikit_learn_process(8).fit, x, y)
        yield {
            "split": number,
            "dubito, s": seconds,
            "scikit-learn, s": other_seconds,
            "ratio": other_seconds / seconds,
            "evidence": f"{ours.log_evidence():.3f}",
            "scikit-learn's": f"{other.log_marginal_likelihood_value_ - len(y) * log_spread:.3f}",
            "test NLL": metrics.nll(ours.predict(split.x_test), split.y_test),
        }


@case
def few_points():
    """What a round of Bayesian optimisation asks for, in 6 dimensions: milliseconds."""
    generator = torch.Generator().manual_seed(0)
    candidates = torch.rand(10_000, 6, generator=generator)

    def measure(rows):
        x = torch.rand(rows + 1, 6, generator=generator)
        y = (3 * x[:, 0]).sin() * x[:, 1] + (x[:, 2:] - 0.4).square().sum(1)
        posterior = gp.fit(x[1:], y[1:])
        seconds = side_by_side(
            {
                "fit": lambda: gp.fit(x[1:], y[1:]),
                "update": lambda: posterior.update((x[:1], y[:1])),
                "predict 10,000": lambda: posterior.predict(candidates).std,
                "16 joint draws at 10,000": lambda: posterior.functions(16)(candidates),
            }
        )
        return {"rows": rows} | {name: 1000 * value for name, value in seconds.items()}

    yield from map(measure, (10, 30, 100))


def gpytorch_curve(split, inducing, rate, budget):
    """Seconds of training and test NLL, twice an epoch, in GPyTorch's default single precision."""
    import gpytorch

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self, points):
            values = gpytorch.variational.CholeskyVariationalDistribution(len(points))
            super().__init__(gpytorch.variational.VariationalStrategy(self, points, values))
            self.kernel = gpytorch.kernels.ScaleKernel(
                gpytorch.kernels.MaternKernel(ard_num_dims=9)
            )
            self.level = gpytorch.means.ConstantMean()

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.level(x), self.kernel(x))

    torch.manual_seed(0)
    split, log_spread = standardized(split)
    x, y, x_test, y_test = (torch.tensor(part, dtype=torch.float32) for part in split)
    model = Model(x[torch.randperm(len(x))[:inducing]])
    noise = gpytorch.likelihoods.GaussianLikelihood()
    bound = gpytorch.mlls.VariationalELBO(noise, model, len(x))
    adam, seconds = torch.optim.Adam([*model.parameters(), *noise.parameters()], rate), 0.0
    while seconds < budget:
        for half in torch.randperm(len(x)).tensor_split(2):
            start = time.perf_counter()
            for batch in half.tensor_split(20):
                adam.zero_grad()
                (-bound(model(x[batch]), y[batch])).backward()
                adam.step()
            seconds += time.perf_counter() - start
            with torch.no_grad():
                p = noise(model(x_test))
                nll = -torch.distributions.Normal(p.mean, p.stddev).log_prob(y_test).mean()
            yield seconds, float(nll) + log_spread


@case
def protein():
    """Seconds to a test NLL on protein's first split, with 256 inducing points and batches of
    1,024. Each of dubito's rows is a whole fit; GPyTorch's time is when it first does as well."""
    split = data.uci("protein")
    curves = {rate: list(gpytorch_curve(split, 256, rate, 20)) for rate in (0.01, 0.03, 0.1)}
    for epochs in (1, 2, 5, None):
        posterior, seconds = timed(gp.fit, *split[:2], method=gp.Variational(epochs=epochs))
        nll = metrics.nll(posterior.predict(split.x_test), split.y_test)
        row = {"epochs": epochs or "default", "test NLL": nll, "dubito": seconds}
        for rate, curve in curves.items():
            missed = f"over {curve[-1][0]:.0f} (best {min(v for _, v in curve):.3f})"
            row[f"Adam at {rate}"] = next((s for s, value in curve if value <= nll), missed)
        yield row


@case
def default_against_exact():
    """The default past 20,000 rows, against an exact solve with its hyperparameters, at 300 test
    rows: the least, median and greatest ratio of standard deviations."""
    generator = np.random.default_rng(0)
    x = generator.uniform(size=(21_500, 8))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + np.sin(5 * x[:, 2:]).sum(1)
    y += 0.1 * generator.normal(size=len(y))
    sets = {"protein": data.uci("protein"), "smooth, 8 inputs": (x[500:], y[500:], x, y)}
    for name, (x, y, x_test, y_test) in sets.items():
        x, y, x_test, y_test = x[:21_000], y[:21_000], x_test[:300], y_test[:300]
        posterior, seconds = timed(gp.fit, x, y)
        noise = likelihoods.Gaussian(float(posterior.noise_std))
        method = gp.Exact(optimize=False, memory_gib=4)
        exact = gp.fit(x, y, kernel=posterior.kernel, likelihood=noise, method=method)
        (ours, predicting), reference = timed(posterior.predict, x_test), exact.predict(x_test)

        def spread(ratios):
            return " / ".join(f"{v:.3f}" for v in np.quantile(ratios, [0, 0.5, 1]))

        yield {
            "21,000 rows of": name,
            "neighbours": posterior.latent.neighbors,
            "fit, s": seconds,
            "predict, s": predicting,
            "std": spread(ours.std / reference.std),
            "epistemic std": spread((ours.epistemic / reference.epistemic).sqrt()),
            "test NLL": metrics.nll(ours, y_test),
            "exact NLL": metrics.nll(reference, y_test),
        }


def fit_a_million():
    generator = np.random.default_rng(0)
    x = generator.uniform(size=(1_001_000, 8))
    f = (
        10 * np.sin(np.pi * x[:, 0] * x[:, 1])
        + 20 * (x[:, 2] - 0.5) ** 2
        + 10 * x[:, 3]
        + 5 * x[:, 4]
    )
    y = f + np.abs(x[:, 5] - 0.5) * 8 + 0.3 * generator.normal(size=len(x))
    start = time.perf_counter()
    try:
        gp.fit(x[1000:], y[1000:], method=gp.Exact())
    except ValueError:
        refusal = time.perf_counter() - start
    posterior, seconds = timed(gp.fit, x[1000:], y[1000:])
    predictive, predicting = timed(posterior.predict, x[:1000])
    return {
        "fit, s": seconds,
        "predict 1,000, s": predicting,
        "peak GiB": peak_gib(),
        "test NLL": metrics.nll(predictive, y[:1000]),
        "that of the noise": metrics.nll(
            type(predictive).from_gaussian(f[:1000] + np.abs(x[:1000, 5] - 0.5) * 8, 0.3), y[:1000]
        ),
        "exact refused in, s": refusal,
    }


@case
def million():
    """The default fit on a million rows of 8 inputs, in a process limited to 4 GiB."""
    yield isolated(fit_a_million, limit_gib=4).value


@case
def mauna_loa():
    """The evidence of the kernel that scikit-learn's example fits, on monthly means of CO2."""
    weekly = pd.read_csv(data.find("sequences/mauna_loa_co2.csv"), parse_dates=["date"]).dropna()
    monthly = weekly.groupby(weekly.date.dt.year + (weekly.date.dt.month - 1) / 12).co2.mean()
    kernel = (
        kernels.SquaredExponential(41.8, 34.4**2)
        + kernels.SquaredExponential(180, 3.27**2) * kernels.Periodic(1.0, 1.44, 1.0)
        + kernels.RationalQuadratic(0.957, 0.446**2, alpha=17.7)
        + kernels.SquaredExponential(0.138, 0.197**2)
    )
    given = {"likelihood": likelihoods.Gaussian(0.0336**0.5), "method": gp.Exact(optimize=False)}
    for months, reference in ((monthly[monthly.index < 1998], -109.269), (monthly, -118.718)):
        x, y = months.index.to_numpy(), months.to_numpy()
        yield {
            "months": len(x),
            "evidence": f"{gp.fit(x, y, kernel=kernel, **given).log_evidence():.3f}",
            "reference": f"{reference:.3f}",
            "once tuned": f"{gp.fit(x, y, kernel=kernel).log_evidence():.3f}",
        }


@case
def kin8nm():
    """Five splits with 100 inducing points: the mean test NLL and its standard error."""
    splits = list(data.uci_splits("kin8nm"))[:5]
    for method in (gp.Collapsed(inducing=100), gp.DeepGP()):
        results = []
        for x, y, x_test, y_test in splits:
            posterior, seconds = timed(gp.fit, x, y, method=method)
            p = posterior.predict(x_test)
            results.append((metrics.nll(p, y_test), metrics.rmse(p, y_test), seconds))
        nll, rmse, seconds = np.mean(results, 0)
        error = np.std(results, 0, ddof=1)[0] / 5**0.5
        name = type(method).__name__
        yield {"solver": name, "NLL": nll, "error": error, "RMSE": rmse, "a fit, s": seconds}


@case
def mnist():
    """Accuracy of the ReLU NNGP on all 10,000 test images, as regression on one-hot labels, with
    the settings of Lee et al. (2018) and the images that their code picks: the first of each digit
    after image 10,000. Images are centred and scaled to one norm."""
    x, y, x_test, y_test = data.mnist()

    def normalized(images, level):
        flat = images.reshape(len(images), -1).astype(float) - level
        return flat / np.sqrt((flat**2).mean(1, keepdims=True))

    for rows, depth, weight, bias, published in (
        (1000, 20, 1.45, 0.28, 92.79),
        (10_000, 7, 0.61, 0.07, 97.65),
    ):
        by_digit = [np.flatnonzero(y[10_000:] == digit)[: rows // 10] for digit in range(10)]
        chosen, start = 10_000 + np.concatenate(by_digit), time.perf_counter()
        level = x[chosen].mean()
        posterior = gp.fit(
            normalized(x[chosen], level),
            np.eye(10)[y[chosen]],
            kernel=infinite.NNGP(infinite.dense_network(depth, "relu", weight, bias), 1.0),
            likelihood=likelihoods.Gaussian(1e-5),
            method=gp.Exact(optimize=False),
            mean=0.1,
        )
        guesses = posterior.predict(normalized(x_test, level)).mean.argmax(1).numpy()
        accuracy = 100 * np.mean(guesses == y_test)
        seconds = time.perf_counter() - start
        yield {"images": rows, "accuracy": accuracy, "published": published, "seconds": seconds}


@case
def neural_processes():
    """Test NLL on 320 new functions from the prior that they were trained on (squared exponential,
    length scale 0.5, noise 0.1), by the number of context points."""
    tasks = gp.prior_tasks(points=80, tasks=320, seed=1)
    x, y = next(tasks)
    given = {
        "kernel": kernels.SquaredExponential(0.5, 1.0),
        "likelihood": likelihoods.Gaussian(0.1),
        "method": gp.Exact(optimize=False),
        "mean": 0.0,
    }

    def scores(condition):
        means = {
            f"{count} points": np.mean(
                [
                    metrics.nll(condition(a[:count], b[:count]).predict(a[48:]), b[48:])
                    for a, b in zip(x, y, strict=True)
                ]
            )
            for count in (5, 15, 40)
        }
        return means | {"mean": np.mean(list(means.values()))}

    yield {"model": "exact", **scores(lambda a, b: gp.fit(a, b, **given))}
    for kind in ("conditional", "latent", "attentive"):
        yield {"model": kind, **scores(gp.NeuralProcess(kind).fit(gp.prior_tasks()).condition)}
