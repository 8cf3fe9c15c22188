import dataclasses
import os
import subprocess
import sys
import tracemalloc
from typing import NamedTuple

import pytest
import torch
from scipy import stats
from torch import Tensor, nn

from dubito import likelihoods
from dubito.fitting import build_model
from dubito.methods import NUTS, SGHMC, Microcanonical
from dubito.methods.sampling import chains as chains_module
from dubito.methods.sampling.calling import CallingChains
from dubito.methods.sampling.chains import TorchChains, dot
from dubito.methods.sampling.compiled import CompiledChains

BACK_ENDS = pytest.mark.parametrize("back_end", [TorchChains, CompiledChains, CallingChains])
METHODS = [Microcanonical(steps=300, start=None), SGHMC(epochs=50, batch_size=16, start=None)]


class State(NamedTuple):
    position: Tensor
    other: Tensor
    number: Tensor


def prepared(back_end, chains=3, batch_size=None):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 1))
    model = build_model(network, (torch.randn(50, 5), torch.randn(50)), likelihoods.Gaussian())
    chains = back_end(model.start(chains), batch_size, lambda steps: None)
    return chains, State(chains.start.theta.clone(), chains.vector(), chains.number(1))


def arithmetic(target, state):
    x, g, number = state
    target.differentiate(x, g)
    g.lerp_(target.prior_precision(x), 0.3)
    number.copy_((1 + dot(g, g)).log().sqrt() ** -0.3 + (-number).expm1() / 4)
    bounded = (g * (g**2 + 1).rsqrt()).clamp_min(-0.5).clamp_max(0.7)
    x.addcmul_(number / 100, bounded.where((x > 0) | ~(g <= 1), (-x.abs()).exp().log1p()))
    x.add_((2 + x**2) ** -0.25 / 100).mul_((3 + x**2) ** -0.01)


def noise(target, state):
    state.position.copy_(target.normal(state.position))


def count(target, state):
    state.position.copy_(state.number + state.other)
    state.number.add_(1)


def differentiate(target, state):
    target.differentiate(state.position, state.other)


def stale(target, state):
    doubled = 2 * state.position
    state.position.add_(1)
    state.other.copy_(doubled)


@pytest.mark.parametrize("compiled", [CompiledChains, CallingChains])
def test_all_back_ends_compute_the_same(compiled):
    runs = [prepared(back_end) for back_end in (TorchChains, compiled)]
    draws = [chains.run(arithmetic, state, 20, 5) for chains, state in runs]
    torch.testing.assert_close(*draws, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_in_the_network_comes_out_of_compiled_steps(kind, regression):
    class Failing(nn.Linear):
        def forward(self, x):
            calls.append(torch.is_grad_enabled())
            if sum(calls) == 20:
                raise kind
            return super().forward(x).clamp_max(1e9)

    calls = []
    with pytest.raises(kind):
        regression(20, 3).fit(NUTS(start=None), network=Failing(3, 1))
    assert sum(calls) == 20
    assert torch.tensor(1e-39) * 2 > 0  # denormals are as they were


@pytest.mark.parametrize(
    "method", [NUTS(steps=400, start=None), SGHMC(epochs=400, batch_size=16, start=None)]
)
def test_compiled_steps_around_pytorch_recover_linear_regression(regression, method):
    problem = regression(30, 2, correlation=0.5)
    network = nn.Sequential(nn.Linear(2, 1, bias=False), nn.Hardtanh(-1e9, 1e9))
    problem.check(problem.fit(method, network=network))


def test_tracing_refuses_a_formula_that_pytorch_would_have_read_earlier():
    chains, state = prepared(CompiledChains)
    with pytest.raises(Exception, match="changed while a formula"):
        chains.run(stale, state, 1)


@BACK_ENDS
def test_noise_is_normal_and_independent(back_end):
    chains, state = prepared(back_end)
    z = chains.run(noise, state, 4000, 4000).double()
    assert stats.kstest(z.flatten(), "norm").pvalue > 1e-3
    assert abs(z.pow(4).mean() - 3) < 5 * (96 / z.numel()) ** 0.5
    series = torch.cat([z[0, 1:], z[0, :-1], z[1, 1:]], 1).T
    for values in (series, series**2):
        assert (values.corrcoef() - torch.eye(len(series))).abs().max() < 5.5 / 4000**0.5


@BACK_ENDS
def test_a_chains_stream_does_not_depend_on_the_others(back_end):
    few, many = (c.run(noise, state, 3, 3) for c, state in map(prepared, [back_end] * 2, (2, 5)))
    assert torch.equal(few, many[:2])


@BACK_ENDS
def test_thinning_ends_on_the_last_step(back_end):
    chains, state = prepared(back_end)
    assert chains.run(count, state, 23, 4)[1, :, -1].tolist() == [8, 13, 18, 23]


@BACK_ENDS
def test_a_pass_of_batches_averages_to_the_whole_gradient(back_end):
    chains, state = prepared(back_end, batch_size=16)
    whole, passes = chains.model.value_and_grad(state.position)[1], []
    for _ in range(8):
        chains.run(differentiate, state, 1)
        passes.append(state.other.clone())
    passes = torch.stack(passes).unflatten(0, (2, 4))
    torch.testing.assert_close(passes.mean(1), whole.expand(2, -1, -1), atol=1e-3, rtol=1e-4)
    assert not torch.allclose(passes[0], passes[1])


@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_threads_and_chunks_do_not_change_the_draws(regression, monkeypatch, method):
    problem, threads = regression(50, 3), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = problem.fit(method).theta
        torch.set_num_threads(3)
        monkeypatch.setattr(chains_module, "_CHUNK_SECONDS", 0)
        assert torch.equal(problem.fit(method).theta, expected)
    finally:
        torch.set_num_threads(threads)


def test_memory_does_not_grow_with_the_steps(regression):
    problem, peaks = regression(10, 200), []
    for steps in (100, 100, 50_000):
        tracemalloc.start()
        posterior = problem.fit(dataclasses.replace(METHODS[0], steps=steps, draws=5, chains=1))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert posterior.theta.shape == (5, 200)
    assert peaks[2] < peaks[1] + 100_000


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    program = (
        "import torch, dubito; from dubito.methods import Microcanonical;"
        "dubito.fit(torch.nn.Linear(1, 1), (torch.randn(9, 1), torch.randn(9)),"
        "dubito.likelihoods.Gaussian(), Microcanonical(steps=9, start=None))"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
        for _ in range(2)
    )
    assert first.count("data saved") == second.count("data loaded") > 0
    assert "saved" not in second
