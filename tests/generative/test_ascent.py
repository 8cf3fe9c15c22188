import pytest
import torch
from torch import nn

from dubito.core.data import Batch
from dubito.core.training import Step
from dubito.generative.ascent import ascend


def climbed(judge, may_stop):
    """A weight that training raises for ever, and how many steps it took."""
    module, taken = nn.ParameterList([torch.zeros(1)]), []

    def objective(batch, generator, fraction):
        taken.append(fraction)
        return module[0]

    batch = Batch(torch.zeros(1), torch.zeros(1))
    steps = [Step(batch, number, 200, number % 10 == 0) for number in range(1, 201)]
    with torch.no_grad():
        ascend(module, objective, lambda _: steps, 0.1, None, lambda: judge(module[0]), may_stop)
    return module[0].item(), len(taken)


@pytest.mark.parametrize("may_stop", [False, True])
def test_the_weights_that_held_out_rows_favour_are_kept(may_stop):
    weight, steps = climbed(lambda weight: -(weight - 2.5).square().expand(9), may_stop)
    assert weight == pytest.approx(2.5, abs=0.3)
    assert steps == (80 if may_stop else 200)


def test_a_loss_within_the_noise_does_not_stop_short():
    rows = torch.tensor([1.0, -1.05]).repeat(10)
    assert climbed(lambda weight: weight * rows, False)[0] > 9
