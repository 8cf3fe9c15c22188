"""Hidden Markov and state-space models, topics, CRFs, factor graphs, mixtures and regression."""

import logging
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy import sparse

import dubito
from benchmarks.features import feature
from benchmarks.suites.classical import hidden_markov_pair
from dubito import classical

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
FOLDER = tempfile.TemporaryDirectory()
STEPS = (100, 5000, 50_000)


def markov(name, kind, ours, theirs, sizes=STEPS):
    @feature(f"HiddenMarkovModel.{name}, {kind}", sizes, "steps", peer="hmmlearn")
    def prepare(steps):
        build, build_peer = hidden_markov_pair(kind, 4)
        x = build().sample(steps, random_state=1)[0].reshape(steps, -1)
        model, peer = build().fit(x), build_peer("scaling").fit(x)
        if name == "fit":
            return lambda: build().fit(x), lambda: build_peer("scaling").fit(x)
        return lambda: ours(model, x), lambda: theirs(peer, x)

    return prepare


MARKOV = [
    *(markov("fit", kind, None, None) for kind in ("Gaussian", "categorical", "Poisson")),
    markov("predict", "Gaussian", lambda m, x: m.predict(x), lambda m, x: m.predict(x)),
    markov("smooth", "Gaussian", lambda m, x: m.smooth(x), lambda m, x: m.predict_proba(x)),
    markov("log_likelihood", "Gaussian", lambda m, x: m.log_likelihood(x), lambda m, x: m.score(x)),
    markov(
        "sample",
        "Gaussian",
        lambda m, x: m.sample(len(x)),
        lambda m, x: m.sample(len(x)),
        (100, 300, 3000),
    ),
]


@feature("HiddenMarkovModel, the default fit", (100, 1000, 10_000), "steps", peer="hmmlearn")
def markov_default(steps):
    from hmmlearn.hmm import GaussianHMM

    x = hidden_markov_pair("Gaussian", 3)[0]().sample(steps, random_state=1)[0][:, None]
    settings = {"n_iter": 500, "tol": 1e-6 * steps, "implementation": "scaling"}
    return (
        lambda: classical.HiddenMarkovModel(3).fit(x),
        lambda: [GaussianHMM(3, random_state=seed, **settings).fit(x) for seed in range(5)],
    )


@cache
def series(steps):
    random, t = np.random.default_rng(1), np.arange(steps)
    y = 0.1 * t + random.normal(0, 0.4, steps).cumsum() + 3 * np.sin(t * np.pi / 6)
    return np.where(random.random(steps) < 0.05, np.nan, y + random.normal(size=steps))


def structural(steps, season=True):
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    parts = [classical.Trend(), classical.Seasonal(12)] if season else [classical.Level()]
    form = {"level": "lltrend", "seasonal": 12} if season else {"level": "llevel"}
    theirs = UnobservedComponents(series(steps), use_exact_diffuse=True, **form)
    return classical.StateSpaceModel(parts=parts), theirs


def structural_fit(name, season):
    @feature(f"StateSpaceModel.fit, {name}", (60, 300, 3000), "steps", peer="statsmodels")
    def prepare(steps):
        ours, theirs = structural(steps, season)
        return (
            lambda: ours.fit(series(steps)),
            lambda: theirs.fit(disp=False, return_params=True, maxiter=500),
        )

    return prepare


FITS = [structural_fit("level", False), structural_fit("trend and season", True)]


def quietly(function, **options):
    with warnings.catch_warnings(action="ignore"):
        return function(**options)


@feature("StateSpaceModel.fit, 10 steps of EM", (60, 500, 5000), "steps", peer="statsmodels")
def by_em(steps):
    from statsmodels.tsa.statespace.dynamic_factor_mq import DynamicFactorMQ

    random = np.random.default_rng(1)
    truth = classical.StateSpaceModel(0.8 * np.eye(3), random.normal(size=(6, 3)), 1.0, 1.0)
    y, settings = truth.sample(steps, random)[0], {"max_iter": 10, "tol": 0, "n_init": 1}
    theirs = DynamicFactorMQ(y, factors=1, factor_multiplicities=3, idiosyncratic_ar1=False)
    return (
        lambda: classical.StateSpaceModel(n_states=3, **settings).fit(y),
        lambda: quietly(theirs.fit, maxiter=10, tolerance=0, disp=False, return_params=True),
    )


def states(name, ours, theirs):
    @feature(f"StateSpaceModel.{name}, 13 states", (60, 1000, 10_000), "steps", peer="statsmodels")
    def prepare(steps):
        model, peer = structural(steps)
        model.fit(series(100))
        variances = [model.observation_covariance_.item(), *model.transition_covariance_.diagonal()]
        return lambda: ours(model, series(steps)), lambda: theirs(peer, variances[:4])

    return prepare


STATES = [
    states("log_likelihood", lambda m, y: m.log_likelihood(y), lambda m, v: m.loglike(v)),
    states("filter", lambda m, y: m.filter(y), lambda m, v: m.filter(v, return_ssm=True)),
    states("decompose", lambda m, y: m.decompose(y), lambda m, v: m.smooth(v, return_ssm=True)),
    states(
        "forecast",
        lambda m, y: m.forecast(y, 12).interval(0.9),
        lambda m, v: m.filter(v, cov_type="none").get_forecast(12).conf_int(0.1),
    ),
    states(
        "one_step_ahead",
        lambda m, y: m.one_step_ahead(y, 30).interval(0.9),
        lambda m, v: m.filter(v, cov_type="none").get_prediction(30).conf_int(0.1),
    ),
]


@feature("OnlineFilter.update", (1, 10, 100), "steps", peer="statsmodels")
def online(steps):
    ours, theirs = structural(100)
    tracker = ours.fit(series(100)).online(series(100))
    results = theirs.filter([1.0, 0.1, 0.01, 0.01], cov_type="none")
    return (
        lambda: [tracker.update(1.0) for _ in range(steps)],
        lambda: [results.extend([1.0]) for _ in range(steps)],
    )


@feature("classical, loading a file", (2, 20, 200), "states", baseline="NumPy's load of one array")
def load(count):
    model = hidden_markov_pair("Poisson", count)[0]().fit(np.arange(30))
    dubito.save(model, path := Path(FOLDER.name, "model.safetensors"))
    np.save(plain := Path(FOLDER.name, "transition.npy"), model.transition_)
    return lambda: dubito.load(path), lambda: np.load(plain)


@cache
def documents(count):
    random = np.random.default_rng(1)
    words = random.dirichlet([0.2] * 8, count) @ random.dirichlet([0.05] * 1000, 8)
    return sparse.csr_matrix(random.multinomial(80, words))


@feature("TopicModel.fit", (20, 100, 1000), "documents", peer="scikit-learn")
def topics(count):
    from sklearn.decomposition import LatentDirichletAllocation

    x = documents(count)
    return lambda: classical.TopicModel(8).fit(x), lambda: LatentDirichletAllocation(8).fit(x)


@feature("TopicModel.transform", (1, 200, 2000), "documents", peer="scikit-learn")
def shares(count):
    from sklearn.decomposition import LatentDirichletAllocation

    ours = classical.TopicModel(8).fit(documents(100))
    theirs = LatentDirichletAllocation(8, max_iter=3).fit(documents(100))
    return lambda: ours.transform(documents(count)), lambda: theirs.transform(documents(count))


@cache
def sentences(count):
    random = np.random.default_rng(1)
    labels = (random.integers(3, size=(count, 20)).cumsum(1)) % 8
    words = 40 * labels[..., None] + random.integers(120, size=(count, 20, 6))
    x = [[[f"{k}={word}" for k, word in enumerate(token)] for token in each] for each in words]
    return x, labels.astype(str).tolist()


def their_tagger(x, y):
    import pycrfsuite

    trainer, tagger = pycrfsuite.Trainer(verbose=False), pycrfsuite.Tagger()
    for pair in zip(x, y, strict=True):
        trainer.append(*pair)
    trainer.set_params({"c2": 0.5, "feature.possible_transitions": True})
    trainer.train(path := str(Path(FOLDER.name, "tagger")))
    tagger.open(path)
    return tagger


@feature("ChainCRF.fit", (10, 100, 1000), "sentences", peer="CRFsuite")
def crf(count):
    data = sentences(count)
    return lambda: classical.ChainCRF().fit(*data), lambda: their_tagger(*data)


@feature("ChainCRF.predict", (1, 100, 1000), "sentences", peer="CRFsuite")
def tags(count):
    ours, theirs = classical.ChainCRF().fit(*sentences(100)), their_tagger(*sentences(100))
    x = sentences(count)[0]
    return lambda: ours.predict(x), lambda: [theirs.tag(each) for each in x]


@feature("ChainCRFLayer, gradient", (1, 32, 320), "sentences", baseline="a PyTorch forward pass")
def layer(count):
    ours, scores = classical.ChainCRFLayer(10), torch.randn(count, 40, 10, requires_grad=True)

    def theirs():
        totals = scores[:, 0]
        for step in scores.unbind(1)[1:]:
            totals = (totals[:, :, None] + ours.transition).logsumexp(1) + step
        totals.logsumexp(1).sum().backward()

    return lambda: ours(scores, scores.argmax(2)).sum().backward(), theirs


def ladder(size):
    random = np.random.default_rng(1)
    pairs = [(i, i + step) for step in (1, 2) for i in range(size - step)]
    return [(pair, random.uniform(0.5, 1.5, (3, 3))) for pair in pairs]


def graph(name, ours):
    @feature(f"FactorGraph.{name}", (5, 30, 300), "variables", baseline="a log-sum-exp a factor")
    def prepare(size):
        from scipy.special import logsumexp

        model = classical.FactorGraph(factors := ladder(size), max_iter=50)
        x = model.sample(500, random_state=0)
        return lambda: ours(model, x), lambda: [logsumexp(table, 0) for _, table in factors]

    return prepare


GRAPHS = [
    graph("marginals", lambda model, x: model.marginals()),
    graph("marginals, loopy", lambda model, x: model.marginals(method="loopy")),
    graph("most_probable", lambda model, x: model.most_probable()),
    graph("fit, one update", lambda model, x: model.set_params(max_iter=1).fit(x)),
]


@cache
def points(rows, columns=5):
    random = np.random.default_rng(1)
    centers = random.normal(0, 2, (4, columns))
    return centers[random.integers(4, size=rows)] + random.standard_normal((rows, columns))


def mixture(method, peer):
    @feature(f"GaussianMixture.fit, {method}", (100, 2000, 20_000), peer="scikit-learn")
    def prepare(rows):
        from sklearn import mixture

        tol = 1e-5 * (rows if method == "variational" else 1)  # that one's is for all the rows
        theirs = getattr(mixture, peer)(n_components=4, n_init=5, tol=tol, random_state=0)
        ours = classical.GaussianMixture(4, method=method)
        return lambda: ours.fit(points(rows)), lambda: theirs.fit(points(rows))

    return prepare


MIXTURES = [mixture("em", "GaussianMixture"), mixture("variational", "BayesianGaussianMixture")]


@feature("GaussianMixture.predict_proba", (1, 10_000, 100_000), peer="scikit-learn")
def components(rows):
    from sklearn.mixture import GaussianMixture

    ours, theirs = (
        kind(4).fit(points(500)) for kind in (classical.GaussianMixture, GaussianMixture)
    )
    return lambda: ours.predict_proba(points(rows)), lambda: theirs.predict_proba(points(rows))


def line(rows):
    x = points(rows, 30)
    return x, x[:, :5].sum(1) + np.random.default_rng(2).standard_normal(rows)


def regression(name, relevance, peer):
    @feature(f"BayesianLinearRegression.{name}", (200, 5000, 50_000), peer="scikit-learn")
    def prepare(rows):
        from sklearn import linear_model

        data, theirs = line(rows), getattr(linear_model, peer)()
        ours = classical.BayesianLinearRegression(relevance=relevance)
        return lambda: ours.fit(*data), lambda: theirs.fit(*data)

    return prepare


LINES = [
    regression("fit", False, "BayesianRidge"),
    regression("fit, relevance", True, "ARDRegression"),
]


@feature("BayesianLinearRegression.predict", (1, 10_000, 100_000), peer="scikit-learn")
def error_bars(rows):
    from sklearn.linear_model import BayesianRidge

    ours, theirs = (
        kind().fit(*line(200)) for kind in (classical.BayesianLinearRegression, BayesianRidge)
    )
    x = points(rows, 30)
    return lambda: ours.predict(x, return_std=True), lambda: theirs.predict(x, return_std=True)
