"""Gaussian processes: kernels, solvers, predictions, and the deep and infinitely wide kinds."""

import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch

import dubito
from benchmarks.features import feature
from benchmarks.suites.gp import scikit_learn_process
from dubito import gp, likelihoods, methods
from dubito.gp import infinite, kernels
from dubito.nn import MLP

warnings.simplefilter("ignore")
FOLDER = tempfile.TemporaryDirectory()
FIXED = {"kernel": kernels.Matern(2.0, 1.0), "likelihood": likelihoods.Gaussian(0.2)}


@cache
def table(rows, columns=4, seed=0):
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, columns))
    return x, np.sin(2 * x[:, 0]) * np.tanh(x[:, 1]) + 0.3 * x[:, -1] + random.normal(0, 0.2, rows)


@cache
def fitted(rows):
    theirs = scikit_learn_process(4, optimizer=None).fit(*table(rows))
    return gp.fit(*table(rows), method=gp.Exact(optimize=False), **FIXED), theirs


@feature("gp.fit, the default", (20, 100, 1000), peer="scikit-learn")
def default(rows):
    return lambda: gp.fit(*table(rows)), lambda: scikit_learn_process(4).fit(*table(rows))


@feature("gp.fit, trend and season", (40, 100, 1000), peer="scikit-learn")
def seasonal(rows):
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ExpSineSquared, WhiteKernel

    t = np.arange(rows * 1.0)[:, None]
    y = np.sin(t[:, 0] * np.pi / 6) + 3 * (t[:, 0] / rows) ** 2 + table(rows)[1] / 3
    ours = kernels.SquaredExponential() + kernels.Periodic(12.0)
    theirs = 1.0 * RBF(rows / 3) + 1.0 * ExpSineSquared(1.0, 12.0) + WhiteKernel(0.1)
    return (
        lambda: gp.fit(t, y, kernel=ours),
        lambda: GaussianProcessRegressor(theirs, normalize_y=True).fit(t, y),
    )


@feature("gp predict, fitted on 500 rows", (1, 1000, 10_000), peer="scikit-learn")
def predict(rows):
    (ours, theirs), new = fitted(500), table(rows, seed=1)[0]
    return lambda: ours.predict(new).std, lambda: theirs.predict(new, return_std=True)


@feature("gp, 16 joint draws", (10, 150, 1500), peer="scikit-learn")
def draws(rows):
    (ours, theirs), new = fitted(500), table(rows, seed=1)[0]
    return lambda: ours.functions(16)(new), lambda: theirs.sample_y(new, 16)


@feature("gp update with 10 rows", (20, 200, 2000), peer="scikit-learn, fitting again")
def update(rows):
    ours, theirs = fitted(rows)[0], scikit_learn_process(4, optimizer=None)
    return lambda: ours.update(table(10, seed=1)), lambda: theirs.fit(*table(rows + 10))


@feature(
    "gp, loading a file and predicting a row",
    (20, 200, 2000),
    baseline="scikit-learn, fitting with no tuning",
)
def load(rows):
    dubito.save(fitted(rows)[0], path := Path(FOLDER.name, f"{rows}.safetensors"))
    theirs, new = scikit_learn_process(4, optimizer=None), table(1)[0]
    return lambda: dubito.load(path).predict(new).std, lambda: theirs.fit(*table(rows))


def kernel_matrix(name, theirs):
    @feature(f"kernels.{name}", (20, 150, 1500), peer="GPyTorch")
    def prepare(rows):
        import gpytorch

        x = torch.from_numpy(table(rows)[0])
        options = {"num_mixtures": 4} if name == "SpectralMixture" else {}
        ours = getattr(kernels, name)().started(kernels.Sample(x))
        module = getattr(gpytorch.kernels, theirs)(ard_num_dims=4, **options).double()
        return lambda: ours(x), lambda: module.requires_grad_(False)(x).to_dense()

    return prepare


KERNELS = [
    kernel_matrix("SquaredExponential", "RBFKernel"),
    kernel_matrix("Matern", "MaternKernel"),
    kernel_matrix("RationalQuadratic", "RQKernel"),
    kernel_matrix("Periodic", "PeriodicKernel"),
    kernel_matrix("Linear", "LinearKernel"),
    kernel_matrix("SpectralMixture", "SpectralMixtureKernel"),
]


def gpytorch_solve(x, y, new, approximate):
    """Means and variances at fixed hyperparameters, with solves as close as dubito's."""
    import gpytorch

    x, y, new = map(torch.from_numpy, (x, y, new))
    noise = gpytorch.likelihoods.GaussianLikelihood()

    class Model(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(x, y, noise)
            self.kernel = approximate(gpytorch.kernels, x, noise)

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    noise.noise, model = 0.04, Model().double().eval()
    with torch.no_grad(), gpytorch.settings.eval_cg_tolerance(1e-4):
        return model(new).variance


def their_matern(theirs, *_):
    return theirs.MaternKernel().initialize(lengthscale=2.0)


def their_features(theirs, *_):
    return theirs.RFFKernel(512, num_dims=2).initialize(lengthscale=2.0)


def solver(method, sizes, theirs, baseline=None):
    against = {"baseline": baseline} if baseline else {"peer": "GPyTorch"}

    @feature(f"gp.{type(method).__name__}, solve and predict 100", sizes, **against)
    def prepare(rows):
        (x, y), new = table(rows, 2), table(100, 2, 1)[0]
        return (
            lambda: gp.fit(x, y, method=method, **FIXED).predict(new).std,
            lambda: gpytorch_solve(x, y, new, theirs),
        )

    return prepare


def their_sparse(theirs, x, noise):
    return theirs.InducingPointKernel(their_matern(theirs), x[:256].clone(), noise)


def their_grid(theirs, *_):
    return theirs.GridInterpolationKernel(their_matern(theirs), 50, grid_bounds=[(-5, 5)] * 2)


SOLVERS = [
    solver(gp.Exact(optimize=False), (30, 300, 3000), their_matern),
    solver(gp.ConjugateGradients(optimize=False), (30, 300, 3000), their_matern),
    solver(gp.KISS(optimize=False, grid=50), (100, 500, 5000), their_grid),
    solver(gp.Collapsed(optimize=False), (300, 2000, 20_000), their_sparse),
    solver(gp.RandomFeatures(optimize=False), (300, 1000, 10_000), their_features),
    solver(gp.FullScale(optimize=False), (100, 400, 4000), their_matern, "GPyTorch's exact solver"),
]


def gpytorch_training(x, y, likelihood, epochs, inducing, network=None):
    """Its variational process, by Adam on batches of 256."""
    import gpytorch

    x, y = torch.tensor(x).float(), torch.tensor(y).float()
    network = network or torch.nn.Identity()

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self, points):
            values = gpytorch.variational.CholeskyVariationalDistribution(len(points))
            super().__init__(gpytorch.variational.VariationalStrategy(self, points, values))
            matern = gpytorch.kernels.MaternKernel(ard_num_dims=points.shape[1])
            self.kernel = gpytorch.kernels.ScaleKernel(matern)

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    model = Model(network(x[:inducing]).detach().clone())
    noise = getattr(gpytorch.likelihoods, f"{likelihood}Likelihood")()
    bound = gpytorch.mlls.VariationalELBO(noise, model, len(x))
    adam = torch.optim.Adam([*bound.parameters(), *network.parameters()], 0.01)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(256):
            adam.zero_grad()
            (-bound(model(network(x[batch])), y[batch])).backward()
            adam.step()


EPOCHS = {"epochs": 20, "batch_size": 256}


def variational(name):
    @feature(f"gp.Variational, {name}, 20 epochs", (100, 500, 5000), peer="GPyTorch")
    def prepare(rows):
        x, y = table(rows)
        y = y > 0 if name == "Bernoulli" else y
        options = {"likelihood": getattr(likelihoods, name)()}
        return (
            lambda: gp.fit(x, y, method=gp.Variational(inducing=64, **EPOCHS), **options),
            lambda: gpytorch_training(x, y, name, 20, 64),
        )

    return prepare


VARIATIONAL = [variational(name) for name in ("Gaussian", "Bernoulli", "StudentT")]


def classifier(method):
    @feature(f"gp.{type(method).__name__}", (20, 60, 600), peer="scikit-learn's Laplace")
    def prepare(rows):
        from sklearn.gaussian_process import GaussianProcessClassifier
        from sklearn.gaussian_process.kernels import Matern

        x, y = table(rows)
        theirs = GaussianProcessClassifier(1.0 * Matern(np.full(4, 2.0), nu=2.5))
        return lambda: gp.fit(x, y > 0, method=method), lambda: theirs.fit(x, y > 0)

    return prepare


CLASSIFIERS = [classifier(gp.Laplace()), classifier(gp.ExpectationPropagation())]


@feature("gp.DeepKernel, 20 epochs", (100, 500, 5000), peer="GPyTorch")
def deep_kernel(rows):
    (x, y), solver = table(rows), gp.Variational(inducing=64)
    return (
        lambda: gp.fit(x, y, method=gp.DeepKernel(MLP([4, 50, 2]), solver=solver, **EPOCHS)),
        lambda: gpytorch_training(x, y, "Gaussian", 20, 64, MLP([4, 50, 2])),
    )


@feature("gp.DeepGP, 20 epochs", (100, 500, 5000), baseline="GPyTorch, one layer")
def deep(rows):
    return (
        lambda: gp.fit(*table(rows), method=gp.DeepGP(inducing=64, **EPOCHS)),
        lambda: gpytorch_training(*table(rows), "Gaussian", 20, 64),
    )


@feature("gp.BayesianDeepKernel, 40 steps", (20, 50, 500), baseline="scikit-learn, 100 gradients")
def sampled(rows):
    sampler = methods.Microcanonical(chains=1, steps=40, draws=4, start=methods.MAP(epochs=10))
    method, theirs = gp.BayesianDeepKernel(MLP([4, 16, 2]), sampler=sampler), fitted(rows)[1]
    return (
        lambda: gp.fit(*table(rows), method=method),
        lambda: [theirs.log_marginal_likelihood(theirs.kernel_.theta, True) for _ in range(100)],
    )


@feature("gp.NeuralProcess, fit", (2, 10, 100), "steps", baseline="drawing the tasks")
def neural_fit(steps):
    tasks = gp.prior_tasks()
    return (
        lambda: gp.NeuralProcess(steps=steps).fit(tasks),
        lambda: [next(tasks) for _ in range(steps)],
    )


@feature("gp.NeuralProcess, predict", (1, 500, 5000), baseline="an exact process, tuned")
def neural_predict(rows):
    process = gp.NeuralProcess(steps=2).fit(gp.prior_tasks(inputs=4))
    context, new = table(40), table(rows, seed=1)[0]
    return (
        lambda: process.condition(*context).predict(new).std,
        lambda: gp.fit(*context).predict(new).std,
    )


def limit(name, kernel, sizes, shape=(64,)):
    @feature(f"infinite.{name}", sizes, baseline="scikit-learn's Matérn kernel")
    def prepare(rows):
        from sklearn.gaussian_process.kernels import Matern

        x = table(rows, int(np.prod(shape)))[0]
        return lambda: kernel(x.reshape(rows, *shape)), lambda: Matern(8.0, nu=2.5)(x)

    return prepare


LIMITS = [
    limit("NNGP, 3 ReLU layers", infinite.NNGP(infinite.dense_network()), (20, 200, 2000)),
    limit("NTK, 3 ReLU layers", infinite.NTK(infinite.dense_network()), (20, 200, 2000)),
    limit("NNGP, 3 tanh layers", infinite.NNGP(infinite.dense_network(3, "tanh")), (20, 100, 1000)),
    limit("NNGP, Myrtle on 8 x 8", infinite.NNGP(infinite.myrtle()), (4, 10, 100), (1, 8, 8)),
    limit("MonteCarlo, 64 draws", infinite.MonteCarlo(MLP([64, 64, 64])), (20, 100, 1000)),
]
