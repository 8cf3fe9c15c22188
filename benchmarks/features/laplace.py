"""Laplace in each curvature, `update`, and export."""

import tempfile
import warnings
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import dubito
from benchmarks.features import feature
from dubito import export, likelihoods, methods, priors

FITTED, PREDICTED = (100, 1_000, 10_000), (1, 100, 1_000)
CLASSES, PRECISION = 6, 50.0
FORMS = {"diagonal": "diag", "kronecker": "kron", "full": "full"}
FOLDER = tempfile.TemporaryDirectory()


def examples(kind, rows, seed=0):
    shape = (3, 12, 12) if kind == "CNN" else (32,)
    patterns = torch.randn(CLASSES, *shape, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1 + seed)
    y = torch.randint(CLASSES, (rows,), generator=generator)
    return 0.3 * patterns[y] + torch.randn(rows, *shape, generator=generator), y


@cache
def trained(kind, width=128):
    torch.manual_seed(0)
    if kind == "CNN":
        first = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.Flatten()
        network = nn.Sequential(*first, nn.ReLU(), nn.Linear(144, CLASSES))
    else:
        hidden = nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        network = nn.Sequential(*hidden, nn.Linear(width, CLASSES))
    train(network, *examples(kind, 1_000), epochs=4)
    return network.eval()


def train(network, x, y, epochs):
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for rows in (part for _ in range(epochs) for part in torch.randperm(len(y)).split(64)):
        optimizer.zero_grad()
        functional.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()


def ours(network, data, form="auto", uncertain="all", **options):
    method = methods.Laplace(form)
    return dubito.fit(
        network, data, likelihoods.Categorical(), method, uncertain=uncertain, **options
    )


def theirs(network, data, form, uncertain="all"):
    from laplace import Laplace

    fitted = Laplace(network, "classification", uncertain, FORMS[form], prior_precision=PRECISION)
    fitted.fit(DataLoader(TensorDataset(*data), 256))
    return fitted


def beside_laplace_torch(kind, form, uncertain="all", width=128):
    name = f"Laplace, {form}, {kind if uncertain == 'all' else 'last layer'}"
    prior = priors.Normal(std=PRECISION**-0.5)

    @feature(f"fit, {name}", FITTED, peer="laplace-torch")
    def fit(rows):
        arguments = trained(kind, width), examples(kind, rows), form, uncertain
        return lambda: ours(*arguments, prior=prior), lambda: theirs(*arguments)

    @cache
    def fitted():
        arguments = trained(kind, width), examples(kind, 500), form, uncertain
        return ours(*arguments, prior=prior), theirs(*arguments)

    # The peer builds a Jacobian for each row, so it gets fewer.
    @feature(f"predict, {name}", (1, 16, 160), peer="laplace-torch")
    def predict(rows):
        (own, other), x = fitted(), examples(kind, rows, seed=1)[0]
        return lambda: own.predict(x).probs, lambda: [other(part) for part in x.split(16)]

    return fit, predict


PEERS = [
    *beside_laplace_torch("MLP", "kronecker"),
    *beside_laplace_torch("CNN", "kronecker"),
    *beside_laplace_torch("MLP", "diagonal", width=48),
    *beside_laplace_torch("MLP", "full", width=12),
    *beside_laplace_torch("MLP", "kronecker", "last_layer"),
]


@feature("fit, Laplace with the defaults, tuning included", FITTED, peer="laplace-torch")
def defaults(rows):
    network, data = trained("MLP"), examples("MLP", rows)

    def tuned():
        with warnings.catch_warnings(action="ignore"):  # a reminder that it always gives
            theirs(network, data, "kronecker").optimize_prior_precision("glm")

    return lambda: ours(network, data), tuned


def backward(network, x):
    torch.autograd.grad(network(x).sum(), list(network.parameters()))


@feature("fit, Laplace, low_rank, MLP", FITTED, baseline="a gradient over the rows")
def low_rank(rows):
    network, data = trained("MLP", 48), examples("MLP", rows)
    return lambda: ours(network, data, "low_rank"), lambda: backward(network, data[0])


@cache
def posterior(kind, method=None):
    method = method or methods.Laplace("kronecker")
    return dubito.fit(trained(kind), examples(kind, 1_000), likelihoods.Categorical(), method)


def updating(method):
    @feature(f"update, {type(method).__name__}, 5 epochs", FITTED, baseline="an Adam loop")
    def prepare(rows):
        earlier, data = posterior("MLP", method), examples("MLP", rows, seed=2)
        plain = trained.__wrapped__("MLP")
        return lambda: earlier.update(data, epochs=5, batch_size=64), lambda: train(plain, *data, 5)

    return prepare


UPDATES = [updating(methods.Laplace("kronecker")), updating(methods.MeanField(epochs=2))]


@feature("export.to_module, Laplace", (2,), baseline="torch.export of the plain network")
def to_module(rows):
    own, x = posterior("CNN"), examples("CNN", rows)[0]
    return lambda: export.to_module(own, x), lambda: torch.export.export(trained("CNN"), (x,))


@cache
def session(kind, method):
    import onnxruntime

    path, options = Path(FOLDER.name) / "model.onnx", onnxruntime.SessionOptions()
    export.to_onnx(posterior(kind, method), examples(kind, 8)[0], path)
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(path, options)


def deployed(kind, method):
    @feature(f"ONNX Runtime, {type(method).__name__}, {kind}", PREDICTED, baseline="predict")
    def prepare(rows):
        own, runtime, x = posterior(kind, method), session(kind, method), examples(kind, rows, 1)[0]
        return lambda: runtime.run(None, {"x": x.numpy()}), lambda: own.predict(x).epistemic

    return prepare


DEPLOYED = [
    deployed("MLP", methods.Laplace("kronecker")),
    deployed("CNN", methods.Laplace("kronecker")),
    deployed("MLP", methods.Ensemble(epochs=2)),
]
