import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn.decomposition import LatentDirichletAllocation

from dubito.classical import TopicModel, topic_loops

TOPICS = np.kron(np.eye(3), np.full(8, 1 / 8))


def corpus(documents, seed=0):
    random = np.random.default_rng(seed)
    return sparse.csr_array(random.multinomial(40, random.dirichlet([0.3] * 3, documents) @ TOPICS))


def distance(model):
    return abs(model.topics_[:, None] - TOPICS).sum(2).min(0).max() / 2


def test_digamma():
    x = np.geomspace(1e-6, 1e6, 40)
    assert_allclose([topic_loops._digamma(each) for each in x], special.digamma(x), rtol=1e-12)


def test_batch_inference_never_falls_and_agrees_with_scikit_learn():
    x = corpus(200)
    model = TopicModel(3, tol=1e-8).fit(x)
    assert model.convergence_.converged
    assert distance(model) < 0.08
    peer = LatentDirichletAllocation(3, max_iter=1).fit(x)
    peer.components_ = model.components_
    totals = model.components_.sum(1, keepdims=True)
    peer.exp_dirichlet_component_ = np.exp(
        special.digamma(peer.components_) - special.digamma(totals)
    )
    assert_allclose(model.convergence_.objective, peer.score(x), rtol=1e-6)
    # The peer weighs words by exp E log of the topics, and not by their means.
    assert_allclose(model.transform(x), peer.transform(x), atol=5e-3)


def test_one_topic_is_a_dirichlet_multinomial():
    x = corpus(10)
    model, counts = TopicModel(1, word_prior=0.5).fit(x), x.sum(0)
    assert_allclose(model.components_[0], counts + 0.5)
    evidence = (special.gammaln(counts + 0.5) - special.gammaln(0.5)).sum()
    evidence += special.gammaln(12) - special.gammaln(412)
    assert_allclose(model.convergence_.objective, evidence)
    assert_allclose(model.perplexity(x), np.exp(-counts @ np.log(model.topics_[0]) / 400))


def test_the_bound_lies_just_under_the_enumerated_likelihood():
    model, words, exact = TopicModel(3).fit(corpus(100)), [0, 1, 9, 2], 0.0
    for topics in itertools.product(range(3), repeat=4):
        shares = special.poch(1 / 3, np.bincount(topics, minlength=3)).prod() / special.poch(1, 4)
        exact += shares * model.topics_[topics, words].prod()
    assert 0 < np.log(exact) - model.log_likelihood([np.bincount(words, minlength=24)]) < 0.3


def test_stochastic_and_streaming_fits_find_the_topics():
    held_out = corpus(100, seed=99)
    best = TopicModel(3).fit(corpus(600)).perplexity(held_out)
    stream = TopicModel(3, batch_size=25)
    for seed in range(30):
        stream.partial_fit(corpus(50, seed))
    for model in (TopicModel(3, method="stochastic", batch_size=25).fit(corpus(600)), stream):
        assert distance(model) < 0.1
        assert model.perplexity(held_out) < 1.02 * best


@pytest.mark.parametrize("settings", [{}, {"method": "stochastic", "batch_size": 1, "tol": 0.1}])
@pytest.mark.parametrize("prior", [None, 1e-4])
def test_empty_documents_and_unseen_words(settings, prior):
    x = np.pad(corpus(20).toarray(), ((1, 1), (0, 1)))
    model = TopicModel(3, document_prior=prior, word_prior=prior, **settings).fit(x)
    assert model.convergence_.converged
    assert_allclose(model.transform(x[:1]), 1 / 3)
    assert_allclose(model.log_likelihood(x[:1]), 0, atol=1e-10)
    assert np.isfinite(model.perplexity(np.eye(25)[-1:]))
    assert len(model.top_words(range(25), 4)[0]) == 4


@pytest.mark.parametrize(
    ("x", "message"),
    [([[1, -1]], "negative"), ([[np.nan]], "nan"), ([[0, 0]], "empty"), ([1, 2], "matrix")],
)
def test_bad_input(x, message):
    with pytest.raises(ValueError, match=message):
        TopicModel().fit(x)


def test_another_vocabulary_is_refused():
    with pytest.raises(ValueError, match="3 words, but the model has 24"):
        TopicModel(2).fit(corpus(5)).transform([[1, 2, 3]])


def test_a_frame_with_its_words_in_another_order_is_refused():
    frame = pd.DataFrame([[3, 0, 1], [0, 2, 5]], columns=["a", "b", "c"])
    model = TopicModel(2).fit(frame)
    for use in (model.transform, model.partial_fit):
        with pytest.raises(ValueError, match="has the columns"):
            use(frame[["c", "b", "a"]])
