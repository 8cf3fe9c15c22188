"""Hidden Markov models, fitted by Baum-Welch (Rabiner 1989)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Self, final

import numpy as np
import torch

from dubito.classical import chain_loops, em
from dubito.classical.arrays import Array, log, probabilities
from dubito.classical.chains import Chain, check_possible, markov_paths
from dubito.classical.emissions import (
    CategoricalEmission,
    Emission,
    Observations,
    PoissonEmission,
    check_observed,
    log_dirichlet,
)
from dubito.classical.estimator import Estimator, generator
from dubito.classical.forecasts import StatesForecast
from dubito.classical.gaussians import GaussianEmission
from dubito.classical.sequences import Sequences, sequences
from dubito.core.errors import check_choice, check_nonnegative, require_count
from dubito.core.predictive import Predictive
from dubito.core.storage import saved

_EMISSIONS: dict[str, Callable[[], Emission]] = {
    "gaussian": GaussianEmission,
    "categorical": CategoricalEmission,
    "poisson": PoissonEmission,
}


class _Parameters(NamedTuple):
    initial: Any
    transition: Any
    emission: Emission

    @property
    def complete(self) -> bool:
        return self.initial is not None and self.transition is not None and self.emission.complete

    def checked(self, states: int) -> "_Parameters":
        initial, transition, emission = self
        if initial is not None:
            initial = probabilities(initial, "initial", (states,))
        if transition is not None:
            transition = probabilities(transition, "transition", (states, states))
        return _Parameters(initial, transition, emission.checked(states))

    def log_prior(self, pseudocount: float) -> float:
        chain = log_dirichlet(self.initial, pseudocount) + log_dirichlet(
            self.transition, pseudocount
        )
        return chain + self.emission.log_prior(pseudocount)

    def chain(self, data: Observations, bounds: Array) -> Chain:
        table = self.emission.log_likelihoods(data)
        return Chain(
            log(self.initial), log(self.transition), table, data.rows, bounds, data.scratch
        )


@saved
@final
@dataclass(eq=False, repr=False)
class HiddenMarkovModel(Estimator):
    """A chain of `n_states` hidden states, each with its own distribution of observations.

    Data are one array (steps,) or (steps, columns), which `lengths` may cut into sequences, or a
    list of arrays. NaN is missing. Parameters given here are where `fit` starts, and their zeros
    stay zero. With all of them given the model needs no fit:

    >>> coin = CategoricalEmission(probs=[[0.9, 0.1], [0.2, 0.8]])
    >>> model = HiddenMarkovModel(2, coin, initial=[0.5, 0.5], transition=[[0.9, 0.1], [0.1, 0.9]])
    >>> model.predict([0, 0, 0, 1, 1, 1])
    array([0, 0, 0, 1, 1, 1])

    Args:
        n_states: How many hidden states.
        emission: "gaussian", "categorical", "poisson", or an `Emission` with its own settings.
        initial: The first step's probabilities, (states,).
        transition: The probabilities (states, states) of a move from each row's state.
        pseudocount: Added to the counts of starts, transitions and symbols, which leaves room for
            those that training never saw.
        max_iter: The most updates in a run.
        tol: A run ends when an update gains less than this, in nats a step.
        n_init: Runs from different starts, of which the best is kept.
        random_state: The seed of those starts.
    """

    n_states: int = 2
    emission: str | Emission = "gaussian"
    _: KW_ONLY
    initial: Any = None
    transition: Any = None
    pseudocount: float = 0.0
    max_iter: int = 500
    tol: float = 1e-6
    n_init: int = 5
    random_state: Any = 0

    def fit(self, x: Any, lengths: Any = None) -> Self:
        """Fit to one sequence or several, by Baum-Welch."""
        em.check_settings(self.max_iter, self.tol, self.n_init)
        check_nonnegative("pseudocount", self.pseudocount)
        given, prior = self._given(), float(self.pseudocount)
        values, bounds, _ = sequences(x, lengths, given.emission.columns)
        data = given.emission.observe(values)
        check_observed(values)

        def step(now: _Parameters) -> tuple[float, Callable[[], _Parameters]]:
            totals, finish = now.chain(data, bounds).begin()

            def update() -> _Parameters:
                _, marginals, moves = finish()
                weights = marginals
                if data.shared:
                    weights = np.zeros((len(data.values), self.n_states))
                    chain_loops.collect(marginals, data.rows, weights)
                initial, transition = chain_loops.reestimate_chain(
                    marginals, bounds, moves, prior, now.initial, now.transition
                )
                return _Parameters(
                    initial, transition, now.emission.maximized(data, weights, prior)
                )

            return math.fsum(totals.tolist()) + (now.log_prior(prior) if prior else 0.0), update

        starts = self._starts(given, data)
        runs = (em.climb(step, start, self.max_iter, self.tol, len(values)) for start in starts)
        self.parameters_, self.convergence_ = em.best_of(runs)
        self._keep_columns(x)
        return self

    @property
    def initial_(self) -> Array:
        """The first step's probabilities, (states,)."""
        return self._parameters().initial

    @property
    def transition_(self) -> Array:
        """The probabilities (states, states) of a move from each row's state."""
        return self._parameters().transition

    @property
    def emission_(self) -> Any:
        """The `Emission`, with its fitted parameters."""
        return self._parameters().emission

    def log_likelihood(self, x: Any, lengths: Any = None) -> float:
        """The total over all sequences, in nats; -inf if one is impossible."""
        return float(self._chain(x, lengths)[0].totals().sum())

    def filter(self, x: Any, lengths: Any = None) -> Any:
        """(steps, states) probabilities given the observations up to each step."""
        chain, data = self._chain(x, lengths)
        totals, filtered = chain.filter()
        check_possible(totals)
        return data.split(filtered)

    def smooth(self, x: Any, lengths: Any = None) -> Any:
        """(steps, states) probabilities given the whole sequence."""
        chain, data = self._chain(x, lengths)
        totals, marginals, _ = chain.smooth()
        check_possible(totals)
        return data.split(marginals)

    predict_proba = smooth

    def viterbi(self, x: Any, lengths: Any = None) -> tuple[Any, float]:
        """The most probable path of states, and the log of its joint probability with the data."""
        chain, data = self._chain(x, lengths)
        totals, path = chain.viterbi()
        check_possible(totals)
        return data.split(path), float(totals.sum())

    def predict(self, x: Any, lengths: Any = None) -> Any:
        """The most probable path of states."""
        return self.viterbi(x, lengths)[0]

    def sample(self, steps: int, random_state: Any = None) -> tuple[Array, Array]:
        """A new sequence, (steps,) or (steps, columns), and its states."""
        require_count("steps", steps)
        (initial, transition, emission), random = self._parameters(), generator(random_state)
        states = markov_paths(initial, transition, (1, steps), random)[0]
        values = emission.sample(states, random)
        return values[:, 0] if emission.columns == 1 else values, states

    def sample_states(self, x: Any, n: int, random_state: Any = None) -> Array:
        """(n, steps) paths from the posterior of one sequence."""
        require_count("n", n)
        chain, data = self._chain(x, None)
        data.single("sample_states")
        return chain.sample(n, generator(random_state))

    def forecast(self, x: Any, steps: int) -> Predictive:
        """The next `steps` observations after one sequence. Samples are whole paths."""
        require_count("steps", steps)
        _, transition, emission = self._parameters()
        weights = np.empty((steps, len(transition)))
        weights[0] = self._ahead(x, "forecast")[-1]
        for step in range(1, steps):
            weights[step] = weights[step - 1] @ transition

        def paths(n: int, random: np.random.Generator) -> Array:
            return markov_paths(weights[0], transition, (n, steps), random)

        return Predictive([StatesForecast(torch.from_numpy(weights), emission, paths)])

    def one_step_ahead(self, x: Any, start: int = 0) -> Predictive:
        """Each observation of `x[start:]`, predicted from those before it."""
        require_count("start", start, least=0)
        weights = self._ahead(x, "one_step_ahead")[start:-1]
        if not len(weights):
            raise ValueError(f"start={start} leaves no steps to predict.")

        def states(n: int, random: np.random.Generator) -> Array:
            return (weights.cumsum(1)[:, :-1] <= random.random((n, len(weights), 1))).sum(-1)

        emission = self._parameters().emission
        return Predictive([StatesForecast(torch.from_numpy(weights), emission, states)])

    def _ahead(self, x: Any, purpose: str) -> Array:
        """(steps + 1, states) probabilities given the observations before each step."""
        initial, transition, _ = self._parameters()
        self._check_columns(x)
        return np.vstack([initial, self.filter(sequences(x).single(purpose).values) @ transition])

    def _chain(self, x: Any, lengths: Any) -> tuple[Chain, Sequences]:
        parameters = self._parameters()
        self._check_columns(x)
        data = sequences(x, lengths, parameters.emission.columns)
        return parameters.chain(parameters.emission.observe(data.values), data.bounds), data

    def _parameters(self) -> _Parameters:
        if not hasattr(self, "parameters_") and (given := self._given()).complete:
            return given
        self._require_fit("parameters_", ", or give `initial`, `transition` and a full emission")
        return _Parameters(*self.parameters_)

    def _given(self) -> _Parameters:
        require_count("n_states", self.n_states)
        emission = self.emission
        if not isinstance(emission, Emission):
            check_choice("emission, unless it is an Emission,", emission, tuple(_EMISSIONS))
            emission = _EMISSIONS[emission]()
        return _Parameters(self.initial, self.transition, emission).checked(self.n_states)

    def _check_fitted(self) -> None:
        self._parameters().checked(len(self.initial_))

    def _starts(self, given: _Parameters, data: Observations) -> Iterator[_Parameters]:
        if given.complete:
            yield given._replace(emission=given.emission.admissible(data))
            return
        states, random = self.n_states, generator(self.random_state)
        for _ in range(self.n_init):
            stay = random.uniform(0, 0.9)
            drawn = stay * np.eye(states) + (1 - stay) * random.dirichlet([5] * states, states)
            emission = given.emission
            yield _Parameters(
                np.full(states, 1 / states) if given.initial is None else given.initial,
                drawn if given.transition is None else given.transition,
                emission.admissible(data)
                if emission.complete
                else emission.start(data, states, random),
            )
