"""How long a run is by default: what some seconds of a core buy, from a count of the
multiplications in a gradient. No clock is read, so every machine takes the same steps."""

from dubito.core.model import Model
from dubito.methods.sampling.back_ends import runs_compiled

_WORK = 10**11  # for one chain
_FEWEST = 50  # gradients of all the data: fewer cannot tune a step size


def gradient_work(model: Model) -> int:
    """Of all the data. In PyTorch an activation costs as much as a hundred weights."""
    network, example = model.network, model.example
    activations = 0 if runs_compiled(model) else network.trace(example).total
    return model.data.rows * (network.used_size(example) + 100 * activations)


def affordable_gradients(model: Model, effort: int = 1) -> int:
    """Of all the data, for one chain. `effort` multiplies what is affordable. Under it lies a
    floor, which for large models falls more slowly than their cost rises."""
    usual, most = (1000, 10_000) if runs_compiled(model) else (100, 2000)
    affordable = _WORK / gradient_work(model)
    least = max(_FEWEST, usual * min(1, affordable / usual) ** (2 / 3))
    return round(max(least, effort * min(most, affordable)))


def suits_whole_gradients(model: Model) -> bool:
    return gradient_work(model) <= _WORK // 100


def affordable_steps(model: Model, batch_size: int) -> int:
    """On minibatches, and at least a few passes."""
    batches, size = model.data.count_batches(batch_size), model.network.used_size(model.example)
    if model.fused is not None:
        affordable = _WORK // ((batch_size + 64) * (size + 200))
        return max(4 * batches, min(affordable, max(50_000, 500 * batches)))
    return max(2 * batches, 2000 if size < 10**5 else 1000 if size < 10**7 else 200)
