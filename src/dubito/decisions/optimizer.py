"""Bayesian optimisation over a box, by ask and tell."""

from collections.abc import Callable
from typing import Any, Literal, final

import numpy as np
import torch
from torch import Tensor

from dubito import gp
from dubito.core.errors import UnavailableError, check_choice, check_count, require_count
from dubito.core.inputs import as_tensor, check_finite
from dubito.core.posterior import Posterior
from dubito.core.randomness import derive, stream
from dubito.decisions.acquisition import Acquisition, Seeking
from dubito.decisions.ranking import JOINT, suggest

_SPREAD_POINTS = 1024
_STARTS = 8
_NEIGHBORS = 48  # of each start, in each round
_ROUNDS = 8


def _gaussian_process(x: Tensor, y: Tensor) -> Posterior:
    return gp.fit(x, y, progress=False)


@final
class Optimizer:
    """Seeks the highest or lowest value of a costly function of a few numbers.

    >>> search = Optimizer([(-2, 2)], goal="min")
    >>> for _ in range(12):
    ...     x = search.ask()
    ...     search.tell(x, (x[:, 0] - 0.5) ** 2)
    >>> search.best()[0].round(1)
    array([0.5])

    Args:
        bounds: (lower, upper) for each input.
        goal: "max" or "min".
        acquisition: As for `rank`.
        initial: How many points spread evenly over the box before any model is fitted; by default
            two more than twice the inputs.
        fit: From inputs scaled to the unit cube and their values, to any `Posterior`. By default a
            Gaussian process.
        seed: For the first points and the search.
    """

    def __init__(
        self,
        bounds: Any,
        goal: Literal["max", "min"] = "max",
        *,
        acquisition: Seeking = "expected_improvement",
        initial: int | None = None,
        fit: Callable[[Tensor, Tensor], Posterior] = _gaussian_process,
        seed: int = 0,
    ) -> None:
        check_choice("goal", goal, ("max", "min"))
        check_count("initial", initial, least=2)
        self._search = Acquisition.of(goal, acquisition, None, 2.0, None, seed)
        box = as_tensor(bounds, "bounds").double().cpu()
        paired = box.ndim == 2 and box.shape[1] == 2 and len(box) > 0
        if not (paired and box.isfinite().all() and (box[:, 0] < box[:, 1]).all()):
            raise ValueError(
                f"The bounds must be a finite (lower, upper) for each input, with lower below "
                f"upper, such as [(0, 1), (-5, 5)]; got {box.tolist()}."
            )
        self._lower, self._upper = box.T.clone()
        self._initial, self._fit = initial or 2 * len(box) + 2, fit
        self._x, self._y = box.new_empty(0, len(box)), box.new_empty(0)
        self._spread = 0  # how many points of the even design have been handed out
        self._posterior: Posterior | None = None

    @property
    def x(self) -> np.ndarray:
        """Every point told so far, (rows, inputs). With `y`, it is all that a restart needs."""
        return self._x.numpy().copy()

    @property
    def y(self) -> np.ndarray:
        """Their measured values, (rows,)."""
        return self._y.numpy().copy()

    def tell(self, x: Any, y: Any) -> None:
        """Record measured values, of one point or of several, asked for or not."""
        points, values = self._points(x), as_tensor(y, "values").double().cpu()
        if values.numel() != len(points):
            raise ValueError(
                f"Got {len(points)} points and {values.numel()} values. Give one each."
            )
        check_finite(values := values.flatten(), "values")
        self._x, self._y = torch.cat([self._x, points]), torch.cat([self._y, values])
        self._posterior = None

    def ask(self, count: int = 1, pending: Any = None) -> np.ndarray:
        """The points (count, inputs) to measure next, away from any that are still `pending`."""
        require_count("count", count)
        busy = self._unit(self._x[:0] if pending is None else self._points(pending))
        if len(self._y) < self._initial or self._y.min() == self._y.max():
            first = max(self._spread, len(self._y))
            self._spread = first + count
            return self._in_box(self._even(self._spread, "initial")[first:])
        if count + len(busy) > JOINT:
            raise ValueError(f"At most {JOINT} points can be asked for or pending, not {count}.")
        search, posterior = self._search, self._fitted()
        best = float(self._means().max())
        points, scores = self._climb(posterior, best)
        if count == 1 and not len(busy) and search.rule != "thompson":
            return self._in_box(points[scores.argmax()][None])
        points = torch.cat([busy, points])
        rows = suggest(
            posterior,
            points,
            count,
            search.goal,
            acquisition=search.rule,
            best=search.sign * best if search.rule == "expected_improvement" else None,
            pending=range(len(busy)),
            seed=derive(search.seed, "batch", len(self._y)),
        )
        return self._in_box(points[rows])

    def best(self) -> tuple[np.ndarray, float]:
        """The measured point that the model rates best, and its rating. Under noise this is a
        better guess than the best measurement, which is the luckiest."""
        if not len(self._y):
            raise UnavailableError("Nothing has been measured yet. Call `tell` first.")
        value, row = self._means().max(0)
        return self.x[row], self._search.sign * float(value)

    def _fitted(self) -> Posterior:
        self._posterior = self._posterior or self._fit(self._unit(self._x), self._y.clone())
        return self._posterior

    def _means(self) -> Tensor:
        if len(self._y) < self._initial:
            return self._search.sign * self._y
        return self._search.moments(self._fitted().predict(self._unit(self._x)))[0].cpu()

    def _climb(self, posterior: Posterior, best: float) -> tuple[Tensor, Tensor]:
        """Points and their scores: an even spread, and then ever closer neighbours of the best.
        It needs no gradient, so it suits any posterior, and each round is one prediction."""
        search, told = self._search, len(self._y)
        generator = stream(search.seed, "climb", told)

        def score(x: Tensor) -> Tensor:
            return search.value(*search.moments(posterior.predict(x)), best).double().cpu()

        def around(centers: Tensor, radii: Tensor) -> Tensor:
            shape = (len(centers), _NEIGHBORS, centers.shape[1])
            steps = torch.randn(shape, generator=generator, dtype=centers.dtype)
            lengths = 0.1 ** torch.rand(*shape[:2], 1, generator=generator, dtype=centers.dtype)
            return (centers[:, None] + radii[:, None, None] * lengths * steps).clamp_(0, 1)

        leaders = self._unit(self._x)[(search.sign * self._y).argsort(descending=True)[:4]]
        near = around(leaders, leaders.new_full((len(leaders),), 0.1)).flatten(0, 1)
        points = [torch.cat([self._even(_SPREAD_POINTS, "spread", told), near])]
        scores = [score(points[0])]
        # Some starts are kept for the far points, which the near ones would crowd out.
        far = scores[0][:_SPREAD_POINTS].topk(_STARTS - 2).indices
        starts = torch.cat([far, _SPREAD_POINTS + scores[0][_SPREAD_POINTS:].topk(2).indices])
        centers, heights = points[0][starts], scores[0][starts]
        radii = heights.new_full((_STARTS,), 0.2)
        for _ in range(_ROUNDS):
            trial = around(centers, radii)
            points.append(trial.flatten(0, 1))
            scores.append(score(points[-1]))
            top, which = scores[-1].view(_STARTS, -1).max(1)
            better, moved = top > heights, trial[torch.arange(_STARTS), which]
            stride = 3 * (moved - centers).square().mean(1).sqrt()
            radii = stride.where(better, radii / 5)
            centers, heights = moved.where(better[:, None], centers), heights.maximum(top)
        return torch.cat(points), torch.cat(scores)

    def _even(self, count: int, *purpose: int | str) -> Tensor:
        seed = derive(self._search.seed, *purpose)
        engine = torch.quasirandom.SobolEngine(len(self._lower), scramble=True, seed=seed)
        return engine.draw(count, dtype=torch.float64)

    def _points(self, x: Any) -> Tensor:
        points, width = as_tensor(x, "points").double().cpu(), len(self._lower)
        if points.ndim < 2 and (width == 1 or points.numel() in (0, width)):
            points = points.reshape(-1, width)
        if points.ndim != 2 or points.shape[1] != width:
            raise ValueError(
                f"The points have shape {tuple(points.shape)}, but the box has {width} inputs. "
                f"Give (rows, {width})."
            )
        check_finite(points, "points")
        return points

    def _unit(self, x: Tensor) -> Tensor:
        return (x - self._lower) / (self._upper - self._lower)

    def _in_box(self, unit: Tensor) -> np.ndarray:
        return self._lower.lerp(self._upper, unit).clamp(self._lower, self._upper).numpy()
