"""What a model believes about the targets of some rows."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from dubito.core.distributions import IGNORED, Bell, Labels, align, check_labels
from dubito.core.errors import UnavailableError, check_count, check_level
from dubito.core.forecast import DeferredForecast, DrawsForecast, Forecast
from dubito.core.inputs import Inputs, as_tensor, check_finite, map_inputs, row_tensors
from dubito.core.randomness import derive, stream
from dubito.core.shelf import Shelf, fetch
from dubito.core.softmax import likeliest, softmax
from dubito.core.utility import best_actions, expected_utilities

KEPT_BYTES = 128 * 2**20  # past this, a prediction keeps summaries and recomputes its draws
BLOCK_VALUES = 2**21  # outputs in one block of rows, so that its temporaries stay small


@dataclass(frozen=True, eq=False, repr=False)
class Predictive:
    """A predictive distribution for each row. Tensors have the rows first, and classes last.

    >>> p = Predictive.from_gaussian(torch.tensor([0.0, 10.0]), torch.tensor([1.0, 2.0]))
    >>> p.interval(0.9)
    (tensor([-1.6449,  6.7103]), tensor([ 1.6449, 13.2897]))
    """

    blocks: Sequence[Forecast]
    seed: int = 0
    shift_labels: bool = False  # position t predicts the label at t + 1
    binary: bool = False  # one logit, so that `mean` is the probability of a one
    # What calibration adds: a rule for `interval` or `prediction_set`, and the flags.
    conformal: Callable[["Predictive", float], Any] | None = None
    flags: Tensor | Callable[[], Tensor] | None = None
    keys: Tensor | None = None  # a hash of each row's inputs, which seeds its tie-breaks
    _calls: Iterator[int] = field(default_factory=itertools.count, init=False)

    @classmethod
    def from_logits(cls, logits: Any) -> "Predictive":
        """From any classifier's logits, (rows, ..., classes); (rows,) or (rows, 1) if binary."""
        values = _as_floats(logits, "logits")
        values = values[:, None] if values.ndim == 1 else values
        if binary := values.shape[-1] == 1:
            values = torch.cat([torch.zeros_like(values), values], -1)
        if not math.isfinite(values.sum()):
            check_finite(values.amax(-1), "logits")  # -inf beside others is a probability of zero
        return cls._from_draw(Labels(values[None]), binary=binary)

    @classmethod
    def from_gaussian(cls, mean: Any, std: Any) -> "Predictive":
        """From any regressor's means and standard deviations, which count as aleatoric."""
        location = _as_floats(mean, "means")
        scale = as_tensor(std, "standard deviations").to(location, copy=True)
        try:
            scale = align(scale, location.shape)
        except ValueError:
            if scale.shape not in ((), (1,), location.shape[1:]):
                raise ValueError(
                    f"The means have shape {tuple(location.shape)} and the standard deviations "
                    f"{tuple(scale.shape)}. Give one for each mean, or a single number."
                ) from None
        check_finite(location, "means")
        if not 0 < float(scale.amin()) <= float(scale.amax()) < math.inf:
            raise ValueError("Every standard deviation must be finite and above zero.")
        return cls._from_draw(Bell(location[None], scale.expand_as(location)[None]))

    @classmethod
    def _from_draw(cls, draw: Bell | Labels, binary: bool = False) -> "Predictive":
        rows = draw.shape[1]
        size = max(1, BLOCK_VALUES * rows // next(iter(draw.tensors().values())).numel())
        parts = (draw.map(lambda t, i=i: t[:, i : i + size]) for i in range(0, rows, size))  # type: ignore[misc]
        return cls([DrawsForecast(part) for part in parts], binary=binary)

    def __len__(self) -> int:
        return sum(block.shape[0] for block in self.blocks)

    def __repr__(self) -> str:
        kind = f"{self.classes} classes" if self.classes else "numbers"
        return f"Predictive({len(self)} rows, {kind})"

    @property
    def classes(self) -> int | None:
        """How many classes there are, or None for numbers."""
        return self.blocks[0].classes

    @cached_property
    def log_probs(self) -> Tensor:
        """The logarithm of `probs`, which keeps the smallest of them."""
        self._require_labels("probs")
        return _join([block.summary.center for block in self.blocks])

    @cached_property
    def probs(self) -> Tensor:
        """The probability of each class, (rows, *event, classes). A binary label has two."""
        self._require_labels("probs")
        return _join([block.summary.center for block in self.blocks]).exp_()

    @cached_property
    def top(self) -> tuple[Tensor, Tensor]:
        """The highest probability, and the first class that has it."""
        self._require_labels("top")
        confidences, guesses = zip(*(_top(b.class_scores()) for b in self.blocks), strict=True)
        return _join(list(confidences)), _join(list(guesses))

    @cached_property
    def mean(self) -> Tensor:
        """For labels this is `probs`, or with one logit the probability of a one."""
        if self.classes:
            return self.probs[..., 1] if self.binary else self.probs
        return _join([block.summary.center for block in self.blocks])

    @property
    def variance(self) -> Tensor:
        """Of the target: `epistemic + aleatoric`. For labels, that of the one-hot code."""
        return self.mean * (1 - self.mean) if self.classes else self.epistemic + self.aleatoric

    @property
    def std(self) -> Tensor:
        """The square root of `variance`."""
        return self.variance.sqrt()

    @cached_property
    def epistemic(self) -> Tensor:
        """What more data would remove: the mean's variance, or for labels mutual information."""
        return _join([block.summary.epistemic for block in self.blocks])

    @cached_property
    def aleatoric(self) -> Tensor:
        """What more data would leave: the noise's variance, or for labels expected entropy."""
        return _join([block.summary.aleatoric for block in self.blocks])

    @cached_property
    def unfamiliar(self) -> Tensor:
        """Whether each row is unlike those that the model was calibrated on."""
        if self.flags is None:
            raise UnavailableError(
                "`unfamiliar` needs a threshold. "
                "Call `posterior = dubito.calibrate(posterior, held_out)` first."
            )
        return self.flags() if callable(self.flags) else self.flags

    def targets(self, y: Any) -> Tensor:
        """Check targets, and line them up with the predictions."""
        _check_alike([block.shape[1:] for block in self.blocks])
        first = self.blocks[0]
        center = first.class_scores(slice(0)) if self.classes else first.summary.center
        values = align(as_tensor(y, "targets"), (len(self), *first.shape[1:])).to(center.device)
        check_finite(values, "targets")
        if not self.classes:
            return values.to(center.dtype)
        values = values if values.is_floating_point() else values.long()
        check_labels(values, self.classes)
        return next_labels(values.long()) if self.shift_labels else values.long()

    def with_targets(self, y: Any) -> Iterator[tuple[Forecast, Tensor]]:
        """Each block of rows beside its targets."""
        parts = self.targets(y).split([block.shape[0] for block in self.blocks])
        return zip(self.blocks, parts, strict=True)

    def log_prob(self, y: Any) -> Tensor:
        """The log density or probability of each target; zero where a label is ignored."""
        return self._collect(block.log_prob(part) for block, part in self.with_targets(y))

    def cdf(self, y: Any) -> Tensor:
        """The probability of a target at or below y, which may be one number for all rows."""
        self._require_numbers("cdf")
        points = as_tensor(y, "targets")
        if points.ndim == 0:
            points = points.expand(self.mean.shape)
        # An infinite bound is a fair question here, though not as a target.
        largest = torch.finfo(self.mean.dtype).max
        pairs = self.with_targets(points.to(self.mean.dtype).clamp(-largest, largest))
        return self._collect(block.cdf(part) for block, part in pairs)

    def quantile(self, q: Any) -> Tensor:
        """The exact quantile of each row's mixture. Several levels add a first axis."""
        self._require_numbers("quantile")
        levels = as_tensor(q, "levels")
        for level in (flat := levels.flatten().tolist()):
            check_level("A quantile's level", level)
        values = self._collect((block.quantiles(flat) for block in self.blocks), axis=1)
        return values.reshape(*levels.shape, *values.shape[1:])

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval (lower, upper); conformal once calibrated."""
        self._require_numbers("interval")
        check_level("level", level)
        if self.conformal:
            return self.conformal(self, level)
        lower, upper = self.quantile([(1 - level) / 2, (1 + level) / 2])
        return lower, upper

    def prediction_set(self, level: float = 0.9) -> Tensor:
        """A mask of the fewest classes whose probabilities reach `level`; conformal once
        calibrated."""
        self._require_labels("prediction_set")
        check_level("level", level)
        if self.conformal:
            return self.conformal(self, level)
        ranked, order = self.probs.sort(dim=-1, descending=True, stable=True)
        needed = ranked.cumsum(-1) - ranked < level
        return torch.empty_like(needed).scatter_(-1, order, needed)

    def sample(self, n: int, seed: int | None = None) -> Tensor:
        """(n, rows, *event) targets, noise included. All rows of a sample share one function."""
        seed = self._sampling_seed(n, seed)
        noise = stream(seed, "noise")
        return self._collect((block.sample(n, seed, noise) for block in self.blocks), axis=1)

    def sample_functions(self, n: int, seed: int | None = None) -> Tensor:
        """n draws of `mean`, each from one function: the noise is left out."""
        seed = self._sampling_seed(n, seed)
        draws = self._collect((block.sample_functions(n, seed) for block in self.blocks), axis=1)
        return draws[..., 1] if self.binary else draws

    def expected_utility(self, utility: Any, actions: Any = None) -> Tensor:
        """Of each action, (rows, *event, actions). The arguments are those of `decide`."""
        return expected_utilities(self, utility, actions)

    def decide(self, utility: Any, actions: Any = None, *, abstain: float | None = None) -> Tensor:
        """The number of the action with the best expected utility, (rows, *event).

        Args:
            utility: A matrix (actions, classes), or a function from outcomes (k, rows, *event) to
                their utilities, with a last axis of actions.
            actions: If given, the function is called as `utility(action, y)` for each of these.
            abstain: The utility of not acting. Where no action does as well, the result is -1.

        >>> p = Predictive.from_logits([[3.0, 0.0], [0.1, 0.0]])
        >>> p.decide([[1, 0], [0, 1]], abstain=0.8)
        tensor([ 0, -1])
        """
        return best_actions(self.expected_utility(utility, actions), abstain)

    def map(self, change: Callable[[Forecast], Forecast]) -> "Predictive":
        """The predictive with each block changed, in the same bounded memory."""

        def changed(block: Forecast) -> Forecast:
            return change(block.resolve())

        shelf = Shelf()
        blocks = [
            DeferredForecast(changed(block), partial(changed, block), shelf)
            if isinstance(block, DeferredForecast)
            else change(block)
            for block in self.blocks
        ]
        return dataclasses.replace(self, blocks=blocks)

    def _collect(self, results: Iterable[Tensor], axis: int = 0) -> Tensor:
        """Join what is computed block by block."""
        if len(self.blocks) > 8:
            results = fetch(tuple(map(Shelf().put, results)))
        return _join(list(results), axis)

    def _sampling_seed(self, n: int, seed: int | None) -> int:
        check_count("The number of samples", n)
        return derive(self.seed, "sample", next(self._calls)) if seed is None else seed

    def _require_labels(self, name: str) -> None:
        if not self.classes:
            raise UnavailableError(
                f"`{name}` is for labels. For numbers, use `mean` or `interval`."
            )

    def _require_numbers(self, name: str) -> None:
        if self.classes:
            raise UnavailableError(
                f"`{name}` is for numbers. For labels, use `probs` or `prediction_set`."
            )


def checked_targets(predictive: Predictive, y: Any, labels: str = "", numbers: str = "") -> Tensor:
    """`predictive.targets(y)`, for the function named `labels` or `numbers` if it takes only
    those."""
    check_predictive(predictive, labels, numbers)
    return predictive.targets(y)


def check_predictive(predictive: Predictive, labels: str = "", numbers: str = "") -> None:
    if not isinstance(predictive, Predictive):
        raise TypeError(
            f"Expected a Predictive, got {type(predictive).__name__}. Use `posterior.predict(x)`, "
            "`Predictive.from_logits(logits)` or `Predictive.from_gaussian(mean, std)`."
        )
    if name := numbers if predictive.classes else labels:
        wanted, seen = ("numbers", "labels") if predictive.classes else ("labels", "numbers")
        raise UnavailableError(f"`{name}` is for {wanted}, but these are predictions of {seen}.")


def forecast_blocks(
    forecast: Callable[[Inputs], Forecast], blocks: Iterable[Inputs]
) -> list[Forecast]:
    """Forecast each block of inputs. Past KEPT_BYTES, keep the inputs where they are smaller."""
    forecasts: list[Forecast] = []
    kept, shelf = 0, Shelf()

    def again(places: Any) -> Forecast:
        return forecast(fetch(places))

    for x in blocks:
        with torch.no_grad():
            result = forecast(x)
        if kept + result.nbytes > KEPT_BYTES and result.nbytes > sum(
            tensor.nbytes for tensor in row_tensors(x)
        ):
            result = DeferredForecast(result, partial(again, map_inputs(shelf.put, x)), shelf)
        kept += result.nbytes
        forecasts.append(result)
    if not forecasts:
        raise ValueError("There are no rows to predict.")
    return forecasts


def next_labels(labels: Tensor) -> Tensor:
    """Each position's following label, as a causal language model's loss takes them."""
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)


def _as_floats(values: Any, name: str) -> Tensor:
    tensor = as_tensor(values, name)
    if tensor.ndim == 0 or tensor.numel() == 0:
        raise ValueError(f"The {name} need at least one row, got shape {tuple(tensor.shape)}.")
    widened = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    # NumPy asks for huge pages, which makes a large copy several times quicker.
    return torch.from_numpy(widened.numpy().copy()) if widened.is_cpu else widened.clone()


def _top(scores: Tensor) -> tuple[Tensor, Tensor]:
    return softmax(scores).amax(-1), likeliest(scores)


def _join(parts: list[Tensor], axis: int = 0) -> Tensor:
    _check_alike([part.shape[axis + 1 :] for part in parts])
    return torch.cat(parts, axis)


def _check_alike(shapes: list[torch.Size]) -> None:
    if len(distinct := set(map(tuple, shapes))) > 1:
        raise ValueError(
            f"The batches give predictions of different shapes, {sorted(distinct)}. "
            "Pad them to one length, or predict one batch at a time."
        )
