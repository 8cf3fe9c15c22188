"""CONTRIBUTING.md's method, likelihood and kernel need no edit elsewhere but their export."""

import dataclasses
import inspect
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import dubito
from dubito import gp, likelihoods, methods, metrics
from tests.test_docs import ROOT, examples, run_examples

PAGE = ROOT / "CONTRIBUTING.md"
METHODS = [
    kind
    for kind in [*vars(methods).values(), *vars(dubito.nn).values()]
    if inspect.isclass(kind) and issubclass(kind, methods.Method) and not inspect.isabstract(kind)
    if kind is not dubito.nn.NaturalPosteriorNetwork
]
BRIEF = {
    "chains": 1,
    "epochs": 60,
    "max_depth": 4,
    "rate": 0.1,
    "sampler": methods.Microcanonical(steps=20, chains=1),
    "start": methods.MAP(epochs=100),
    "steps": 20,
}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(tmp_path_factory.mktemp("page"))
        yield run_examples(PAGE, monkeypatch)


def reloaded(posterior, folder, network=None):
    dubito.save(posterior, folder / "model.safetensors")
    return dubito.load(folder / "model.safetensors", network)


@pytest.mark.parametrize("kind", METHODS, ids=lambda kind: kind.__name__)
def test_every_method_takes_the_new_likelihood(kind, page, tmp_path):
    names = {field.name for field in dataclasses.fields(kind)} & BRIEF.keys()
    method = kind(**{name: BRIEF[name] for name in names})
    posterior = dubito.fit(page.network, (page.x, page.waits), page.Exponential(), method)
    p = reloaded(posterior, tmp_path, page.network).predict(page.x)
    torch.testing.assert_close(p.mean, posterior.predict(page.x).mean)
    # The truth gains half a nat on the best constant mean.
    assert metrics.nll(p, page.waits) < 1 + page.waits.mean().log() - 0.2


def test_the_new_method_fits_targets_far_from_unit_scale(page):
    y = 1000 + 100 * page.y
    posterior = dubito.fit(
        page.network, (page.x, y), likelihoods.Gaussian(), page.Snapshots(epochs=100)
    )
    p = posterior.predict(page.x)
    assert metrics.rmse(p, y) < 0.3 * y.std()
    assert p.epistemic.min() > 0


@pytest.mark.parametrize(
    "solver",
    [
        gp.Collapsed(inducing=20),
        gp.Variational(inducing=20, epochs=20),
        gp.FullScale(inducing=20),
        gp.ConjugateGradients(),
        gp.KISS(),
        gp.RandomFeatures(features=128),
    ],
    ids=lambda solver: type(solver).__name__,
)
def test_solvers_take_the_new_kernel(solver, page, tmp_path):
    process = gp.fit(page.x[:150], page.y[:150], kernel=page.Cauchy(), method=solver)
    p = reloaded(process, tmp_path).predict(page.x[150:])
    assert metrics.rmse(p, page.y[150:]) < 0.5 * page.y.std()


@pytest.mark.slow
def test_a_copy_with_the_new_files_knows_them_at_the_shell(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    for source in examples(PAGE):
        if path := re.match(r"\s*# (src/\S+)", source):
            file, name = tmp_path / path[1], re.findall(r"^class (\w+)", source, re.MULTILINE)[-1]
            file.write_text(source, encoding="utf-8")
            package = file.with_name("__init__.py")
            text = package.read_text(encoding="utf-8") + f"from .{file.stem} import {name}\n"
            text = text.replace("__all__ = [", f"__all__ = [{name!r},")
            package.write_text(text, encoding="utf-8")
    generator = np.random.default_rng(0)
    x = generator.normal(size=200)
    rows = np.column_stack([x, generator.exponential(np.exp(x))])
    np.savetxt(tmp_path / "waits.csv", rows, delimiter=",", header="x,wait", comments="")
    for command in [
        "fit waits.csv --target wait --method snapshots --likelihood exponential",
        "predict waits.safetensors waits.csv --out predictions.csv",
    ]:
        subprocess.run(
            [sys.executable, "-m", "dubito.cli", *command.split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(tmp_path / "src")},
            check=True,
        )
    predicted = np.genfromtxt(tmp_path / "predictions.csv", delimiter=",", skip_header=1)[:, 0]
    assert np.corrcoef(np.log(predicted), x)[0, 1] > 0.8
