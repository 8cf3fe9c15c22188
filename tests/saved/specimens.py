"""Small models of every saved kind, and the questions that their files must still answer.

`python -m tests.saved.specimens` writes the file of each specimen that has none, with its answers
inside. A new method, likelihood, prior or kernel needs no specimen: it is saved with its defaults.
No file is ever replaced, since each stands for those that users already hold.
"""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import dubito
from dubito import (
    Predictive,
    calibration,
    classical,
    conformal,
    generative,
    gp,
    likelihoods,
    methods,
    nn,
    ood,
    priors,
)
from dubito.core import storage
from dubito.core.network import Network
from dubito.gp import infinite, kernels

FOLDER = Path(__file__).parent / "version-1"

# Formulas, not generators, so that no release of a library changes the questions.
X = np.sin(np.arange(120.0) ** 2).reshape(60, 2)
Y = X[:, 0] - X[:, 1] + 0.1 * np.cos(np.arange(60.0) ** 2)
LABELS = (Y > 0).astype(int)
CLASSES = np.digitize(Y, [-0.5, 0.5])
COUNTS = np.round(2 * np.exp(Y)).astype(int)
TABLE = {"size": X[:, 0], "side": np.where(X[:, 1] > 0, "left", "right")}
DATED = {
    "row": np.arange(60),
    "day": (np.datetime64("2020-01-01") + (40 * X[:, 0] + 50).astype(int)).astype(str),
}
NEW = 1.5 * X[:5]
ROWS = torch.tensor(X, dtype=torch.float32)
LOGITS = Predictive.from_logits(3 * np.stack([-X[:, 0], 0 * Y, -X[:, 1]], 1))
BELLS = Predictive.from_gaussian(X[:, 0], 0.3 + 0.1 * X[:, 1])


def moments(predictive):
    return torch.stack([predictive.mean, predictive.std]).double()


def forecast(model, x=NEW):
    p = model.predict(x)
    return moments(p) if p.classes is None else p.probs


class Specimen(NamedTuple):
    make: Callable[[], Any]
    ask: Callable[[Any], Any] = forecast
    network: Callable[[], torch.nn.Module | None] = lambda: None  # to give to `load`


def network(method, y=Y, likelihood=None, outputs=1, hidden=3):
    module = nn.MLP([2, hidden, outputs])
    return dubito.fit(module, (X, y), likelihood or likelihoods.Gaussian(), method)


def posterior(method, *arguments, **options):
    return Specimen(lambda: network(method, *arguments, **options))


def process(y=Y, rows=12, **options):
    return Specimen(lambda: gp.fit(X[:rows], y[:rows], **options))


def own_network():
    module = torch.nn.Sequential(
        torch.nn.Unflatten(1, (1, 2)),
        torch.nn.Conv1d(1, 2, 2),
        torch.nn.BatchNorm1d(2),
        torch.nn.Tanh(),
        torch.nn.Flatten(),
        torch.nn.Linear(2, 1),
    )
    values = (torch.arange(13.0) * 5 % 13 - 6.5) / 8
    torch.nn.utils.vector_to_parameters(values, module.parameters())
    return module


def over_own_network(method):
    return Specimen(
        lambda: dubito.fit(own_network(), (X, Y), likelihoods.Gaussian(), method),
        network=own_network,
    )


def borrowed_kernel():
    import gpytorch

    return gpytorch.kernels.RBFKernel()


def on_table(model, table=TABLE):
    return moments(model.predict_distribution(table))


def on_all_rows(model):
    return moments(model.predict(X))


START = methods.MAP(epochs=5)
CHAINS = methods.Microcanonical(chains=2, steps=8, draws=2, start=START)

TABLES = {
    "regressor": Specimen(
        lambda: dubito.BayesianRegressor(effort="quick").fit(TABLE, np.exp(2 * Y)), on_table
    ),
    "classifier": Specimen(
        lambda: dubito.BayesianClassifier(effort="quick").fit(TABLE, LABELS), on_table
    ),
    "table-with-dates": Specimen(
        lambda: dubito.BayesianRegressor(effort="quick", method="linear").fit(DATED, Y),
        lambda model: on_table(model, DATED),
    ),
}

NETWORKS = {
    "laplace": Specimen(
        lambda: network(methods.Laplace(start=methods.MAP()), hidden=4), on_all_rows
    ),
    "chains": Specimen(lambda: network(methods.Microcanonical(draws=5), hidden=4), on_all_rows),
    "mean-field": Specimen(lambda: network(methods.MeanField(), hidden=4), on_all_rows),
    "swag": Specimen(lambda: network(methods.SWAG(), hidden=4), on_all_rows),
    "laplace-kronecker": over_own_network(methods.Laplace("kronecker", start=methods.MAP())),
    "laplace-diagonal": posterior(
        methods.Laplace("diagonal", start=START), CLASSES, likelihoods.Categorical(), outputs=3
    ),
    "laplace-low-rank": posterior(methods.Laplace("low_rank", start=START, rank=3)),
    "ensemble": over_own_network(methods.Ensemble(members=2, epochs=3)),
    "ensemble-of-swag": posterior(methods.Ensemble(methods.SWAG(rank=2, draws=2), 2, epochs=3)),
    "ensemble-tangent": posterior(methods.NTKEnsemble(members=2, epochs=3)),
    "rank-one": posterior(methods.RankOne(members=2, epochs=4)),
    "dropout": posterior(methods.MCDropout(0.2, epochs=3)),
    "dropout-concrete": posterior(methods.ConcreteDropout(epochs=3)),
    "subspace": posterior(methods.Subspace(CHAINS, rank=2, epochs=4)),
    "variational-dropout": posterior(methods.VariationalDropout(epochs=3)),
    "variational-low-rank": posterior(methods.LowRankCovariance(rank=2, epochs=3)),
    "variational-kronecker": posterior(methods.KroneckerCovariance(epochs=3)),
    "variational-full": posterior(methods.FullCovariance(epochs=3)),
    "variational-flow": posterior(methods.MultiplicativeFlow(depth=2, hidden=2, epochs=3)),
    "variational-hypernetwork": posterior(methods.Hypernetwork(depth=1, hidden=2, epochs=3)),
    "variational-inducing": posterior(methods.InducingWeights(inducing=2, epochs=3)),
    "head-variational": posterior(nn.VariationalLastLayer(epochs=3)),
    "head-gaussian-process": posterior(nn.GaussianProcessHead(epochs=3, features=8)),
    "head-natural": posterior(nn.NaturalPosteriorNetwork(epochs=3, latent=2)),
    "heteroscedastic": posterior(START, Y, likelihoods.Heteroscedastic(), outputs=2),
    "student-t": posterior(START, Y, likelihoods.StudentT(df=5.0)),
    "mixture": posterior(START, Y, likelihoods.Mixture(2), outputs=6),
    "poisson": posterior(START, COUNTS, likelihoods.Poisson()),
    "quantiles": posterior(START, Y, likelihoods.Quantiles((0.1, 0.5, 0.9)), outputs=3),
    "evidence": Specimen(
        lambda: dubito.Evidence(-3.5, "laplace"), lambda value: (float(value), value.kind)
    ),
}

SETTINGS = {
    "AnchoredEnsemble": {"members": 3},
    "ConcreteDropout": {"initial_rate": 0.2},
    "ConstantSGD": {"chains": 3},
    "Ensemble": {"bagging": True},
    "FullCovariance": {"temperature": 0.5},
    "HMC": {"leaps": 7},
    "Hypernetwork": {"depth": 3},
    "IVON": {"epochs": 7},
    "InducingWeights": {"form": "ensemble"},
    "KroneckerCovariance": {"batch_size": 7},
    "Laplace": {"curvature": "diagonal"},
    "LowRankCovariance": {"rank": 3},
    "MAP": {"learning_rate": 0.25},
    "MCDropout": {"rate": 0.25},
    "MeanField": {"estimator": "flipout"},
    "Microcanonical": {"steps": 70},
    "MultiplicativeFlow": {"hidden": 7},
    "NTKEnsemble": {"members": 3},
    "NUTS": {"max_depth": 3},
    "RankOne": {"members": 3},
    "SGHMC": {"cycles": 3},
    "SGLD": {"epochs": 7},
    "SWAG": {"rank": 3},
    "Subspace": {"rank": 3},
    "VariationalDropout": {"epochs": 7},
}


def every_prior():
    return [
        priors.Normal(priors.FanIn(1.5)),
        priors.Normal(priors.EdgeOfChaos("tanh")),
        priors.DoubleExponential(0.5),
        priors.StudentT(0.5, 4.0),
        priors.Horseshoe(0.5),
        priors.ScaleMixture(0.5),
        priors.SpikeAndSlab(0.5),
        priors.ARD(),
        priors.ByName({"*.bias": priors.Horseshoe(1.0)}, default=priors.Normal(2.0)),
    ]


def densities(beliefs):
    small = Network(nn.MLP([2, 2, 1]), example=ROWS)
    return [belief.density(small) for belief in beliefs]


def log_priors(beliefs):
    return torch.cat([each.log_prob(ROWS.flatten()[None, :9]) for each in densities(beliefs)])


CHOICES = {
    "methods": Specimen(
        lambda: {name: getattr(methods, name)(**given) for name, given in SETTINGS.items()},
        lambda found: [getattr(found[name], *SETTINGS[name]) for name in found],
    ),
    "priors": Specimen(every_prior, log_priors),
    "prior-densities": Specimen(lambda: densities(every_prior()[-3:]), log_priors),
}

FOR_LABELS = (
    calibration.Temperature,
    calibration.VectorScaling,
    calibration.Platt,
    calibration.HistogramBinning,
    calibration.Isotonic,
    calibration.ScalingBinning,
)
FOR_NUMBERS = (calibration.VarianceScaling, calibration.QuantileRecalibration)
CHECKS = {
    "calibrated": Specimen(
        lambda: dubito.calibrate(
            network(methods.Ensemble(), LABELS, likelihoods.Bernoulli(), hidden=4), (X, LABELS)
        ),
        on_all_rows,
    ),
    "calibrated-numbers": Specimen(
        lambda: dubito.calibrate(network(START), (X, Y)),
        lambda model: (model.predict(NEW).interval(0.8), model.unfamiliarity(NEW)),
    ),
    "corrections-of-labels": Specimen(
        lambda: [kind.fit(LOGITS, CLASSES) for kind in FOR_LABELS],
        lambda corrections: [correct(LOGITS).probs[:5] for correct in corrections],
    ),
    "corrections-of-numbers": Specimen(
        lambda: [kind.fit(BELLS, Y) for kind in FOR_NUMBERS],
        lambda corrections: [correct(BELLS).quantile(0.8)[:5] for correct in corrections],
    ),
    "calibration": Specimen(
        lambda: calibration.fit(LOGITS, CLASSES),
        lambda correct: (correct(LOGITS).prediction_set(0.8), correct(LOGITS).unfamiliar),
    ),
    "density-ratio": Specimen(
        lambda: conformal.DensityRatio.fit(X, X + 0.5), lambda ratio: ratio(NEW)
    ),
    "mahalanobis": Specimen(lambda: ood.Mahalanobis.fit(X, LABELS), lambda far: far(NEW)),
    "table-detector": Specimen(lambda: ood.TableDetector.fit(X), lambda found: found.score(NEW)),
}

STRUCTURED = (
    kernels.Periodic().on(0) * kernels.SquaredExponential().on(1)
    + kernels.Linear()
    + kernels.RationalQuadratic()
    + kernels.SpectralMixture(2)
    + kernels.Constant()
)
PICTURES = X.reshape(-1)[:96].reshape(6, 1, 4, 4)
PROCESSES = {
    "gaussian-process": Specimen(lambda: gp.fit(X, Y), on_all_rows),
    "gp-kernels": process(kernel=STRUCTURED, method=gp.Exact(optimize=False)),
    "gp-borrowed": Specimen(
        lambda: gp.fit(X[:12], Y[:12], kernel=kernels.GPyTorch(borrowed_kernel())),
        network=borrowed_kernel,
    ),
    "gp-collapsed": process(method=gp.Collapsed(inducing=4, iterations=3)),
    "gp-random-features": process(method=gp.RandomFeatures(features=16, iterations=3)),
    "gp-variational": process(method=gp.Variational(inducing=4, mean_points=4, epochs=3)),
    "gp-full-scale": process(method=gp.FullScale(inducing=4, neighbors=4)),
    "gp-conjugate-gradients": process(method=gp.ConjugateGradients(rank=4, steps=2)),
    "gp-grid": process(method=gp.KISS(rank=4, steps=2, grid=12)),
    "gp-labels": process(Y > 0),
    "gp-deep": process(method=gp.DeepGP(inducing=4, epochs=3)),
    "gp-deep-kernel": process(rows=20, method=gp.DeepKernel(nn.MLP([2, 3, 2]), epochs=3)),
    "gp-sampled-kernel": process(method=gp.BayesianDeepKernel(nn.MLP([2, 3, 2]), sampler=CHAINS)),
    "gp-monte-carlo": process(kernel=infinite.MonteCarlo(nn.MLP([2, 3, 3]), draws=4)),
    "gp-infinite": process(kernel=infinite.NNGP(infinite.dense_network(2, "tanh"))),
    "infinite-layers": Specimen(
        lambda: [
            infinite.NTK(
                [
                    infinite.Conv(),
                    infinite.ReLU(),
                    infinite.AveragePool(),
                    infinite.Flatten(),
                    infinite.Dense(),
                ]
            ),
            infinite.NNGP(
                [
                    infinite.Dense(),
                    infinite.Residual([infinite.LayerNorm(), infinite.Attention()]),
                    infinite.Erf(),
                    infinite.GlobalAveragePool(),
                    infinite.Dense(),
                ]
            ),
        ],
        lambda pair: (pair[0](PICTURES), pair[1](PICTURES[:, 0])),
    ),
    "neural-process": Specimen(
        lambda: (
            gp.NeuralProcess(width=8, steps=2)
            .fit(gp.prior_tasks(inputs=2, points=8, tasks=2))
            .condition(X[:6], Y[:6])
        )
    ),
}

WORDS = COUNTS.reshape(12, 5)
FACTORS = [(["rain"], [0.8, 0.2]), (["rain", "wet"], [[0.9, 0.1], [0.2, 0.8]])]
SENTENCES = [[{"word": word} for word in each.split()] for each in ("the dog barks", "a cat naps")]


def hidden_markov(emission, x):
    return Specimen(
        lambda: classical.HiddenMarkovModel(2, emission, max_iter=20, n_init=1, tol=0.01).fit(x),
        lambda model: (model.log_likelihood(x), model.predict_proba(x)[:5], model.predict(x)[:5]),
    )


def state_space(parts):
    return classical.StateSpaceModel(parts=parts, tol=0.01, n_init=1).fit(Y)


CLASSICAL = {
    "hidden-markov-gaussian": hidden_markov("gaussian", X),
    "hidden-markov-poisson": hidden_markov("poisson", COUNTS),
    "hidden-markov-categorical": hidden_markov("categorical", CLASSES),
    "state-space": Specimen(
        lambda: state_space([classical.Trend(), classical.Seasonal(3)]),
        lambda model: (moments(model.forecast(Y, 3)), model.smooth(Y).means[:3]),
    ),
    "state-space-level": Specimen(
        lambda: state_space([classical.Level()]), lambda model: model.log_likelihood(Y)
    ),
    "online-filter": Specimen(
        lambda: classical.StateSpaceModel([[1, 1], [0, 1]], [1, 0], [0.0, 0.01], 0.25).online(Y),
        lambda tracker: moments(tracker.forecast(3)),
    ),
    "topics": Specimen(
        lambda: classical.TopicModel(2, tol=0.01).fit(WORDS), lambda model: model.transform(WORDS)
    ),
    "chain-crf": Specimen(
        lambda: classical.ChainCRF().fit(SENTENCES, [["article", "noun", "verb"]] * 2),
        lambda model: model.predict_proba(SENTENCES),
    ),
    "factor-graph": Specimen(
        lambda: classical.FactorGraph(FACTORS),
        lambda graph: (graph.marginal(["rain"], {"wet": 1}), graph.marginals(method="loopy")),
    ),
    "gaussian-mixture": Specimen(
        lambda: classical.GaussianMixture(2, method="variational", tol=0.01, n_init=1).fit(X),
        lambda model: (model.score_samples(NEW), model.predict_proba(NEW)),
    ),
    "linear-regression": Specimen(
        lambda: classical.BayesianLinearRegression().fit(X, Y),
        lambda model: moments(model.predict_distribution(NEW)),
    ),
}

BITS = (X.reshape(30, 4) > 0).astype(np.float32)


def learned(kind, question, *data, **settings):
    return Specimen(
        lambda: kind(epochs=2, **settings).fit(*data),
        lambda model: getattr(model, question)(data[0][:5]),
    )


def density_detector():
    return ood.DensityDetector.fit(generative.Flow(depth=2, hidden=2, epochs=2).fit(X[:30]), X[30:])


GENERATIVE = {
    "vae": learned(generative.VAE, "log_prob", X, posterior="planar", flow_depth=1),
    "vae-of-bits": learned(
        generative.VAE, "log_prob", BITS, encoder=nn.MLP([4, 3, 2]), decoder=nn.MLP([1, 3, 4])
    ),
    "flow": learned(generative.Flow, "log_prob", X, depth=2, hidden=4),
    "rbm": learned(generative.RBM, "log_prob", BITS, hidden=3),
    "deep-belief": learned(
        generative.DeepBeliefNetwork,
        "predict_proba",
        BITS,
        LABELS[:30],
        hidden=(3, 2),
        tuning_epochs=2,
    ),
    "deep-boltzmann": learned(generative.DeepBoltzmannMachine, "transform", BITS, hidden=(3, 2)),
    "energy": learned(generative.EnergyModel, "score", X),
    "score": learned(generative.ScoreModel, "score", X),
    "spen": learned(generative.SPEN, "predict_proba", X, X > 0, measurements=2),
    "density-detector": Specimen(density_detector, lambda found: (found.score(NEW), found(NEW))),
}


def with_defaults(kind):
    return Specimen(lambda: storage._KINDS[kind](), lambda found: type(found).__name__)


DEFAULTS = {
    path.stem: with_defaults(path.stem.removeprefix("default-"))
    for path in sorted(FOLDER.glob("default-*"))
}
SPECIMENS = TABLES | NETWORKS | CHOICES | CHECKS | PROCESSES | CLASSICAL | GENERATIVE | DEFAULTS


def path_of(name):
    return FOLDER / f"{name}.safetensors"


def library_kinds():
    for module in pkgutil.walk_packages(dubito.__path__, "dubito."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    return {n: kind for n, kind in storage._KINDS.items() if kind.__module__.startswith("dubito.")}


def kinds_in_no_file():
    contents = (storage.SavedFile.open(path).content for path in FOLDER.iterdir())
    filed = {entry["kind"] for content in contents for entry in content["objects"]}
    return {name: kind for name, kind in library_kinds().items() if name not in filed}


def add(name, specimen):
    if not path_of(name).exists():
        model = specimen.make()
        dubito.save({"model": model, "predicted": specimen.ask(model)}, path_of(name))
        print(f"Wrote {path_of(name)}")


if __name__ == "__main__":
    for name, specimen in SPECIMENS.items():
        add(name, specimen)
    for name, kind in kinds_in_no_file().items():
        if issubclass(kind, (methods.Method, likelihoods.Likelihood, priors.Prior, kernels.Kernel)):
            add(f"default-{name}", with_defaults(name))
