"""Linear-Gaussian state-space models."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, final

import numpy as np

from dubito.classical import em, kalman, system_settings
from dubito.classical.arrays import Array, numbers, table
from dubito.classical.emissions import check_observed
from dubito.classical.estimator import Estimator, generator
from dubito.classical.kalman import States
from dubito.classical.online import OnlineFilter, check_possible, from_filtered
from dubito.classical.parts import Part, Seasonal, assemble
from dubito.classical.sequences import check_dates, sequences
from dubito.classical.system import System
from dubito.classical.system_fitting import COVARIANCES, Problem, net
from dubito.classical.system_settings import DYNAMICS, NAMES
from dubito.core.errors import check_choice, require_count
from dubito.core.predictive import Predictive
from dubito.core.storage import saved


@saved
@final
@dataclass(eq=False, repr=False)
class StateSpaceModel(Estimator):
    """x_t = A x_t-1 + B u_t + N(0, Q) from the second step, and y_t = C x_t + D u_t + N(0, R).

    Give the matrices, or `parts` that add up to one series, or only `n_states`. With none of them
    each column follows a random walk. A, C, Q and R may have a first axis of steps. The start is
    diffuse unless `initial_covariance` is given, and then wherever its diagonal is infinite.

    `fit` learns what is left out and what `learn` names, or failing both, Q and R. With nothing
    left out the model needs no fit:

    >>> StateSpaceModel(1, 1, 0.0, 4.0).filter([1.0, 3.0, float("nan"), 5.0]).means.ravel()
    array([1., 2., 2., 3.])

    Args:
        transition: A, (states, states).
        observation: C, (columns, states).
        transition_covariance: Q, as a matrix, a vector of variances or one number.
        observation_covariance: R, likewise.
        transition_inputs: B, (states, inputs); by default zero.
        observation_inputs: D, (columns, inputs); learned if there are inputs and no B.
        initial_mean: Of the first state; by default zero, or learned if A or C is.
        initial_covariance: Of the first state.
        parts: A list of `Level`, `Trend` and `Seasonal`, which decide A, C and the form of Q.
        n_states: How many states, if A and C are to be learned.
        learn: Names of given matrices to learn too.
        method: "likelihood" (L-BFGS), "em", or "auto", which is EM if A or C is learned.
        max_iter: The most updates in a run.
        tol: A run ends when an update gains less than this, in nats a step.
        n_init: Runs from different starts, of which the best is kept.
        random_state: The seed of those starts.
    """

    transition: Any = None
    observation: Any = None
    transition_covariance: Any = None
    observation_covariance: Any = None
    _: KW_ONLY
    transition_inputs: Any = None
    observation_inputs: Any = None
    initial_mean: Any = None
    initial_covariance: Any = None
    parts: list[Part] | None = None
    n_states: int | None = None
    learn: tuple[str, ...] = ()
    method: str = "auto"
    max_iter: int = 500
    tol: float = 1e-6
    n_init: int = 2
    random_state: Any = 0

    def fit(self, y: Any, lengths: Any = None, *, inputs: Any = None) -> Self:
        """Fit to one sequence or several. NaN is missing."""
        em.check_settings(self.max_iter, self.tol, self.n_init)
        check_choice("method", self.method, ("auto", "likelihood", "em"))
        series = _series(y, lengths, inputs, None, self._seasonal)
        values = np.concatenate([each for each, _ in series])
        check_observed(values)
        count = 0 if inputs is None else series[0][1].shape[1]
        system, missing, tied = plan = system_settings.outline(self, values.shape[1], count)
        learn = system_settings.learned(plan, self.learn)
        scales = system_settings.scales(values, system)
        by_em = self.method == "em" or (self.method == "auto" and bool(DYNAMICS & {*learn}))
        if by_em and max(len(getattr(system, name)) for name in COVARIANCES) > 1:
            raise ValueError('EM needs constant noise covariances. Use method="likelihood".')
        most = max(int((~np.isnan(each)).sum()) for each, _ in series)
        if most <= system.diffuse.sum() or len(values) == len(series):
            raise ValueError(
                f"The longest sequence has {most} observations, which are too few to fit a model "
                f"with {system.diffuse.sum()} diffuse states. Give more steps or fewer states."
            )
        problem, random = Problem(series, learn, tied, scales), generator(self.random_state)
        runs = self.n_init if missing else 1
        starts = (system_settings.start(plan, problem, random, not run) for run in range(runs))
        self.system_, self.convergence_ = em.best_of(
            em.climb(problem.step, start, self.max_iter, self.tol, problem.size)
            if by_em
            else problem.search(start, self.max_iter, self.tol)
            for start in starts
        )
        for name in NAMES:
            value = getattr(self.system_, name)
            setattr(self, f"{name}_", value[0] if value.ndim == 3 and len(value) == 1 else value)
        self._keep_columns(y)
        return self

    def log_likelihood(self, y: Any, lengths: Any = None, *, inputs: Any = None) -> float:
        """The total in nats. An observation spent on the diffuse start adds no normal density."""
        system = self._system()
        self._check_columns(y)
        series = _series(y, lengths, inputs, system.columns, self._seasonal)
        return Problem(series, (), None, {}).log_likelihood(system)

    def filter(self, y: Any, *, inputs: Any = None) -> States:
        """Each step's state given the observations up to it."""
        return self._estimate(y, inputs, "filter")

    def smooth(self, y: Any, *, inputs: Any = None) -> States:
        """Each step's state given the whole sequence."""
        return self._estimate(y, inputs, "smooth")

    def decompose(self, y: Any, *, inputs: Any = None) -> States:
        """The smoothed share of each of `parts` in the signal, with one column for each."""
        _, loadings = assemble(self.parts)
        states = self.smooth(y, inputs=inputs)
        if np.isinf(states.covariances).any():
            raise ValueError("These observations cannot tell the parts apart. Give more steps.")
        covariances = loadings @ states.covariances @ loadings.T
        return States(states.means @ loadings.T, covariances, states.log_likelihood)

    def online(self, y: Any = None, *, inputs: Any = None) -> OnlineFilter:
        """A filter to update step by step, which has already seen `y`."""
        system = self._system()
        self._check_columns(y)
        check_dates(y, self._seasonal)
        if y is None:
            return OnlineFilter(system, system.initial_mean.copy(), system.initial_sources.copy())
        values = table(y, "The data", system.columns)
        mean, sources, total = kalman.last_state(system, *net(system, values, inputs))
        check_possible(total)
        return OnlineFilter(system, mean, sources, len(values), total)

    def forecast(
        self, y: Any, steps: int, *, inputs: Any = None, future_inputs: Any = None
    ) -> Predictive:
        """The next `steps` observations. The state's uncertainty is the epistemic part."""
        require_count("steps", steps)
        if (inputs is None) != (future_inputs is None):
            raise ValueError("Give `inputs` and `future_inputs` together.")
        return self.online(y, inputs=inputs).forecast(steps, future_inputs)

    def one_step_ahead(self, y: Any, start: int = 0, *, inputs: Any = None) -> Predictive:
        """Each observation of `y[start:]`, predicted from those before it."""
        require_count("start", start, least=0)
        self._check_columns(y)
        check_dates(y, self._seasonal)
        ((y, inputs),) = _series(table(y, "The data"), None, inputs)
        if start >= len(y):
            raise ValueError(f"start={start} leaves no steps to predict.")
        quick = from_filtered(self._system(), self.filter(y, inputs=inputs), start, inputs)
        if quick is not None:
            return quick
        before, after = (None, None) if inputs is None else (inputs[:start], inputs[start:])
        tracker = self.online(y[:start] if start else None, inputs=before)
        return tracker.one_step_ahead(y[start:], after)

    def sample(
        self, steps: int, random_state: Any = None, *, inputs: Any = None
    ) -> tuple[Array, Array]:
        """A new sequence and its states. Diffuse states start at `initial_mean`."""
        require_count("steps", steps)
        tracker, random = self.online(), generator(random_state)
        states, signal = tracker.simulate(1, steps, inputs, random)
        y = (signal + tracker.noise(1, steps, random))[0]
        return y[:, 0] if y.shape[1] == 1 else y, states[0]

    def _estimate(self, y: Any, inputs: Any, goal: str) -> States:
        system = self._system()
        self._check_columns(y)
        values = sequences(y, None, system.columns, self._seasonal).single(goal).values
        states = kalman.estimate(system, *net(system, values, inputs), goal)
        check_possible(states.log_likelihood)
        return states

    @property
    def _seasonal(self) -> bool:
        parts = self.parts if isinstance(self.parts, list | tuple) else ()
        return any(isinstance(part, Seasonal) for part in parts)

    def _system(self) -> System:
        if not hasattr(self, "system_"):
            system, missing, _ = system_settings.outline(self)
            if not missing:
                return system
            self._require_fit("system_", f", or give {' and '.join(missing)}")
        return self.system_


def _series(
    y: Any, lengths: Any, inputs: Any, columns: int | None = None, seasonal: bool = False
) -> list[tuple[Array, Any]]:
    values, bounds, _ = sequences(y, lengths, columns, seasonal)
    parts = np.split(values.astype(float, copy=False), bounds[1:-1])
    if inputs is None:
        return [(part, None) for part in parts]
    inputs = numbers(inputs, "inputs") if hasattr(inputs, "iloc") else inputs  # y's dates count
    inputs = table(sequences(inputs).values, "inputs", missing=False).astype(float)
    if len(inputs) != len(values):
        raise ValueError(f"inputs needs a row for each of {len(values)} steps, got {len(inputs)}.")
    return list(zip(parts, np.split(inputs, bounds[1:-1]), strict=True))
