"""What `test_team.py` runs under torchrun, and in its own process for comparison."""

import os
import signal
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

import dubito
from dubito import likelihoods, methods
from dubito.core import checkpoints
from dubito.core.data import Batch
from dubito.core.team import Team

QUICK = methods.MAP(epochs=5, batch_size=16)
METHODS = {
    "members": (methods.Ensemble(QUICK, 3), nn.Tanh),
    "mixture": (methods.Ensemble(methods.SWAG(epochs=8), 3), lambda: nn.Dropout(0.1)),
    "chains": (methods.NUTS(chains=3, steps=30, max_depth=8, start=QUICK), nn.Tanh),
    "one chain": (methods.SGHMC(chains=1, epochs=8, start=QUICK), nn.PReLU),
    "training": (QUICK, nn.PReLU),
    "variational": (methods.IVON(epochs=5, batch_size=16), nn.PReLU),
    "full": (methods.Laplace("full", start=QUICK), nn.Tanh),
    "kronecker": (methods.Laplace("kronecker", start=QUICK), nn.Tanh),
    "low rank": (methods.Laplace("low_rank", start=QUICK), nn.Tanh),
    "rank one": (methods.RankOne(members=2, epochs=5, batch_size=16), nn.Tanh),
    "tangent": (methods.NTKEnsemble(members=3, epochs=5, batch_size=16), nn.Tanh),
    "process head": (dubito.nn.GaussianProcessHead(features=16, epochs=5, batch_size=16), nn.Tanh),
    "last layer": (dubito.nn.VariationalLastLayer(epochs=8, batch_size=16), nn.Tanh),
    "dropout": (methods.ConcreteDropout(epochs=5, batch_size=16), nn.Tanh),
    "local": (methods.MeanField("local", epochs=5, batch_size=16), nn.Tanh),
    "batch norm": (QUICK, lambda: nn.BatchNorm1d(6)),
}
BY_ROWS = ["training", "variational", "rank one", "process head", "last layer", "dropout", "local"]
X = torch.randn(61, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1) + X[:, 0].mul(9).sin() / 3


def network(middle, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 6), middle(), nn.Linear(6, 1))


def fit(name, rank=0, **options):
    """Each process builds another network, as in a script that sets no seed."""
    method, middle = METHODS[name]
    return dubito.fit(network(middle, rank), (X, Y), likelihoods.Gaussian(), method, **options)


def summary(posterior):
    p = posterior.predict(X)
    return torch.stack([p.mean, p.epistemic, p.aleatoric])


@dataclass(frozen=True)
class Failing(methods.Method):
    """Fails in the second process."""

    fatal: bool

    def fit(self, model):
        if os.environ["RANK"] == "1":
            if self.fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("no luck")
        return QUICK.fit(model)


class Counting(nn.Tanh):
    most_rows = 0

    def forward(self, x):
        if x.requires_grad and self.training:
            Counting.most_rows = max(Counting.most_rows, len(x))
        return super().forward(x) + 0


def rows_in_a_step(name):
    Counting.most_rows = 0
    dubito.fit(network(Counting), (X, Y), likelihoods.Gaussian(std=1.0), METHODS[name][0])
    return Counting.most_rows


def gradients(rank):
    """On one batch: `Team.over_rows`'s, and `DistributedDataParallel`'s."""
    plain, wrapped = network(nn.Tanh), nn.parallel.DistributedDataParallel(network(nn.Tanh))

    def gradient(module, rows):
        nn.functional.mse_loss(module(rows.x)[:, 0], rows.y).backward()
        return [parameter.grad for parameter in module.parameters()]

    ours = Team.joined().over_rows(Batch(X[:60], Y[:60]), partial(gradient, plain), X.device)
    return ours, gradient(wrapped, Batch(X[rank:60:2], Y[rank:60:2]))


def error_of(data, method):
    try:
        dubito.fit(network(nn.Tanh), data, likelihoods.Gaussian(), method)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return ""


def main(folder):
    rank = int(os.environ["RANK"])
    results = {name: summary(fit(name, rank)) for name in METHODS}
    results["rows"] = {name: rows_in_a_step(name) for name in BY_ROWS}
    wrapped = nn.parallel.DistributedDataParallel(network(nn.PReLU))
    results["wrapped"] = summary(dubito.fit(wrapped, (X, Y), likelihoods.Gaussian(), QUICK))
    results["gradients"] = gradients(rank)
    dubito.save(fit("chains", rank), folder / "saved" / "posterior.safetensors")

    write, checkpoints._SECONDS, checkpoints._WORK_PER_WRITE = checkpoints.write, 0, 0
    # What a kill after seven steps of each loop would have left.
    checkpoints.write = lambda value, path: (
        (isinstance(value, dict) or value[0] < 8) and write(value, path)
    )
    for name in ("one chain", "last layer"):
        fit(name, rank, checkpoint=folder / name)
        results[f"{name}, resumed"] = summary(fit(name, rank, checkpoint=folder / name))

    results["other rows"] = error_of((X[rank::2], Y[rank::2]), QUICK)
    results["failure"] = error_of((X, Y), methods.Ensemble(Failing(False), 2))
    if rank == 0:
        results["alone"] = summary(fit("members", distributed=False))
    torch.save(results, folder / f"{rank}.pt")
    # torchrun would stop this process too. On another machine it could not, so wait for the error.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    (folder / "survivor.txt").write_text(error_of((X, Y), methods.Ensemble(Failing(True), 2)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
