"""The worked examples run as a user would run them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
MNIST = Path.home() / ".cache" / "dubito" / "mnist"
WITHOUT_DATA = {"sine", "answers"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_an_example_draws_its_picture(name, request, tmp_path):
    folders = [] if name in WITHOUT_DATA else [request.getfixturevalue("shared_data")]
    if name == "digits_and_letters":
        if not MNIST.is_dir():
            pytest.skip(f"needs MNIST in {MNIST}, where the benchmarks put it")
        folders.append(MNIST)
    command = [sys.executable, EXAMPLES / f"{name}.py", *folders, "--out", tmp_path / "picture.png"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert not re.search(r"\b(nan|inf)\b", result.stdout)
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
