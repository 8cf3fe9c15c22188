"""Samplers against Pyro, NumPyro and BlackJAX, and what more processes and a GPU buy."""

import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np
import torch
from torch import nn

import dubito
from benchmarks import data
from benchmarks.harness import case, side_by_side
from dubito import likelihoods, methods, metrics, priors
from dubito.fitting import build_model

UNITS = 16


def concrete():
    """Standardised by the training rows, and the log of the target's scale."""
    x, y, test_x, test_y = data.uci("concrete")
    parts = [(v - x.mean(0)) / x.std(0) for v in (x, test_x)]
    parts += [(v - y.mean()) / y.std() for v in (y, test_y)]
    x, test_x, standard, test_y = (torch.tensor(v, dtype=torch.float32) for v in parts)
    return x, standard, test_x, test_y, float(np.log(y.std()))


def trained(chains, device=None, seed=0):
    """Where every library's chains start: 2 x 16 ReLU units, a unit normal prior, learned noise."""
    torch.manual_seed(0)
    layers = nn.Linear(8, UNITS), nn.ReLU(), nn.Linear(UNITS, UNITS), nn.ReLU(), nn.Linear(UNITS, 1)
    settings = {"prior": priors.Normal(std=1.0), "progress": False, "seed": seed}
    model = build_model(nn.Sequential(*layers), concrete()[:2], likelihoods.Gaussian(), **settings)
    with torch.no_grad():
        start = methods.MAP(epochs=100).train(model.start(chains, reinitialize=True))
    if device is None:
        return start
    model = build_model(
        nn.Sequential(*layers), concrete()[:2], likelihoods.Gaussian(), device=device, **settings
    )
    return type(start)(model, start.theta.to(device), {}, start.fresh)


def log_posterior(model, library):
    """The same density in PyTorch or `jax.numpy`, features first, which is quicker for both."""
    x, y = model.data.whole.x.T.cpu().contiguous(), model.data.whole.y.cpu()
    if library is not torch:
        x, y = library.asarray(x.numpy()), library.asarray(y.numpy())
    floor, ((center,), (spread,)) = model.likelihood.floor[0], model.likelihood.noise_prior()

    def density(theta):
        h = x
        for depth, layer in enumerate(model.plain_layers):
            matrix = theta[layer.weight : layer.bias].reshape(layer.outputs, layer.inputs)
            h = matrix @ (library.where(h > 0, h, 0) if depth else h)
            h = h + theta[layer.bias : layer.bias + layer.outputs, None]
        variance = library.exp(2 * theta[-1]) + floor
        misfit = ((y - h[0]) ** 2).sum() / variance + len(y) * library.log(variance)
        return -(misfit + (theta[:-1] ** 2).sum() + ((theta[-1] - center) / spread) ** 2) / 2

    return density


def jax_density(start):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "highest")
    density, theta = log_posterior(start.model, jnp), start.theta[:1]
    ours = start.model.value_and_grad(theta)[1][0].cpu()
    np.testing.assert_allclose(jax.grad(density)(theta[0].cpu().numpy()), ours, 0.01, 0.1)
    return density


def predictions(model, draws):
    """Means and variances for the test rows, from draws (..., size)."""
    theta = torch.as_tensor(np.array(draws)).flatten(0, -2)
    weights, noise = model.split(theta.to(model.network.device))
    return model.likelihood.distribution(model.network.outputs(weights, concrete()[2]), noise)


def held_out_nll(model, draws):
    *_, y, log_scale = concrete()
    each = predictions(model, draws).log_prob(y.to(model.network.device))
    return float(np.log(len(each)) - each.logsumexp(0).mean()) + log_scale


def effective(model, draws):
    """Of the median test prediction, summed over the chains one by one: they differ in mode."""
    from arviz_stats.base import array_stats

    means = predictions(model, draws).mean.view(*draws.shape[:2], -1).cpu().numpy()
    return float(np.median(array_stats.ess(means.transpose(2, 0, 1)[:, :, None]), 0).sum())


def our_nuts(start, steps):
    """Draws, and the gradients and seconds of the steps after the warm-up."""
    from dubito.methods.sampling.chains import Chains

    seconds, run = [], Chains.run

    def timed(*arguments):
        began = time.perf_counter()
        result = run(*arguments)
        seconds.append(time.perf_counter() - began)
        return result

    Chains.run = timed
    try:
        posterior = methods.NUTS(steps=2 * steps, draws=steps, max_depth=10).sample(start)
    finally:
        Chains.run = run
    draws = posterior.theta.view(len(start.theta), steps, -1).cpu().numpy()
    return draws, int(posterior.record["leaps"].sum()), seconds[-1]


def numpyro_nuts(start, steps):
    """The same from one compiled loop, which is quicker than NumPyro's own driver."""
    import jax
    from numpyro.infer.hmc import hmc

    density = jax_density(start)
    begin, step = hmc(lambda theta: -density(theta), algo="NUTS")

    def run(state):
        def one(state, _):
            state = step(state)
            return state, (state.z, state.num_steps)

        return jax.lax.scan(one, state, length=steps)

    def first(theta, key):
        return begin(theta, num_warmup=steps, trajectory_length=None, rng_key=key)

    theta, keys = start.theta.cpu().numpy(), jax.random.split(jax.random.key(0), len(start.theta))
    states, run = list(map(first, theta, keys)), jax.jit(run)
    states = jax.block_until_ready([run(run_state)[0] for run_state in states])
    run = run.lower(states[0]).compile()
    began = time.perf_counter()
    results = jax.block_until_ready([run(state)[1] for state in states])
    seconds = time.perf_counter() - began
    draws = np.stack([draws for draws, _ in results]).reshape(len(theta), steps, -1)
    return draws, sum(int(leaps.sum()) for _, leaps in results), seconds


def pyro_rate(start):
    """Gradients a second. Whole runs would take an hour."""
    import pyro.infer

    density, calls = log_posterior(start.model, torch), []

    def potential(values):
        calls.append(time.perf_counter())
        return -density(values["theta"])

    kernel = pyro.infer.NUTS(potential_fn=potential, step_size=5e-4, adapt_step_size=False)
    first = {"theta": start.theta[0]}
    pyro.infer.MCMC(kernel, 3, 0, initial_params=first, disable_progbar=True).run()
    return (len(calls) - 100) / (calls[-1] - calls[99])


def compare_nuts(start, steps):
    rates = {}
    for name, run in (("dubito", our_nuts), ("NumPyro", numpyro_nuts)):
        draws, gradients, seconds = run(start, steps)
        rates[name] = gradients / seconds
        yield {
            "NUTS": name,
            "gradients a second": rates[name],
            "dubito's over it": rates["dubito"] / rates[name],
            "gradients a draw": gradients / draws[..., 0].size,
            "effective draws a million gradients": 1e6 * effective(start.model, draws) / gradients,
            "test NLL": held_out_nll(start.model, draws),
        }


@case
def nuts():
    """NUTS on concrete: 4 chains in turn, 150 draws after 150 of warm-up, depth 10."""
    start = trained(4)
    rows = list(compare_nuts(start, 150))
    yield from rows
    rate = pyro_rate(start)
    ratio = rows[0]["gradients a second"] / rate
    yield {"NUTS": "Pyro", "gradients a second": rate, "dubito's over it": ratio}


def numpyro_together(start):
    """A compiled function that takes 4 trajectories in all chains at once, and gives gradients a
    second. Its steps are so short that all trees are full, and no chain waits for another."""
    import jax
    from numpyro.infer.hmc import hmc

    density = jax_density(start)
    begin, step = hmc(lambda theta: -density(theta), algo="NUTS")
    fixed = {"step_size": 1e-6, "adapt_step_size": False, "adapt_mass_matrix": False}

    def one(state, _):
        state = step(state)
        return state, state.num_steps

    def run(theta, key):
        state = begin(theta, num_warmup=0, trajectory_length=None, rng_key=key, **fixed)
        return jax.lax.scan(one, state, length=4)[1].sum()

    inputs = start.theta.cpu().numpy(), jax.random.split(jax.random.key(0), len(start.theta))
    compiled = jax.jit(jax.vmap(run)).lower(*inputs).compile()

    def rate():
        began = time.perf_counter()
        return int(np.sum(np.asarray(compiled(*inputs)))) / (time.perf_counter() - began)

    return rate


def gpu_rates(start, theirs):
    _, gradients, seconds = our_nuts(start, 30)
    rates = {"dubito": gradients / seconds, "NumPyro": max(theirs(), theirs())}
    return {**rates, "ratio": rates["dubito"] / rates["NumPyro"]}


@case
def gpu():
    """Gradients a second of NUTS on concrete, with 64 chains on a GPU."""
    if torch.cuda.is_available():
        os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", DUBITO_GPU_KERNEL="1")
        start = trained(64, "cuda")
        yield gpu_rates(start, numpyro_together(start))


def blackjax_chain(start, steps, variance):
    """A compiled function from a start to 30 draws. As ours does, it tunes for half of `steps`
    gradients; McLachlan's integrator takes two a step."""
    import blackjax
    import jax

    density, half = jax_density(start), steps // 4

    def chain(theta, key):
        first, second, third = jax.random.split(key, 3)
        state, tuned, _ = blackjax.mclmc_find_L_and_step_size(
            mclmc_kernel=blackjax.mcmc.mclmc.build_kernel(),
            logdensity_fn=density,
            num_steps=half,
            state=blackjax.mcmc.mclmc.init(theta, density, first),
            rng_key=second,
            frac_tune1=0.5,
            frac_tune2=0.3,
            frac_tune3=0.1,
            desired_energy_var=variance,
            diagonal_preconditioning=False,
        )
        step = blackjax.mclmc(density, tuned.L, tuned.step_size).step

        def stretch(state, keys):
            state = jax.lax.scan(lambda s, k: (step(k, s)[0], None), state, keys)[0]
            return state, state.position

        return jax.lax.scan(stretch, state, jax.random.split(third, (30, half // 30)))[1]

    keys = jax.random.split(jax.random.key(0), len(start.theta))
    compiled = jax.jit(chain).lower(start.theta[0].numpy(), keys[0]).compile()
    return lambda start: np.stack(list(map(compiled, start.theta.numpy(), keys)))


@case
def microcanonical():
    """Seconds and test NLL on concrete by the gradients in each of 4 chains: means of 3 seeds."""
    starts = [trained(4, seed=seed) for seed in range(3)]
    methods.Microcanonical(steps=10).sample(starts[0])
    for steps in (600, 1200, 2400, 4800, 9600):
        ours = methods.Microcanonical(steps=steps, draws=30)
        runs = {"dubito": lambda start, ours=ours: ours.sample(start).theta}
        for variance in (5e-4, 0.1):  # BlackJAX's default, and that of Sommer et al. (2025)
            runs[f"BlackJAX at {variance}"] = blackjax_chain(starts[0], steps, variance)
        row = {"gradients": steps}
        for name, run in runs.items():
            began = time.perf_counter()
            draws = [run(start) for start in starts]
            row[f"{name}, seconds"] = (time.perf_counter() - began) / len(starts)
            row[f"{name}, NLL"] = statistics.mean(held_out_nll(starts[0].model, d) for d in draws)
        yield row


def lenet():
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    return network, torch.randn(6400, 1, 28, 28), torch.randint(10, (6400,))


@case
def convolutional():
    """Milliseconds for a step on a LeNet with batches of 128: SGHMC, and SGD with momentum."""
    network, x, y = lenet()
    start = build_model(network, (x, y), likelihoods.Categorical(), progress=False).start(1)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)

    def descend():
        for _ in range(2):
            for rows in torch.randperm(len(y)).split(128):
                optimizer.zero_grad()
                nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
                optimizer.step()

    sampler = methods.SGHMC(epochs=2, batch_size=128)
    seconds = side_by_side({"SGHMC": lambda: sampler.sample(start), "SGD": descend}, repeats=7)
    times = {name: 1e3 * total / 100 for name, total in seconds.items()}
    yield {**times, "ratio": times["SGHMC"] / times["SGD"]}


@case
def temperature():
    """SGHMC on an MLP 784-128-10: accuracy %, NLL and ECE % on the last 10,000 training images."""
    for name, rows in (("mnist", 2_000), ("fashion_mnist", 2_000), ("fashion_mnist", 50_000)):
        x, y, _, _ = map(torch.from_numpy, getattr(data, name)())
        x, row = x.flatten(1), {"data": f"{name}, {rows:,}"}
        for label, method in {
            "starts": methods.Ensemble(members=4),
            "temperature 1": methods.SGHMC(draws=5, temperature=1),
            "default": methods.SGHMC(draws=5),
        }.items():
            torch.manual_seed(0)
            network, train = dubito.nn.MLP([784, 128, 10]), (x[:rows], y[:rows])
            p = dubito.fit(network, train, likelihoods.Categorical(), method).predict(x[50_000:])
            scores = [
                score(p, y[50_000:]) for score in (metrics.accuracy, metrics.nll, metrics.ece)
            ]
            row[label] = f"{100 * scores[0]:.1f}, {scores[1]:.3f}, {100 * scores[2]:.1f}"
        yield row


def time_members():
    """Print the seconds that `dubito.fit` takes for 8 members, once it has been warmed up."""
    convolutional, *images = lenet()
    dense = nn.Sequential(
        nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
    )
    problems = {
        "LeNet": (convolutional, tuple(images), likelihoods.Categorical(), 2),
        "2 x 128 on concrete": (dense, concrete()[:2], likelihoods.Gaussian(), 200),
    }
    seconds = {}
    for name, (network, rows, likelihood, epochs) in problems.items():
        for count, part in ((2, 256), (epochs, None)):
            method, own = methods.Ensemble(members=8, epochs=count), tuple(v[:part] for v in rows)
            fit = partial(dubito.fit, network, own, likelihood, method, progress=False)
            seconds |= side_by_side({name: fit}, repeats=3, warm_up=0)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(seconds))


@case(threads=2)
def processes():
    """Seconds for an ensemble of 8 in one single-threaded process, and in two under torchrun."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    threads = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL")}
    environment = os.environ | threads | {"GLOO_SOCKET_IFNAME": "lo"}
    one, two = (
        json.loads(subprocess.check_output([sys.executable, *way, "-m", __name__], env=environment))
        for way in ([], launcher)
    )
    for name in one:
        yield {"network": name, "one": one[name], "two": two[name], "ratio": one[name] / two[name]}


if __name__ == "__main__":
    time_members()
