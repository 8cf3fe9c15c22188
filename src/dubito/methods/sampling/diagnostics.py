"""Whether chains can be trusted. The statistics are ArviZ's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from torch import Tensor

# Vehtari et al. (2021) ask 1.01 of one quantity. The largest of many passes that by chance alone.
_MOST_R_HAT = 1.05
_LEAST_EFFECTIVE = 100
_LEAST_DRAWS = 8  # in a chain


@final
@dataclass(frozen=True)
class Diagnostics:
    """Whether chains agree on their predictions. Printing it gives the verdict.

    Attributes:
        converged: Whether several chains agree, with enough effective draws and no divergence.
        verdict: The same in words, with what to do.
        r_hat: Rank-normalised and split, of the worst prediction.
        effective_samples: In the bulk, of the worst prediction and all chains together.
        tail_effective_samples: The same for its 5% and 95% quantiles.
        median_effective_samples: In the bulk, of the typical prediction.
        divergences: Steps that were undone after the warm-up.
    """

    converged: bool
    verdict: str
    r_hat: float
    effective_samples: float
    tail_effective_samples: float
    median_effective_samples: float
    divergences: int

    def __str__(self) -> str:
        return self.verdict

    @classmethod
    def of(
        cls,
        values: Tensor,
        divergences: Tensor,
        record: Mapping[str, Tensor],
        where: str,
        temperature: float = 1.0,
    ) -> "Diagnostics":
        """From predictions (chains, draws, values) for `where`."""
        chains, draws, _ = values.shape
        count = int(divergences.sum())
        varied = values[..., (values != values[:1, :1]).flatten(0, 1).any(0)].movedim(2, 0).numpy()
        if draws < _LEAST_DRAWS or not len(varied):
            verdict = (
                f"Nothing can be judged from {draws} draws a chain. Keep more `draws`."
                if draws < _LEAST_DRAWS
                else "The predictions never change from draw to draw, so nothing can be judged."
            )
            return cls(False, verdict, math.nan, math.nan, math.nan, math.nan, count)

        r_hats = _r_hat(varied)
        r_hat = float(r_hats.max())
        with np.errstate(all="ignore"):
            bulk = np.nan_to_num(_statistics().ess(varied))
            tail = np.nan_to_num(_statistics().ess(varied, method="tail", prob=(0.05, 0.95)))
        effective = float(bulk.min())
        figures = f"R-hat up to {r_hat:.2f}, effective draws down to {effective:.0f}"
        mixed = r_hat <= _MOST_R_HAT and effective >= _LEAST_EFFECTIVE
        if mixed and chains == 1:
            sentences = [
                f"The chain is steady on {where} ({figures}), but one chain cannot show whether "
                "there are other modes. Run several."
            ]
        elif mixed:
            sentences = [f"The {chains} chains agree on {where} ({figures})."]
        elif r_hat <= max(_MOST_R_HAT, 1 + 6 / draws):  # what few independent draws give by chance
            sentences = [f"The run is too short to judge ({figures}). Take more steps and `draws`."]
        elif chains > 1 and r_hat > 1.2 and _each_steady(varied[r_hats.argmax()]):
            sentences = [
                f"The chains have not converged: each is steady, but they disagree on {where} "
                f"({figures}), as chains in different modes do. Predictions weigh the chains "
                "equally, as an ensemble would, and not by each mode's probability. More chains "
                "will help more than more steps."
            ]
        else:
            sentences = [
                f"The chains have not converged: they still drift on {where} ({figures}), and may "
                "be in different modes too. Predictions may be useful, but are not the exact "
                "posterior's. Take more steps."
            ]
        sentences += _remarks(count, record, temperature)
        return cls(
            converged=mixed and chains > 1 and not count,
            verdict=" ".join(sentences),
            r_hat=r_hat,
            effective_samples=effective,
            tail_effective_samples=float(tail.min()),
            median_effective_samples=float(np.median(bulk)),
            divergences=count,
        )


def _remarks(divergences: int, record: Mapping[str, Tensor], temperature: float) -> Iterable[str]:
    adjusted = "acceptance" in record
    if divergences:
        remedy = "Raise `acceptance`" if adjusted else "Lower `energy_variance` or `step_size`"
        yield (
            f"Steps diverged after the warm-up ({divergences} in all) and were undone, so the "
            f"chains may miss a sharply curved part of the posterior. {remedy}, or fix the "
            "prior's scales with priors.Normal(learn_scales=False)."
        )
    if "cut_short" in record and (share := float(record["cut_short"].mean())) > 0.5:
        yield f"{share:.0%} of the trajectories stopped at `max_depth`, which slows the mixing."
    if not adjusted:
        yield "This sampler has no Metropolis test, and these checks cannot see its steps' bias."
    if temperature != 1:
        yield f"The chains ran at `temperature` {temperature:.2g}, and the posterior's is 1."


def _statistics() -> Any:
    from arviz_stats.base import array_stats

    return array_stats


def _r_hat(values: np.ndarray) -> np.ndarray:
    """For each of (..., chains, draws). A lone chain's halves stand for two chains."""
    if values.shape[-2] == 1:
        half = values.shape[-1] // 2
        values = values[..., 0, -2 * half :].reshape(*values.shape[:-2], 2, half)
    with np.errstate(all="ignore"):
        return np.nan_to_num(_statistics().rhat(values), nan=math.inf, posinf=math.inf)


def _each_steady(values: np.ndarray) -> bool:
    """Whether every one of (chains, draws) agrees with itself over time."""
    return bool(_r_hat(values[:, None]).max() < 1.1)
