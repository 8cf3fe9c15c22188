"""Latent Dirichlet allocation (Blei, Ng and Jordan 2003), by variational inference."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, final

import numpy as np
from scipy import sparse
from scipy.special import digamma, gammaln
from sklearn.base import TransformerMixin

from dubito.classical import em, topic_loops
from dubito.classical.arrays import Array, Scratch, numbers
from dubito.classical.chains import scaled_rows
from dubito.classical.estimator import Estimator, generator
from dubito.core.errors import (
    check_choice,
    check_count,
    check_nonnegative,
    check_positive,
    check_share,
    require_count,
)
from dubito.core.storage import saved

_SWEEPS, _SMOOTHING = 40, 0.1
_State = tuple[Array, Any]  # the topics' Dirichlets (words, topics), and a method's own memory


@saved
@final
@dataclass(eq=False, repr=False)
class TopicModel(TransformerMixin, Estimator):
    """Topics of a matrix of counts (documents, words), sparse or dense.

    `components_` (topics, words) holds each topic's Dirichlet posterior, and `topics_` its mean.
    `method="stochastic"` and `partial_fit` follow Hoffman, Blei and Bach (2010): update t moves
    a share (learning_offset + t) ** -learning_decay of the way to its batch's estimate.

    Args:
        n_topics: How many topics.
        document_prior: The Dirichlet prior over a document's topics; by default 1 / n_topics.
        word_prior: The Dirichlet prior over a topic's words; by default 1 / n_topics.
        method: "batch" or "stochastic".
        batch_size: Documents in a stochastic update.
        learning_offset: A larger one makes the first updates smaller.
        learning_decay: From 0 to 1: how quickly the updates shrink.
        max_iter: The most passes over the documents in a run.
        tol: A run ends when a pass gains less than this, in nats a word.
        n_init: Runs from different starts, of which the best is kept.
        random_state: The seed of those starts.
    """

    n_topics: int = 10
    _: KW_ONLY
    document_prior: float | None = None
    word_prior: float | None = None
    method: str = "batch"
    batch_size: int = 128
    learning_offset: float = 10.0
    learning_decay: float = 0.7
    max_iter: int = 200
    tol: float = 1e-3
    n_init: int = 1
    random_state: Any = 0

    def fit(self, x: Any, y: None = None) -> Self:
        """Fit to counts (documents, words). `y` is ignored."""
        self._check_settings()
        counts, random = _counts(x), generator(self.random_state)
        if not (size := counts.data.sum()):
            raise ValueError("Every document is empty, so there is nothing to fit.")
        documents, word_prior = counts.shape[0], self._priors()[1]

        def batch(state: _State) -> tuple[float, Callable[[], _State]]:
            topics, gammas = state
            logs = _expected_logs(topics)
            bound, gammas, expected = self._expect(counts, logs, gammas, learn=True)
            bound -= _divergence(topics, logs, word_prior)
            return bound, lambda: (word_prior + expected, gammas)

        def epoch(state: _State) -> tuple[float, Callable[[], _State]]:
            """Its objective is the sum of each batch's bound, just before that batch's update."""
            (topics, updates), bound = state, 0.0
            order = random.permutation(documents)
            for rows in np.array_split(order, math.ceil(documents / self.batch_size)):
                updates += 1
                topics, part = self._update(topics, counts[rows], documents, updates)
                bound += part
            bound -= _divergence(topics, _expected_logs(topics), word_prior)
            return bound, lambda: (topics, updates)

        exact = self.method == "batch"
        starts = (self._warm_start(counts, random) for _ in range(self.n_init))
        (topics, memory), self.convergence_ = em.best_of(
            em.climb(batch, (start, None), self.max_iter, self.tol, size)
            if exact
            else em.climb(epoch, (start, 0), self.max_iter, self.tol, size, monotone=False)
            for start in starts
        )
        self.components_, self.n_documents_ = topics.T, documents
        # Streaming after a batch fit carries on as if it had made one pass in batches.
        self.n_updates_ = math.ceil(documents / self.batch_size) if exact else int(memory or 0)
        self._keep_columns(x)
        return self

    def partial_fit(self, x: Any, y: None = None, *, total_documents: int | None = None) -> Self:
        """Learn from more documents of a stream, which holds `total_documents` in all. By default
        that is the number seen so far."""
        self._check_settings()
        check_count("total_documents", total_documents)
        if hasattr(self, "components_"):
            self._check_columns(x)
            counts = _counts(x, self.components_.shape[1])
            topics, updates, seen = self.components_.T, self.n_updates_, self.n_documents_
        else:
            counts = _counts(x)
            self._keep_columns(x)
            topics, updates, seen = self._start(counts, generator(self.random_state)), 0, 0
        seen += counts.shape[0]
        for start in range(0, counts.shape[0], self.batch_size):
            updates += 1
            batch = counts[start : start + self.batch_size]
            topics, _ = self._update(topics, batch, total_documents or seen, updates)
        self.components_, self.n_updates_, self.n_documents_ = topics.T, updates, seen
        return self

    @property
    def topics_(self) -> Array:
        """(topics, words) probabilities."""
        self._require_fit("components_")
        return self.components_ / self.components_.sum(1, keepdims=True)

    def transform(self, x: Any) -> Array:
        """(documents, topics) expected shares. An empty document gets the prior's."""
        gammas = self._infer(x)[1]
        return gammas / gammas.sum(1, keepdims=True)

    def log_likelihood(self, x: Any) -> float:
        """A lower bound on the log probability of the documents' words, given `topics_`."""
        return self._infer(x)[0]

    def perplexity(self, x: Any) -> float:
        """exp(-log_likelihood / words): an upper bound, which suits held-out documents."""
        if not (size := _counts(x).data.sum()):
            raise ValueError("Every document is empty, so there is no perplexity.")
        return math.exp(-self.log_likelihood(x) / size)

    def top_words(self, vocabulary: Any, count: int = 10) -> list[list[Any]]:
        """Each topic's most probable words."""
        require_count("count", count)
        topics, words = self.topics_, list(vocabulary)
        if len(words) != topics.shape[1]:
            raise ValueError(f"The vocabulary has {len(words)} words, not {topics.shape[1]}.")
        return [[words[i] for i in np.argsort(-topic)[:count]] for topic in topics]

    def _check_settings(self) -> None:
        em.check_settings(self.max_iter, self.tol, self.n_init)
        require_count("n_topics", self.n_topics)
        require_count("batch_size", self.batch_size)
        check_choice("method", self.method, ("batch", "stochastic"))
        check_positive("document_prior", self.document_prior)
        check_positive("word_prior", self.word_prior)
        check_nonnegative("learning_offset", self.learning_offset)
        check_share("learning_decay", self.learning_decay)

    def _priors(self) -> tuple[float, float]:
        default = 1 / self.n_topics
        return float(self.document_prior or default), float(self.word_prior or default)

    def _start(self, counts: Any, random: np.random.Generator) -> Array:
        return random.gamma(100, 0.01, (counts.shape[1], self.n_topics))

    def _warm_start(self, counts: Any, random: np.random.Generator) -> Array:
        """Cheap passes of smoothed EM (Asuncion et al. 2009) on some documents. Variational updates
        from a random start shut most words out of most topics within a pass or two, for good."""
        documents, most = counts.shape[0], max(5000, 50 * self.n_topics)
        if documents > most:
            counts = counts[random.choice(documents, most, replace=False)]
        arrays, smoothing = _arrays(counts), max(self._priors()[1], _SMOOTHING)
        topics = self._start(counts, random)
        gammas = random.exponential(size=(counts.shape[0], self.n_topics))
        for _ in range(_SWEEPS):
            probs, topics = topics / topics.sum(0), np.full(topics.shape, smoothing)
            topic_loops.sweep(*arrays, probs, self._priors()[0], gammas, topics)
        return self._priors()[1] + (topics - smoothing) * (documents / counts.shape[0])

    def _infer(self, x: Any) -> tuple[float, Array, Array]:
        topics = self.topics_
        self._check_columns(x)
        return self._expect(_counts(x, topics.shape[1]), np.log(topics.T), None, learn=False)

    def _expect(
        self, counts: Any, logs: Array, gammas: Array | None, learn: bool
    ) -> tuple[float, Array, Array]:
        """The documents' bound and Dirichlets, and the expected counts (words, topics)."""
        odds, peaks = scaled_rows(np.ascontiguousarray(logs), Scratch())
        statistics = np.zeros((len(odds) if learn else 0, odds.shape[1]))
        warm = gammas is not None
        gammas = np.empty((counts.shape[0], odds.shape[1])) if gammas is None else gammas
        arrays = _arrays(counts)
        bound = topic_loops.expect(*arrays, odds, self._priors()[0], gammas, warm, statistics)
        statistics *= odds[: len(statistics)]
        return float(bound + counts.data @ peaks[counts.indices]), gammas, statistics

    def _update(self, topics: Array, batch: Any, documents: int, count: int) -> tuple[Array, float]:
        """One stochastic step. Only the words in the batch need their expectations."""
        words, renumbered = np.unique(batch.indices, return_inverse=True)
        batch = sparse.csr_array(
            (batch.data, renumbered, batch.indptr), (batch.shape[0], len(words))
        )
        logs = digamma(topics[words]) - digamma(topics.sum(0))
        bound, _, expected = self._expect(batch, logs, None, learn=True)
        rate = (self.learning_offset + count) ** -self.learning_decay
        topics = (1 - rate) * topics
        topics += rate * self._priors()[1]
        topics[words] += rate * documents / batch.shape[0] * expected
        return topics, bound


def _arrays(counts: Any) -> tuple[Array, Array, Array]:
    return counts.indptr.astype(np.int64), counts.indices.astype(np.int64), counts.data


def _expected_logs(topics: Array) -> Array:
    return digamma(topics) - digamma(topics.sum(0))


def _divergence(topics: Array, logs: Array, prior: float) -> float:
    """KL from the topics' Dirichlets to their prior. Entries at the prior add nothing."""
    used = topics != prior
    moved = topics[used]
    entries = (moved - prior) @ logs[used] - (gammaln(moved) - gammaln(prior)).sum()
    return entries + (gammaln(topics.sum(0)) - gammaln(len(topics) * prior)).sum()


def _counts(x: Any, words: int | None = None) -> Any:
    x = x if sparse.issparse(x) else numbers(x, "The counts")
    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(f"The counts must be a matrix (documents, words), got shape {x.shape}.")
    if words not in (None, x.shape[1]):
        raise ValueError(
            f"The counts have {x.shape[1]} words, but the model has {words}. Count new documents "
            "with the vocabulary that was fitted."
        )
    counts = sparse.csr_array(x, dtype=float, copy=True)
    counts.eliminate_zeros()
    if (bad := ~((counts.data > 0) & (counts.data < 1e100))).any():
        raise ValueError(f"Counts must be finite and not negative; found {counts.data[bad][0]}.")
    return counts
