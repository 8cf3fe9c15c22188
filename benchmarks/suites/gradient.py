"""The fused gradient against compiled JAX, and what the samplers add to a gradient."""

import numpy as np
import torch
from torch import nn

from benchmarks.harness import case, isolated, side_by_side
from dubito import likelihoods, priors
from dubito.fitting import build_model
from dubito.methods import SGHMC, Microcanonical
from dubito.methods.sampling.compiled import CompiledChains
from dubito.methods.sampling.isokinetic import Point

# Rows, inputs and units. Concrete has 927 training rows and 8 columns, or 72 features with ramps.
SHAPES = [(927, 8, 16), (927, 8, 50), (927, 72, 16), (1000, 600, 64)]


def problem(rows, inputs, units, activation="relu", learn_scales=False):
    """Two hidden layers, a heteroscedastic Student-t likelihood, and a normal prior."""
    torch.manual_seed(0)
    unit = {"relu": nn.ReLU, "tanh": nn.Tanh}[activation]
    layers = nn.Linear(inputs, units), unit(), nn.Linear(units, units), unit(), nn.Linear(units, 2)
    x = torch.randn(rows, inputs)
    y = x[:, 0].sin() + 0.3 * torch.randn(rows)
    likelihood = likelihoods.StudentT(df=8, link="exp")
    prior = priors.Normal(std=1.0, learn_scales=learn_scales)
    return build_model(nn.Sequential(*layers), (x, y), likelihood, prior=prior, progress=False)


def describe(rows, inputs, units):
    return f"{rows:,} x {inputs}, 2 x {units}"


def jax_gradient(model, activation, features_first, calls):
    """The gradient, and two ways to take it `calls` times: from Python, and in a compiled loop."""
    import jax
    import jax.numpy as jnp

    x, y = model.data.whole.x.numpy(), jnp.asarray(model.data.whole.y.numpy())
    x, floor = jnp.asarray(x.T.copy() if features_first else x), model.fused.head.floor[0]
    start = [part.numpy() for part in model.network.unflatten(model.network.weights)]
    start = [jnp.asarray(part if features_first else part.T.copy()) for part in start]

    def log_posterior(parts, x):
        h = x
        for depth, (weight, bias) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            h = getattr(jax.nn, activation)(h) if depth else h
            h = weight @ h + bias[:, None] if features_first else h @ weight + bias
        mean, log_scale = h if features_first else h.T
        variance = jnp.exp(2 * log_scale) + np.float32(floor)
        rows = -4.5 * jnp.log1p((y - mean) ** 2 / (8 * variance)) - 0.5 * jnp.log(variance)
        return rows.sum() - sum((part**2).sum() for part in parts) / 2

    def climb(parts, x):
        value, gradient = jax.value_and_grad(log_posterior)(parts, x)
        return [part + 1e-9 * slope for part, slope in zip(parts, gradient, strict=True)], value

    many = jax.jit(lambda parts, x: jax.lax.scan(lambda p, _: climb(p, x), parts, length=calls))
    once = jax.jit(jax.value_and_grad(log_posterior))
    _, gradient = once(start, x)
    flat = np.concatenate([np.ravel(part if features_first else part.T) for part in gradient])
    return flat, {
        "called": lambda: [once(start, x)[0].block_until_ready() for _ in range(calls)],
        "looped": lambda: jax.block_until_ready(many(start, x)),
    }


def climb(target, point):
    """What JAX's loop does, as a sampler's step."""
    point.differentiate(target)
    point.position.add_(1e-9 * point.gradient)


def against_jax(shape, activation):
    model = problem(*shape, activation)
    calls = max(30, int(6e8 / shape[0] / model.size))
    chains = CompiledChains(model.start(1), None, lambda steps: None)
    point = Point.at_start(chains)
    theta, fused = model.network.weights[None].numpy(), model.fused
    contenders = {
        "called": lambda: [fused.value_and_grad(theta)[0] for _ in range(calls)],
        "looped": lambda: chains.run(climb, point, calls),
    }
    for features_first in (False, True):
        gradient, ways = jax_gradient(model, activation, features_first, calls)
        ours = fused.value_and_grad(theta)[1][0]
        np.testing.assert_allclose(ours, gradient, rtol=1e-3, atol=1e-2)
        contenders |= {(way, features_first): function for way, function in ways.items()}
    seconds = side_by_side(contenders, repeats=9)
    row = {"network": f"{describe(*shape)} {activation}"}
    for way in ways:
        best = min(seconds[way, False], seconds[way, True])
        row |= {f"dubito, {way}": 1e6 * seconds[way] / calls, f"JAX, {way}": 1e6 * best / calls}
        row |= {f"ratio, {way}": best / seconds[way]}
    return row


@case
def gradient():
    """Microseconds for the value and gradient of one chain. Compilation is not counted."""
    for shape in SHAPES:
        yield against_jax(shape, "relu")
    yield against_jax(SHAPES[0], "tanh")


def microcanonical_step(shape, steps):
    start = problem(*shape, learn_scales=True).start(1)
    theta, fused = start.theta.numpy(), start.model.fused
    seconds = side_by_side(
        {
            "gradient": lambda: [fused.value_and_grad(theta)[0] for _ in range(steps)],
            "step": lambda: Microcanonical(steps=steps, draws=30).sample(start),
        }
    )
    times = {name: 1e6 * total / steps for name, total in seconds.items()}
    return {"network": describe(*shape), **times, "ratio": times["step"] / times["gradient"]}


@case
def step():
    """Microseconds for a microcanonical step, half of them tuning, and for its gradient alone."""
    for shape, steps in zip(SHAPES, (10_000, 3000, 6000, 400), strict=True):
        yield microcanonical_step(shape, steps)


def threaded_seconds():
    small, large = problem(927, 72, 16).start(4), problem(100_000, 72, 32).start(4)
    theta, fused = large.theta[:1].numpy(), large.model.fused
    return side_by_side(
        {
            "Microcanonical, 4 chains, 927 rows": lambda: Microcanonical(steps=3000).sample(small),
            "SGHMC, 4 chains, 100,000 rows": lambda: SGHMC(epochs=10).sample(large),
            "40 gradients, 100,000 rows": lambda: [
                fused.value_and_grad(theta)[0] for _ in range(40)
            ],
        }
    )


@case
def cores():
    """Seconds on one core and on two."""
    one, two = (isolated(threaded_seconds, threads=threads).value for threads in (1, 2))
    for work in one:
        yield {"work": work, "one": one[work], "two": two[work], "ratio": one[work] / two[work]}
