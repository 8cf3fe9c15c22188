"""A damaged or forged file gets a ValueError that names it, before it can cost much."""

import random
import sys

import pytest
import torch

import dubito
from dubito.core.storage import SavedFile
from tests.saved.forging import alterations, forge, forge_altered, places
from tests.saved.specimens import SPECIMENS, path_of
from tests.saved.test_version_1 import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "altered.safetensors"


def load_or_refuse(path, network=None):
    try:
        return dubito.load(path, network)
    except ValueError as error:
        assert path.name in str(error)
        assert str(error).isprintable()
        assert len(str(error)) < 1000
        return None


@pytest.mark.parametrize("name", SPECIMENS)
def test_a_cut_or_a_flipped_bit_never_changes_an_answer(path, name):
    specimen, whole, chance = SPECIMENS[name], path_of(name).read_bytes(), random.Random(name)
    for _ in range(20):
        place = chance.randrange(len(whole))
        path.write_bytes(whole[:place])
        assert load_or_refuse(path) is None
        flipped = bytearray(whole)
        flipped[place] ^= 1 << chance.randrange(8)
        path.write_bytes(flipped)
        if stored := load_or_refuse(path, specimen.network()):  # It fell on a label or on padding.
            assert_same(specimen.ask(stored["model"]), stored["predicted"])


@pytest.mark.parametrize("trials", [20, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SPECIMENS)
def test_altered_content_loads_or_is_refused(path, name, trials):
    file, network = SavedFile.open(path_of(name)), SPECIMENS[name].network()
    choices = random.Random(name).choices([*alterations(file.content)], k=trials)
    results = [load_or_refuse(forge_altered(path, file, *each), network) for each in choices]
    assert any(result is None for result in results)


def entry(kind, **state):
    return {"kind": kind, "state": state}


def tree(root, *objects):
    return {"root": root, "objects": objects}


def sums(count, parts):
    """Kernels that each hold the one before, `parts` times."""
    later = (entry("KernelSum", parts={"tuple": [{"object": i}] * parts}) for i in range(count))
    return tree({"object": count}, entry("Constant"), *later)


FORGERIES = {
    "no tree": ([], "no root"),
    "no JSON": ("{", "damaged"),
    "deep JSON": ("[" * 200_000 + "]" * 200_000, "damaged"),
    "deep lists": ('{"objects": [], "root": ' + "[" * 300 + "]" * 300 + "}", "nested more"),
    "deep objects": (sums(200, 1), "nested more"),
    "exponential sharing": (sums(60, 2), "unfold"),
    "one tensor many times": (tree([{"tensor": "large"}] * 10_000), "unfold"),
    "tensors boxed": (tree({"items": [{"tensor": "large"}] * 100}), "unfold"),
    "padded text": (tree({"text": ["a" * 50_000] + [""] * 50_000}), "unfold"),
    "a tensor as text": (tree({"text": [{"tensor": "large"}]}), "stands for nothing"),
    "a tensor as a tuple": (tree({"tuple": {"tensor": "large"}}), "stands for nothing"),
    "an empty tensor": (tree({"tensor": "vast"}), "stands for nothing"),
    "a negative index": (tree({"object": -1}, entry("Constant")), "stands for nothing"),
    "a forward index": (tree(0, entry("KernelSum", parts=[{"object": 0}])), "stands for nothing"),
    "an unknown tag": (tree({"pickle": "cos\nsystem\n"}), "stands for nothing"),
    "a dotted kind": (tree(0, entry("os.system", command="true")), "not a kind"),
    "a function as a kind": (tree(0, entry("eval", source="1")), "not registered"),
    "a function as an activation": (tree(0, entry("Activation", function="load")), "one of"),
    "text as a number": (tree(0, entry("Temperature", classes=2, temperature="x")), "must be"),
    "a setting that floods": (tree(0, entry("Constant", **{"\x1b[2J" * 9999: 1})), "damaged"),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_forgery_is_refused_for_what_it_is(path, name):
    content, message = FORGERIES[name]
    forge(path, content, {"large": torch.zeros(2**17), "vast": torch.zeros(2**28, 0)})
    assert load_or_refuse(path) is None
    with pytest.raises(ValueError, match=message):
        dubito.load(path)


def test_a_module_named_in_a_file_is_not_imported(path):
    assert load_or_refuse(forge(path, tree(0, entry("this")))) is None
    assert "this" not in sys.modules


def field(file, *names):
    """The first place whose keys end with these names, where a mapping's keys count as keys."""
    for trail, node in places(file.content):
        if trail[-1] == names[0] and trail[-2] == "state":
            return (*trail, *names[1:])
        if trail[-2:-1] == ("mapping",) and node[0] == names[0]:
            return (*trail, 1, *names[1:])
    raise LookupError(names)


@pytest.mark.parametrize(
    ("name", "setting"),
    [("neural-process", "width"), ("variational-flow", "depth"), ("flow", "depth")],
)
def test_settings_cannot_ask_for_more_than_the_weights_fill(path, name, setting):
    file = SavedFile.open(path_of(name))
    with pytest.raises(ValueError, match="far larger network"):
        dubito.load(forge_altered(path, file, field(file, setting), 10**5))


def test_thin_matrices_cannot_ask_for_a_square_one(path):
    weights = {"mapping": [[name, {"tensor": "column"}] for name in "ab"]}
    content = tree(0, entry("MLP", activation="relu", weights=weights))
    with pytest.raises(ValueError, match="far larger network"):
        dubito.load(forge(path, content, {"column": torch.zeros(30_000, 1)}))


@pytest.mark.parametrize(
    ("name", "place", "change"),
    [
        ("state-space", ("transition", "array"), "narrower"),
        ("state-space", ("observation_covariance", "array"), "narrower"),
        ("online-filter", ("sources", "array"), "shorter"),
        ("online-filter", ("mean", "array"), "longer"),
        ("hidden-markov-gaussian", ("means", "array"), "longer"),
        ("gaussian-mixture", ("means_", "array"), "longer"),
        ("chain-crf", ("labels_", "array"), "large"),
        ("chain-crf", ("word=the",), 10**5),
    ],
)
def test_what_would_reach_compiled_loops_is_refused_at_load(path, name, place, change):
    file = SavedFile.open(path_of(name))
    assert load_or_refuse(forge_altered(path, file, field(file, *place), change)) is None
