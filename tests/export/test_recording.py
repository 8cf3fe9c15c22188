import pytest
import torch

import dubito
from dubito.export import recording
from dubito.export.recording import record

X, OTHER = torch.tensor([[1.0, -2.0, 3.0]]), torch.tensor([[-5.0, 7.0, 0.5]])


def written_through_a_view(x):
    table = torch.ones(2, 3)
    earlier = table.T
    table[1].add_(x[0])
    return earlier * 2


def constant_changed_after_use(x):
    scale = torch.ones(3)
    first = x * scale
    scale += 4
    return first + x * scale


def constant_read_then_written(x):
    total = torch.full((1, 3), 2.0)
    product = x * total
    total += x
    return product * total


@pytest.mark.parametrize(
    "function", [written_through_a_view, constant_changed_after_use, constant_read_then_written]
)
def test_changes_in_place_are_followed_and_do_not_last(function):
    graph = torch.func.functionalize(record(function, [X]))
    for _ in range(2):
        torch.testing.assert_close(graph(OTHER), function(OTHER))


def test_what_ignores_the_inputs_becomes_a_constant():
    def function(x):
        weights = torch.randn(3, 3, generator=torch.Generator().manual_seed(0))
        return x @ weights.inverse() * float(weights.sum())

    graph = record(function, [X])
    assert [node.op for node in graph.graph.nodes].count("call_function") == 2
    torch.testing.assert_close(graph(OTHER), function(OTHER))


def test_unset_memory_is_not_kept():
    def function(x):
        torch.full((4096,), 7.0)  # freed at once, and likely to be handed out again
        table = torch.empty(4096)
        table[:3] = x[0]
        return table

    assert not any(constant.any() for constant in record(function, [X]).buffers())


@pytest.mark.parametrize(
    "function",
    [lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0], lambda x: x * x.max().item()],
)
def test_reading_the_values_is_refused_with_its_place(function):
    with pytest.raises(dubito.UnavailableError, match=r"test_recording\.py:\d+.*torch\.where"):
        record(function, [X])


def test_a_long_graph_is_refused(monkeypatch):
    monkeypatch.setattr(recording, "MOST_CALLS", 10)
    with pytest.raises(dubito.UnavailableError, match=r"more than 10 operations.*fewer `draws`"):
        record(lambda x: sum([x] * 20), [X])
