"""From a table's training rows to a fitted model, by the default recipe or a chosen method."""

import dataclasses
import math

import numpy as np
import torch

from dubito import likelihoods, priors
from dubito.calibration import Temperature
from dubito.conformal import Intervals, Sets
from dubito.core.likelihood import Likelihood
from dubito.core.method import Method
from dubito.core.posterior import Posterior
from dubito.core.predictive import Predictive
from dubito.core.randomness import borrowed_global_state
from dubito.tables.chains import sample_chains
from dubito.tables.choices import DEFAULT, GP, LINEAR
from dubito.tables.copies import independent_share
from dubito.tables.examples import Examples
from dubito.tables.features import Features
from dubito.tables.model import Member, TableModel
from dubito.tables.networks import Problem
from dubito.tables.novelty import Novelty
from dubito.tables.recipe import Design, Recipe
from dubito.tables.thresholds import class_knots

_PLAIN = Design("relu")
_LOG_TEMPERATURE_STD = 0.35


def fit_model(
    examples: Examples,
    method: Method | str,
    likelihood: Likelihood | None,
    effort: str,
    seed: int,
    progress: bool | None,
) -> TableModel:
    recipe = Recipe.choose(examples, effort, free=likelihood is None)
    if method == LINEAR:
        design = Design(varying_noise=False)
        recipe = dataclasses.replace(recipe, hidden=(), designs=(design,) * 2, most_steps=2000)
    elif isinstance(likelihood, likelihoods.Poisson):  # large counts give a narrow peak to find
        recipe = dataclasses.replace(recipe, most_steps=max(recipe.most_steps, 24_000))
    if method != DEFAULT:  # ramps overfit unless their scales are sampled
        recipe = dataclasses.replace(recipe, ramps=0)
    if examples.y.ndim == 2 and method != GP:
        weights = np.ones(len(examples)) if examples.weights is None else examples.weights
        share = independent_share(examples.cells, examples.y)
        examples = dataclasses.replace(examples, weights=share * weights)
    sizes = [len(column.counts) for column in examples.schema.categorical]
    with torch.inference_mode(False), torch.no_grad():
        kept, knots = len(examples) - examples.held, []
        if recipe.ramps and any(design.placed_ramps for design in recipe.designs):
            counts = None if examples.weights is None else examples.weights[:kept]
            knots = class_knots(examples.cells.numbers[:kept], examples.y[:kept], counts)
        features = Features.fit(examples.cells, sizes, recipe.ramps, method != LINEAR, knots)
        problem = Problem(examples, features, recipe, likelihood)
        conformal = examples.classes is not None or examples.dependent
        if method in (DEFAULT, LINEAR):
            pilot, model = sample_chains(problem, seed, progress)
        else:
            model = _fit_one(problem, method, slice(None), seed, progress)
            pilot = _fit_one(problem, method, slice(kept), seed, progress) if conformal else model
        model = dataclasses.replace(model, novelty=Novelty.fit(examples, problem.features))
        if not conformal:
            return model
        held, y = pilot.predict_cells([examples.cells[kept:]]), examples.y[kept:]
        if examples.classes is None:
            return dataclasses.replace(model, rule=Intervals.fit(held, y))
        counts = None if examples.weights is None else examples.weights[kept:]
        # No case like it in n rows still leaves a chance of about 1 / 2n (Jeffreys).
        rows = len(examples) if examples.weights is None else float(examples.weights.sum())
        return dataclasses.replace(
            model,
            temperature=_temperature(held, y, counts),
            rule=Sets.fit(held, y),
            surprise=0.5 / (rows + 1),
        )


def _temperature(held: Predictive, y: np.ndarray, weights: np.ndarray | None) -> Temperature:
    """Its posterior mean in logs, under a prior that a few rows cannot move far. A posterior is
    too timid where classes never overlap, since the softmax expects labels to be noisy."""
    logs = torch.linspace(-1.2, 1.2, 41, dtype=torch.float64)
    counts = torch.ones(len(y)) if weights is None else torch.from_numpy(weights / weights.mean())
    tempered = (Temperature(held.classes or 0, math.exp(log))(held) for log in logs)
    scores = torch.stack([(each.log_prob(y) * counts).sum() for each in tempered])
    shares = (scores - (logs / _LOG_TEMPERATURE_STD) ** 2 / 2).softmax(0)
    return Temperature(held.classes or 0, math.exp(shares @ logs))


def _fit_one(
    problem: Problem, method: Method | str, rows: slice, seed: int, progress: bool | None
) -> TableModel:
    data = problem.data(_PLAIN, rows)
    posterior: Posterior
    if isinstance(method, Method):
        hidden = tuple(max(width, 48) for width in problem.recipe.hidden)
        problem = dataclasses.replace(
            problem, recipe=dataclasses.replace(problem.recipe, hidden=hidden)
        )
        model = problem.model(_PLAIN, seed).replace(
            data=data, prior=priors.Normal(), progress=progress
        )
        with borrowed_global_state(seed, torch.device("cpu")):
            posterior = method.fit(model)
    else:
        from dubito import gp

        if data.whole.weights is not None:
            raise ValueError("method='gp' takes no such sample weights. Use the default method.")
        likelihood = problem.likelihood
        if likelihood is None and (classes := problem.examples.classes) is not None:
            likelihood = likelihoods.Categorical() if len(classes) > 2 else likelihoods.Bernoulli()
        posterior = gp.fit(
            data.whole.x, data.targets, likelihood=likelihood, seed=seed, progress=progress
        )
    members = [Member(posterior)]
    return TableModel(problem.examples.schema, problem.features, members)
