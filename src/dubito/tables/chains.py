"""Sampling the default: chains of several designs, of which held-out rows pick the mix.

Each chain warms up without the held-out rows. Its draws from that pilot run judge the designs, and
later calibrate the sets. The chosen chains then go on with all the rows, so none is given up.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dubito.core.model import Start
from dubito.core.posterior import DrawsPosterior
from dubito.core.progress import progress_bar
from dubito.core.randomness import derive
from dubito.fused.threads import share
from dubito.tables.model import Member, TableModel
from dubito.tables.networks import Problem


def sample_chains(
    problem: Problem, seed: int, progress: bool | None
) -> tuple[TableModel, TableModel]:
    """The chosen chains after their pilot runs, and after their runs on all the rows."""
    with progress_bar("Sampling", 2 * len(problem.recipe.designs), progress) as advance:
        return _sample_chains(problem, seed, advance)


def _sample_chains(
    problem: Problem, seed: int, advance: Callable[[int], None]
) -> tuple[TableModel, TableModel]:
    recipe, rows = problem.recipe, len(problem.examples)
    kept = rows - problem.examples.held
    models = [problem.model(design, derive(seed, k)) for k, design in enumerate(recipe.designs)]

    def sample(start: Start, work: float, warmup: float) -> DrawsPosterior:
        sampler = recipe.sampler(rows, start.model.size, work, warmup)
        posterior = sampler.sample(start)
        advance(1)
        return posterior

    def pilot(k: int) -> DrawsPosterior:
        model = models[k].replace(data=problem.data(recipe.designs[k], slice(kept)))
        start = recipe.warm_start(kept).train(model.start(1, reinitialize=True))
        return sample(start, recipe.pilot, 0.6)

    def member(k: int, posterior: DrawsPosterior) -> Member:
        return Member(posterior, recipe.designs[k].logarithm, problem.gains(recipe.designs[k]))

    pilots = share(pilot, len(models))
    held = problem.data(None, slice(kept, None)).sample[0]
    forecasts = (member(k, posterior).forecast(held.x) for k, posterior in enumerate(pilots))
    scores = [forecast.log_prob(held.y).reshape(held.rows, -1).sum(1) for forecast in forecasts]
    chosen = choose_mix(torch.stack(scores), held.weights, max(2.0, recipe.swap_gain * held.rows))

    def final(k: int) -> Member:
        source = pilots[chosen[k]]
        model = models[chosen[k]].replace(network=source.network, seed=derive(seed, "all", k))
        start = Start(model, source.theta[-1:], {}, ())
        return member(chosen[k], sample(start, 1 - recipe.pilot, 0.3))

    table = partial(TableModel, problem.examples.schema, problem.features)
    return table([member(k, pilots[k]) for k in chosen]), table(share(final, len(chosen)))


def choose_mix(log_probs: Tensor, weights: Tensor | None, gain: float) -> list[int]:
    """As many chains as there are, with repeats, from their held-out scores (chains, rows).

    This is stacking (Yao et al. 2018) in whole chains. It starts from one of each and swaps only
    for a clear gain, so that a few rows cannot throw the variety away.
    """

    def score(mix: list[int]) -> float:
        each = log_probs[mix].logsumexp(0)
        total = float((each if weights is None else each * weights / weights.mean()).sum())
        return -math.inf if math.isnan(total) else total

    mix = list(range(len(log_probs)))
    while True:
        swaps = itertools.product(range(len(mix)), repeat=2)
        best = max(([*mix[:place], new, *mix[place + 1 :]] for place, new in swaps), key=score)
        if not score(best) > score(mix) + gain:
            return mix
        mix = best
