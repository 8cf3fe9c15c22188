"""The one EM loop, with restarts and a report of how it ended (Dempster, Laird and Rubin 1977)."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar, final

from sklearn.exceptions import ConvergenceWarning

from dubito.core.errors import check_nonnegative, require_count
from dubito.core.storage import saved

State = TypeVar("State")
# The E step: the objective at a state, and the M step that gives the next state.
Step = Callable[[State], tuple[float, Callable[[], State]]]

_ROUNDING = 1e-9  # A relative fall this small is put down to arithmetic.
SETTLED, OUT_OF_ITERATIONS = "the objective settled", "max_iter was reached"


@saved
@final
@dataclass(frozen=True)
class Convergence:
    """How the kept run of a fit ended.

    Args:
        reason: Why it stopped, in words.
        history: The objective at the start and after each update.
        restarts: The last objective of every run.
    """

    reason: str
    history: tuple[float, ...] = field(repr=False)
    restarts: tuple[float, ...] = ()

    @property
    def converged(self) -> bool:
        """Whether the objective settled."""
        return self.reason == SETTLED

    @property
    def objective(self) -> float:
        """Its last value, in nats."""
        return self.history[-1] if self.history else -math.inf

    @property
    def n_iter(self) -> int:
        """How many updates were kept."""
        return max(len(self.history) - 1, 0)


def check_settings(max_iter: int, tol: float, n_init: int = 1) -> None:
    require_count("max_iter", max_iter)
    require_count("n_init", n_init)
    check_nonnegative("tol", tol)


def climb(
    step: Step[State], state: State, max_iter: int, tol: float, size: float, monotone: bool = True
) -> tuple[State, Convergence]:
    """Iterate until the objective gains less than `tol` for each of `size` observations.

    An update that lowers the objective, or leaves it not finite, is undone and ends the run.
    """
    history: list[float] = []
    kept, reason = state, OUT_OF_ITERATIONS
    while True:
        objective, update = step(state)
        if not math.isfinite(objective):
            reason = f"the objective became {objective}"
            break
        gain = objective - history[-1] if history else math.inf
        if monotone and gain < -_ROUNDING * (abs(objective) + size):
            reason = f"the objective fell by {-gain:.3g}"
            break
        kept = state
        history.append(float(objective))
        if abs(gain) < tol * size:
            reason = SETTLED
            break
        if len(history) > max_iter:
            break
        state = update()
        del update  # It holds the E step's arrays, which can be large.
    return kept, Convergence(reason, tuple(history))


def best_of(runs: Iterable[tuple[State, Convergence]]) -> tuple[State, Convergence]:
    """The run with the highest objective. Warns if it did not converge."""
    best, objectives = None, []
    for run in runs:
        objectives.append(run[1].objective)
        if best is None or run[1].objective > best[1].objective:
            best = run
    assert best is not None
    state, report = best
    if not report.history:
        raise ValueError(
            f"The fit could not start: {report.reason}, so the data are impossible under the "
            "starting parameters. Check any zero probabilities or variances that you gave."
        )
    if not report.converged:
        remedy = " Raise max_iter or tol." if report.reason == OUT_OF_ITERATIONS else ""
        message = f"The fit did not converge: {report.reason} after {report.n_iter} iterations."
        warnings.warn(message + remedy, ConvergenceWarning, stacklevel=3)
    return state, Convergence(report.reason, report.history, tuple(objectives))
