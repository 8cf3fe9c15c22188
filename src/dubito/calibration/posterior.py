"""`dubito.calibrate`, and the posterior that it gives."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from dubito.calibration.default import LEAST_TO_SPLIT, Calibration, choose_rows
from dubito.conformal import row_keys
from dubito.core.backbone import head_inputs
from dubito.core.data import TensorData
from dubito.core.errors import check_level
from dubito.core.inputs import Inputs, check_columns, count_rows
from dubito.core.posterior import Evidence, NetworkPosterior, Posterior
from dubito.core.predictive import Predictive
from dubito.core.randomness import borrowed_global_state
from dubito.core.sources import as_data, input_batches
from dubito.core.storage import saved
from dubito.ood import Detector, OutputDetector
from dubito.ood.views import Views

_KEPT_ROWS, _THRESHOLD_ROWS = 2048, 8192


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class CalibratedPosterior(Posterior):
    """A posterior whose predictions are calibrated. In all else it is `uncalibrated`."""

    uncalibrated: Posterior
    calibration: Calibration
    views: Views | None  # None where there were too few rows to keep some
    detector: Detector | None

    def predict(self, x: Any, draws: int | None = None) -> Predictive:
        check_columns(x, getattr(self.uncalibrated, "columns", ()))
        keys, flags = [], []

        def watched() -> Iterator[Inputs]:
            # In the same pass as the predictions, since a loader may shuffle or be read only once.
            for batch in filter(count_rows, input_batches(x)):
                keys.append(row_keys(batch))
                shortened = _shortened(self.uncalibrated, batch)
                if self.views and self.detector:
                    flags.append(self.detector(self.views(batch, shortened)))
                yield shortened

        raw = _predict(self.uncalibrated, watched(), draws)
        device = raw.blocks[0].summary.center.device
        known = torch.cat(flags).to(device) if flags else None
        return self.calibration(dataclasses.replace(raw, keys=torch.cat(keys), flags=known))

    def unfamiliarity(self, x: Any) -> Tensor:
        """The score behind `unfamiliar`, for each row. Higher is less familiar."""
        if self.views and self.detector:
            return torch.cat([self.detector.score(self.views(b, b)) for b in input_batches(x)])
        assert self.calibration.detector
        return self.calibration.detector.score(self.uncalibrated.predict(x))

    def sample_weights(self, n: int, seed: int | None = None) -> dict[str, Tensor]:
        return self.uncalibrated.sample_weights(n, seed)

    def log_evidence(self) -> Evidence:
        return self.uncalibrated.log_evidence()

    def diagnostics(self, *arguments: Any, **options: Any) -> Any:
        return self.uncalibrated.diagnostics(*arguments, **options)

    def update(self, *arguments: Any, **options: Any) -> Posterior:
        """A new posterior, which is not calibrated."""
        return self.uncalibrated.update(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("uncalibrated", "saved_state"):
            raise AttributeError(name)
        return getattr(self.uncalibrated, name)

    def __repr__(self) -> str:
        return f"CalibratedPosterior({self.uncalibrated!r}, {self.calibration!r})"


def calibrate(
    posterior: Posterior,
    held_out: Any,
    *,
    false_alarms: float = 0.05,
    seed: int = 0,
    **options: Any,
) -> CalibratedPosterior:
    """Give a posterior a temperature, conformal sets or intervals, and an `unfamiliar` flag.

    Args:
        held_out: Rows that the posterior was not fitted on, in any form that `dubito.fit` takes.
            The result holds the inputs (averaged down) and features of up to 2,048 of them.
        false_alarms: The share of familiar rows that `unfamiliar` may flag.
        seed: For the split of the rows.
        options: For `conformal.Sets.fit` or `conformal.Intervals.fit`, such as `score`.
    """
    if isinstance(posterior, CalibratedPosterior):
        posterior = posterior.uncalibrated
    if not isinstance(posterior, Posterior):
        raise TypeError(
            f"Expected a posterior from `dubito.fit`, got {type(posterior).__name__}. For another "
            "model's outputs, use `dubito.calibration.fit(predictive, y)`."
        )
    check_level("false_alarms", false_alarms)
    if isinstance(held_out, tuple):
        check_columns(held_out[0], getattr(posterior, "columns", ()))
    data = as_data(held_out, "held-out data")
    views = Views.of(posterior, data.sample[0].x) if data.rows >= LEAST_TO_SPLIT else None
    count = min(data.rows // 2, _KEPT_ROWS)
    kept = choose_rows(data.rows, count, seed)
    others = choose_rows(data.rows, count + _THRESHOLD_ROWS, seed) & ~kept
    targets, keys, seen = [], [], []

    def watched() -> Iterator[Inputs]:
        start = 0
        for batch in data.batches(data.rows if isinstance(data, TensorData) else 256):
            targets.append(batch.y)
            keys.append(row_keys(batch.x))
            rows, start = slice(start, start + batch.rows), start + batch.rows
            shortened = _shortened(posterior, batch.x)
            if views:
                seen.append([(v[kept[rows]], v[others[rows]]) for v in views(batch.x, shortened)])
            yield shortened

    with borrowed_global_state(seed, torch.device("cpu")):  # a loader draws from it
        raw = _predict(posterior, watched(), None)
    pairs = list(_by_batch(raw, targets, keys))
    calibration = Calibration.pooled(pairs, seed, **options)
    if views is None:
        by_output = OutputDetector.fit([predictive for predictive, _ in pairs], false_alarms)
        calibration = dataclasses.replace(calibration, detector=by_output)
        return CalibratedPosterior(posterior, calibration, None, None)
    joined = [list(map(torch.cat, zip(*view, strict=True))) for view in zip(*seen, strict=True)]
    detector = Detector.fit([view[0] for view in joined], [v[1] for v in joined], false_alarms)
    return CalibratedPosterior(posterior, calibration, views, detector)


def _shortened(posterior: Posterior, x: Inputs) -> Inputs:
    """Inputs from which both the prediction and the features follow, with any backbone run."""
    if not isinstance(posterior, NetworkPosterior) or posterior.varies_backbone:
        return x
    return head_inputs(posterior.network, x) or x


def _predict(posterior: Posterior, batches: Iterator[Inputs], draws: int | None) -> Predictive:
    first = list(itertools.islice(batches, 2))
    if len(first) == 1:  # not as a loader, for which threads would have to take turns
        return posterior.predict(first[0], draws)
    return posterior.predict(((x,) for x in itertools.chain(first, batches)), draws)


def _by_batch(
    predictive: Predictive, targets: Iterable[Tensor], keys: Iterable[Tensor]
) -> Iterator[tuple[Predictive, Tensor]]:
    """Each batch's predictions apart, since sequences may be padded to different lengths."""
    blocks = iter(predictive.blocks)
    for y, own_keys in zip(targets, keys, strict=True):
        own = [next(blocks)]
        while sum(block.shape[0] for block in own) < len(y):
            own.append(next(blocks))
        yield dataclasses.replace(predictive, blocks=own, keys=own_keys), y
