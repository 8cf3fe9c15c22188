"""Linear-chain conditional random fields (Lafferty, McCallum and Pereira 2001)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, final

import numpy as np
from scipy import sparse

from dubito.classical import crf_features, crf_loops, em, quasi_newton
from dubito.classical.arrays import Array, Scratch, check_shape
from dubito.classical.chains import Chain
from dubito.classical.crf_features import Tokens
from dubito.classical.estimator import Estimator
from dubito.core.errors import check_positive
from dubito.core.predictive import Predictive
from dubito.core.storage import saved

MOST_LABELS = 2000


@saved
@final
@dataclass(eq=False, repr=False)
class ChainCRF(Estimator):
    """Labels for sequences of tokens, fitted by L-BFGS under a normal prior on every weight.

    `x` is a list of sequences whose tokens are lists of feature names or dictionaries, or a list
    of matrices (tokens, features), or one matrix with `lengths`. A feature has a weight for each
    label that it was seen with, or with `all_pairs` for every label.

    >>> x = [[["the"], ["dog"]], [["a"], ["cat"]]]
    >>> ChainCRF().fit(x, [["D", "N"], ["D", "N"]]).predict([[["the"], ["emu"]]])
    [['D', 'N']]

    Args:
        prior_precision: Of every weight. It is twice CRFsuite's `c2`.
        all_pairs: Whether every feature has a weight for every label.
        max_iter: The most steps of L-BFGS.
        tol: The search ends when five steps gain less than this, in nats a token.
    """

    prior_precision: float = 1.0
    _: KW_ONLY
    all_pairs: bool = False
    max_iter: int = 500
    tol: float = 1e-5

    def fit(self, x: Any, y: Any, lengths: Any = None) -> Self:
        """Fit to sequences and their labels: a list for each sequence, or one flat array."""
        em.check_settings(self.max_iter, self.tol)
        check_positive("prior_precision", self.prior_precision or 0)
        data = crf_features.tokens(x, lengths)
        classes, truth = np.unique(crf_features.labels(y, data), return_inverse=True)
        if len(classes) > MOST_LABELS:
            raise ValueError(f"Found {len(classes)} labels, and the limit is {MOST_LABELS}.")
        steps, count = len(truth), len(classes)
        chosen = sparse.csr_array((np.ones(steps), truth, np.arange(steps + 1)), (steps, count))
        squares = (chosen.T.tocsr() @ data.matrix.power(2)).T.tocsr()  # (features, labels)
        pattern = sparse.csr_array(np.ones(squares.shape)) if self.all_pairs else squares
        field = _Field(
            data, pattern.indptr.astype(np.uint32), pattern.indices.astype(np.uint16), count
        )
        observed = field.observed(truth)

        def objective(weights: Array) -> tuple[float, Array]:
            totals, marginals, moves = field.chain(*field.split(weights)).smooth()
            slope = observed - self.prior_precision * weights
            value = weights @ (observed + slope) / 2 - totals.sum()
            return value, slope - field.totals(marginals, moves[0])

        # The curvature along a weight grows with its feature's count. Frequent features are also
        # nearly collinear, so scaling by the root of that does better than scaling in full.
        own = squares.toarray().ravel() if self.all_pairs else squares.data
        curvature = self.prior_precision + 0.05 * np.concatenate([own, observed[len(own) :]])
        weights, self.convergence_ = em.best_of(
            [quasi_newton.maximize(objective, curvature**-0.5, self.max_iter, self.tol, steps)]
        )
        self.classes_, self.features_ = classes, data.names
        self.offsets_, self.labels_ = pattern.indptr, pattern.indices
        self.weights_, self.transition_, self.start_, self.end_ = field.split(weights)
        return self

    @property
    def coef_(self) -> Any:
        """The sparse weights (features, labels). `features_` gives the row of each name."""
        self._require_fit("weights_")
        shape = (len(self.offsets_) - 1, len(self.classes_))
        return sparse.csr_array((self.weights_, self.labels_, self.offsets_), shape, copy=True)

    def predict(self, x: Any, lengths: Any = None) -> list[list[Any]]:
        """The most probable labels of each sequence. Unseen features are ignored."""
        field, chain = self._field(x, lengths)
        return field.data.split(self.classes_[chain.viterbi()[1]].tolist())

    def predict_proba(self, x: Any, lengths: Any = None) -> list[Array]:
        """Each sequence's marginals (tokens, labels), whose columns follow `classes_`."""
        field, chain = self._field(x, lengths)
        return field.data.split(chain.smooth().marginals)

    def predict_distribution(self, x: Any, lengths: Any = None) -> Predictive:
        """The marginals of all tokens end to end, as labels numbered by `classes_`."""
        marginals = np.concatenate(self.predict_proba(x, lengths))
        if marginals.shape[1] == 1:
            raise ValueError("The model knows only one label, so there is nothing to predict.")
        return Predictive.from_logits(np.log(marginals.clip(1e-300)))

    def log_likelihood(self, x: Any, y: Any, lengths: Any = None) -> float:
        """The total log probability of the labels given the features; -inf for an unseen label."""
        field, chain = self._field(x, lengths)
        flat = crf_features.labels(y, field.data)
        if not np.isin(flat, self.classes_).all():
            return -np.inf
        observed = field.observed(np.searchsorted(self.classes_, flat))
        weights = np.concatenate([self.weights_, self.transition_.ravel(), self.start_, self.end_])
        return float(weights @ observed - chain.totals().sum())

    def _check_fitted(self) -> None:
        count, features = len(self.classes_), len(self.offsets_) - 1
        if {self.offsets_.dtype.kind, self.labels_.dtype.kind} != {"i"}:
            raise ValueError("offsets_ and labels_ must be whole numbers.")
        self.coef_.check_format(full_check=True)
        check_shape(self.weights_, "weights_", (self.offsets_[-1],))
        check_shape(self.transition_, "transition_", (count, count))
        check_shape(self.start_, "start_", (count,))
        check_shape(self.end_, "end_", (count,))
        if not all(0 <= row < features for row in (self.features_ or {}).values()):
            raise ValueError(f"features_ must name rows from 0 to {features - 1}.")

    def _field(self, x: Any, lengths: Any) -> tuple["_Field", Chain]:
        self._require_fit("weights_")
        data, features = crf_features.tokens(x, lengths, self.features_), len(self.offsets_) - 1
        if (data.names is None) != (self.features_ is None) or data.shape[1] != features:
            fitted = f"{features} columns" if self.features_ is None else "named features"
            raise ValueError(f"The model was fitted on {fitted}. Give features of the same form.")
        # Views, since a copy of a large model would cost more than labelling one sentence.
        offsets, labels = (each.view(f"u{each.itemsize}") for each in (self.offsets_, self.labels_))
        field = _Field(data, offsets, labels, len(self.classes_))
        return field, field.chain(self.weights_, self.transition_, self.start_, self.end_)


@final
class _Field:
    """Some sequences, and the layout of the weights: features, transitions, starts and ends."""

    def __init__(self, data: Tokens, offsets: Array, labels: Array, count: int) -> None:
        self.data, self.offsets, self.labels, self.count = data, offsets, labels, count
        self.arrays, self.bounds = data.arrays, data.bounds
        self.rows = np.arange(self.bounds[-1])
        self.scratch = Scratch()
        self.table = self.scratch.array("table", len(self.rows), count)

    def split(self, weights: Array) -> tuple[Array, Array, Array, Array]:
        cuts = np.cumsum([len(self.labels), self.count**2, self.count])
        own, transition, start, end = np.split(weights, cuts)
        return own, transition.reshape(self.count, self.count), start, end

    def chain(self, own: Array, transition: Array, start: Array, end: Array) -> Chain:
        crf_loops.scores(self.arrays, self.offsets, self.labels, own, self.table)
        self.table[self.bounds[1:] - 1] += end
        return Chain(start, transition, self.table, self.rows, self.bounds, self.scratch)

    def totals(self, marginals: Array, moves: Array) -> Array:
        """How much of each weight the paths hold on average."""
        own = np.zeros(len(self.labels))
        crf_loops.gather(self.arrays, self.offsets, self.labels, marginals, own)
        ends = [marginals[self.bounds[:-1]].sum(0), marginals[self.bounds[1:] - 1].sum(0)]
        return np.concatenate([own, moves.ravel(), *ends])

    def observed(self, truth: Array) -> Array:
        """How much of each weight one path holds."""
        later = np.delete(self.rows, self.bounds[:-1])
        moves = np.bincount(truth[later - 1] * self.count + truth[later], minlength=self.count**2)
        return self.totals(np.eye(self.count)[truth], moves)
