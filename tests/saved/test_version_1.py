"""Files in format version 1 keep opening, and answer as they did when they were written."""

import pytest
import torch

import dubito
from dubito import files
from tests.saved.specimens import FOLDER, SPECIMENS, kinds_in_no_file, library_kinds, path_of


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
    assert not kinds_in_no_file(), "Run `python -m tests.saved.specimens`, and see its docstring."


def test_load_can_find_every_kind_before_it_is_imported():
    unlisted = [kind for name, kind in library_kinds().items() if name not in files._homes()]
    assert all(kind in vars(dubito.methods).values() for kind in unlisted), "Mark it with @saved."
