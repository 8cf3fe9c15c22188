import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler

from dubito.methods import MAP, SGHMC


@pytest.mark.parametrize(
    ("rows", "batch_size"), [(20, 1), (20, 20), (101, 100), (1000, 8), (1000, 300), (20_000, 128)]
)
def test_exact_variance_at_any_size_and_batch(regression, rows, batch_size):
    problem = regression(rows, 3, correlation=0.7, decades=3)
    problem.check(
        problem.fit(
            SGHMC(batch_size=batch_size, chains=8, epochs=max(1000, 20_000 * batch_size // rows))
        )
    )


def test_defaults_recover_linear_regression(regression):
    problem = regression(500, 8, correlation=1)
    problem.check(problem.fit(SGHMC()))


def test_every_cycle_cools_to_the_posterior(regression):
    problem = regression(1000, 2)
    problem.check(problem.fit(SGHMC(batch_size=10, cycles=10, epochs=1000, exploration=0.3)))


@pytest.mark.parametrize("batch_size", [16, 64])
def test_pytorch_back_end(regression, batch_size):
    problem = regression(64, 2, torch.float64, decades=2)
    problem.check(
        problem.fit(SGHMC(chains=32, epochs=300, batch_size=batch_size, start=MAP(epochs=200)))
    )


def test_loader_whose_last_batch_is_one_row(regression):
    problem = regression(33, 2)
    order = SubsetRandomSampler(range(33))  # or the rows would be held as tensors
    loader = DataLoader(list(zip(problem.x, problem.y, strict=True)), 16, sampler=order)
    problem.check(problem.fit(SGHMC(chains=32, epochs=300, start=None), loader))


@pytest.mark.parametrize("cycles", [3, 7])
def test_cycles_keep_to_the_memory_budget(regression, cycles):
    posterior = regression(20, 5).fit(SGHMC(epochs=70, cycles=cycles, max_bytes=400, start=None))
    assert posterior.theta.nbytes == 400
    assert len(posterior.theta.unique(dim=0)) == 20


def test_steps_into_nan_are_undone_and_counted(regression, walled):
    problem = regression(30, 1)
    spread = problem.precision.item() ** -0.5
    wall = problem.mean.item() + spread
    method = SGHMC(epochs=500, batch_size=15, start=None, reinitialize=False, chains=1)
    posterior = problem.fit(method, network=walled(wall - spread, wall))
    assert posterior.divergences.item() > 0
    assert posterior.theta.max() < wall
    assert 0.4 * spread < posterior.theta.std() < 1.2 * spread  # 0.79 for the truncated normal


def test_stuck_chain_is_an_error(regression, walled):
    network = walled(1.0, 1.0)
    network.wall = network.weight  # The gradient is NaN everywhere.
    with pytest.raises(ValueError, match="diverged"):
        regression(30, 1).fit(SGHMC(epochs=20, start=None, chains=1), network=network)


@pytest.mark.parametrize("settings", [{"cycles": 0}, {"step_size": 0}, {"exploration": 2}], ids=str)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        SGHMC(**settings)
