"""The wheel, built from the source distribution, does the main job away from the checkout.

It is installed without its dependencies, and borrows those of this environment.
"""

import ast
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import numpy as np
import pytest

import dubito

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]

NETWORK_JOB = """
import torch, dubito
from dubito import classical, likelihoods, methods

x = torch.randn(50, 3)
network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
method = methods.Laplace(start=methods.MAP(epochs=50))
posterior = dubito.fit(network, (x, x.sum(1)), likelihoods.Gaussian(), method)
dubito.save(posterior, "network.safetensors")
again = dubito.load("network.safetensors", network)
assert torch.equal(again.predict(x).std, posterior.predict(x).std)
dubito.fit(network, (x, x.sum(1)), likelihoods.Gaussian(), methods.Ensemble(epochs=2)).predict(x)
classical.GaussianMixture().fit(x)  # whose loops are compiled another way
print(dubito.__file__)
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in found if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with the unpacked `source` distribution, and the `site` that holds its wheel."""
    folder = tmp_path_factory.mktemp("package")
    build = (sys.executable, "-m", "hatchling", "build", "--directory", folder, "--target")
    run(*build, "sdist", cwd=ROOT)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    source = (folder / f"dubito-{PROJECT['version']}").rename(folder / "source")
    run(*build, "wheel", cwd=source)
    install = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile")
    run(*install, "--target", folder / "site", next(folder.glob("*.whl")))
    return folder


def test_the_distributions_hold_what_they_should(built):
    information = f"dubito-{dubito.__version__}.dist-info"
    assert {path.name for path in (built / "site").iterdir()} == {"bin", "dubito", information}
    assert (built / "site" / information / "licenses" / "LICENSE").is_file()
    installed = files_in(built / "site" / "dubito")
    assert installed == files_in(ROOT / "src" / "dubito")
    assert {path.name for path in installed if path.suffix != ".py"} == {"page.html", "py.typed"}
    assert files_in(built / "source" / "tests") == files_in(ROOT / "tests")
    assert not [*(built / "source").rglob("__pycache__")]
    assert {path.name for path in (built / "source").glob(".*")} <= {".gitignore"}


def test_the_wheel_does_the_main_job_where_it_cannot_write(built, tmp_path):
    # Permissions do not bind root, but a file in the way of a folder stops anyone.
    site, blocked = shutil.copytree(built / "site", tmp_path / "site"), tmp_path / "blocked"
    for path in blocked, *(each.with_name("__pycache__") for each in site.rglob("__init__.py")):
        path.touch()
    caches = ("XDG_", "MPLCONFIGDIR", "NUMBA_CACHE_DIR")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(caches)}

    def python(*arguments, home=tmp_path / "home"):
        places = {"PYTHONPATH": str(site), "HOME": str(home)}
        return run(sys.executable, *arguments, cwd=tmp_path, env=environment | places)

    x = np.random.default_rng(0).normal(size=(80, 2))
    rows = np.column_stack([x, x.sum(1)])
    np.savetxt(tmp_path / "rows.csv", rows, "%.3f", ",", header="a,b,total", comments="")
    for command in (
        "demo --effort quick --out demo.png",
        "fit rows.csv --target total --effort quick --out model.safetensors",
        "predict model.safetensors rows.csv --out predictions.csv",
        "evaluate model.safetensors rows.csv --report report.html",
    ):
        python(site / "bin" / "dubito", *command.split())
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    predictions = np.genfromtxt(tmp_path / "predictions.csv", delimiter=",", names=True)
    assert np.corrcoef(predictions["prediction"], rows[:, 2])[0, 1] > 0.95
    assert "data:image" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert [*(tmp_path / "home").rglob("*.nbi")], "Numba's cache goes to the user's own folder."
    assert Path(python("-c", NETWORK_JOB, home=blocked).strip()).is_relative_to(site)


def test_the_declared_dependencies_are_those_imported():
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    providers = importlib.metadata.packages_distributions()
    outside = imported - sys.stdlib_module_names - {"dubito"}
    used = {providers[name][0].lower().replace("_", "-") for name in outside}

    def names(requirements):
        return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}

    extras = (each for name, each in PROJECT["optional-dependencies"].items() if name != "dev")
    assert used - set().union(*map(names, extras)) == names(PROJECT["dependencies"])
