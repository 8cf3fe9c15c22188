"""Files in format version 1 keep opening, and answer as they did when they were written."""

import importlib
import pkgutil

import pytest
import torch

import dubito
from dubito import files
from dubito.core import storage
from dubito.core.method import Method
from tests.saved.specimens import FOLDER, SPECIMENS, path_of


def assert_same(found, expected):
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, str):
        assert found == expected
    else:
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", SPECIMENS)
def test_it_opens_and_answers_as_it_did(name):
    specimen = SPECIMENS[name]
    stored = dubito.load(path_of(name), specimen.network())
    assert_same(specimen.ask(stored["model"]), stored["predicted"])


def test_every_file_is_questioned():
    assert {path.stem for path in FOLDER.iterdir()} == set(SPECIMENS)


def test_every_kind_is_in_a_file():
    for module in pkgutil.walk_packages(dubito.__path__, "dubito."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    kinds = {name for name, kind in storage._KINDS.items() if kind.__module__.startswith("dubito.")}
    unlisted = {storage._KINDS[kind] for kind in kinds - files._homes().keys()}
    assert all(issubclass(kind, Method) for kind in unlisted), "Write @saved above the class."
    for path in FOLDER.iterdir():
        kinds -= {entry["kind"] for entry in storage.SavedFile.open(path).content["objects"]}
    assert not kinds, "Add a specimen to tests/saved/specimens.py, and run that module."
