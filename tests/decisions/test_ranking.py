import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy import integrate, stats
from torch.utils.data import DataLoader

import dubito
from dubito import gp, likelihoods, methods
from dubito.decisions import rank, suggest
from dubito.decisions.acquisition import log_expected_improvement
from dubito.nn import MLP

KERNEL, NOISE = gp.kernels.SquaredExponential(0.7, 1.0), 0.1
X = torch.tensor([0.0, 0.6, 3.0, 3.4, 7.0], dtype=torch.float64)
GRID = torch.linspace(-1, 8, 91, dtype=torch.float64)
RULES = [
    ("max", "confidence_bound"),
    ("min", "expected_improvement"),
    ("max", "thompson"),
    ("learn", "bald"),
    ("learn", "variance"),
]


def process(y):
    settings = {"likelihood": likelihoods.Gaussian(NOISE), "method": gp.Exact(optimize=False)}
    return gp.fit(X, y, kernel=KERNEL, mean=0.0, **settings)


@pytest.fixture(scope="module")
def posterior():
    return process(X.sin())


def covariance(points):
    cross = KERNEL(points, X)
    return KERNEL(points) - cross @ torch.linalg.solve(KERNEL(X) + NOISE**2 * torch.eye(5), cross.T)


@pytest.mark.parametrize("z", [3.0, 0.0, -1.5, -12.0, -300.0, -3e4])
def test_log_expected_improvement_matches_quadrature(z):
    unit = max(1.0, -z)  # E max(0, z + Z) = φ(z) ∫ t exp(z t - t² / 2) dt
    area = integrate.quad(lambda t: t * np.exp(z * t / unit - (t / unit) ** 2 / 2), 0, 60)[0]
    expected = np.log(2 * area / unit**2) + stats.norm.logpdf(z)
    actual = log_expected_improvement(torch.tensor(2 * z).double(), torch.tensor(2.0))
    assert float(actual) == pytest.approx(expected, abs=1e-5)


def test_a_lone_choice_has_the_best_score(posterior):
    p = posterior.predict(GRID)
    mean, std = p.mean, p.epistemic.sqrt()
    z = (mean - 1.1) / std
    improvement = std.numpy() * (stats.norm.pdf(z) + z.numpy() * stats.norm.cdf(z))
    assert suggest(posterior, GRID) == [int((mean + 2 * std).argmax())]
    assert suggest(posterior, GRID, goal="min", exploration=0) == [int(mean.argmin())]
    assert suggest(posterior, GRID, best=1.1) == [int(improvement.argmax())]
    assert suggest(posterior, GRID, goal="learn") == [int(std.argmax())]


def test_a_batch_to_learn_from_has_nearly_the_greedy_optimums_information(posterior):
    whole = covariance(GRID) / NOISE**2 + torch.eye(len(GRID))

    def information(rows):
        return float(whole[rows][:, rows].logdet()) / 2

    greedy = []
    for _ in range(5):
        others = set(range(len(GRID))) - set(greedy)
        greedy.append(max(others, key=lambda row: information([*greedy, row])))
    ranking = rank(posterior, GRID, 5, "learn")
    assert information(ranking.rows) > 0.97 * information(greedy)
    assert ranking.scores.sum() == pytest.approx(information(ranking.rows), rel=0.05)
    assert information(whole.diagonal().topk(5).indices) < 0.7 * information(greedy)


def test_improvements_add_up_to_that_of_the_batch(posterior):
    ranking = rank(posterior, GRID, 3, best=0.8)
    points = GRID[ranking.rows]
    joint = stats.multivariate_normal(posterior.predict(points).mean, covariance(points), seed=0)
    expected = (joint.rvs(50_000).max(1) - 0.8).clip(0).mean()
    assert np.exp(ranking.scores).sum() == pytest.approx(expected, rel=0.1)  # from 64 fantasies


def test_thompson_picks_a_row_as_often_as_it_is_best(posterior):
    points = torch.tensor([1.5, 7.0], dtype=torch.float64)
    mean, spread = posterior.predict(points).mean, covariance(points)
    chance = stats.norm.cdf((mean[0] - mean[1]) / (spread.trace() - 2 * spread[0, 1]).sqrt())
    picks = [suggest(posterior, points, acquisition="thompson", seed=s)[0] for s in range(60)]
    assert picks.count(0) / 60 == pytest.approx(chance, abs=3.5 * 0.5 / 60**0.5)


@pytest.mark.parametrize(("goal", "acquisition"), RULES)
def test_a_batch_is_not_copies_of_one_idea(posterior, goal, acquisition):
    ideas = torch.tensor([-1, 1.5, 2.2, 4.5, 5.5, 8.0], dtype=torch.float64)
    pool = ideas.repeat(700) + 1e-5 * torch.rand(4200, generator=torch.Generator().manual_seed(0))
    rows = suggest(posterior, pool, 5, goal, acquisition=acquisition)
    assert len(set(rows % 6)) == 5


@pytest.mark.parametrize("acquisition", ["confidence_bound", "expected_improvement"])
def test_the_least_is_the_most_of_the_negative(posterior, acquisition):
    low = rank(posterior, GRID, 1, "min", acquisition=acquisition)
    high = rank(process(-X.sin()), GRID, 1, "max", acquisition=acquisition)
    assert (low.rows, low.scores) == (high.rows, pytest.approx(high.scores))


def test_pending_rows_count_as_chosen(posterior):
    rows = suggest(posterior, GRID, 4, "learn")
    assert suggest(posterior, GRID, 2, "learn", pending=rows[:2]).tolist() == rows[2:].tolist()


def test_a_whole_pool_can_be_ranked(posterior):
    state = torch.get_rng_state()
    assert sorted(suggest(posterior, torch.linspace(0, 1, 300), 300)) == list(range(300))
    assert torch.equal(state, torch.get_rng_state())


@pytest.fixture(scope="module")
def classifier():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(260, 2, generator=generator)
    y = (x[:, 0] > 0.5).long() + (x[:, 0] > -0.5).long()
    method = methods.Laplace(start=methods.MAP(epochs=150))
    fitted = dubito.fit(MLP([2, 8, 3]), (x[:60], y[:60]), likelihoods.Categorical(), method)
    return fitted, x[60:], y[60:]


def test_labels_from_tensors_loaders_and_a_calibrated_posterior(classifier):
    fitted, x, y = classifier
    rows = suggest(fitted, x, 6, "learn")
    p = fitted.predict(x)
    *_, second, first = p.probs.sort().values.T
    assert rows[0] == (p.epistemic / (first - second + 0.02) ** 2).argmax()
    assert suggest(fitted, DataLoader(list(x), 64), 6, "learn").tolist() == rows.tolist()
    assert (y[suggest(dubito.calibrate(fitted, (x, y)), x, 5, target=2, exploration=0)] == 2).all()
    with pytest.raises(ValueError, match="3 classes"):
        suggest(fitted, x, 2, "max")
    with pytest.raises(ValueError, match="shuffle=False"):
        suggest(fitted, DataLoader(list(x), 64, shuffle=True), 2, "learn")


def test_a_point_estimate_can_seek_but_not_learn():
    x = torch.linspace(-1, 1, 30)[:, None]
    fitted = dubito.fit(MLP([1, 1]), (x, x), likelihoods.Gaussian(0.1), methods.MAP(epochs=100))
    assert suggest(fitted, x, 3).tolist() == [29, 28, 27]
    assert suggest(fitted, x, 3, "min", best=0.0)[0] == 0
    with pytest.raises(ValueError, match="no epistemic uncertainty"):
        suggest(fitted, x, 3, "learn")


def test_an_estimator_takes_any_table():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.uniform(size=80), "b": random.choice(["u", "v"], 80)})
    frame.index += 1000
    y = frame.a + (frame.b == "v") + 0.02 * random.normal(size=80)
    model = dubito.BayesianRegressor(method="linear").fit(frame, y)
    rows = suggest(model, frame, 4)
    assert (y.iloc[rows] > y.quantile(0.8)).all()
    columns = frame.to_dict("list")
    for table in (pl.DataFrame(columns), pa.table(columns), columns, frame.to_dict("records")):
        assert suggest(model, table, 4).tolist() == rows.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "at least 1"),
        ({"count": 92}, "only 91"),
        ({"goal": "most"}, "goal must be"),
        ({"goal": "learn", "acquisition": "thompson"}, "'bald'"),
        ({"best": float("nan")}, "best must be"),
        ({"best": 1.0, "acquisition": "thompson"}, "for expected improvement"),
        ({"target": 1}, "from 0 to 0"),
        ({"pending": [91]}, "pending must be"),
        ({"candidates": torch.empty(0)}, "no candidates"),
        ({"candidates": torch.tensor([0, torch.nan])}, "NaN in row 1"),
    ],
)
def test_bad_input_is_refused(posterior, options, message):
    with pytest.raises(ValueError, match=message):
        suggest(posterior, **{"candidates": GRID} | options)


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_frame_of_candidates_must_have_the_fitted_columns_in_order(calibrated):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["heat", "time"])
    y = np.sin(frame["heat"].to_numpy())
    posterior = gp.fit(frame[:20], y[:20], method=gp.Exact(optimize=False))
    if calibrated:
        posterior = dubito.calibrate(posterior, (frame[20:], y[20:]))
    assert suggest(posterior, frame, 3).tolist() == suggest(posterior, frame.values, 3).tolist()
    with pytest.raises(ValueError, match="in that order"):
        rank(posterior, frame[["time", "heat"]], 3)


def test_classes_are_learned_where_doubt_could_change_the_answer(posterior):
    x = torch.linspace(-3, 3, 24)
    labels = gp.fit(x, x > 0.4)
    candidates = torch.linspace(-3, 3, 61)
    p, ranking = labels.predict(candidates), rank(labels, candidates, goal="learn")
    assert ranking.acquisition == "margin"
    assert ranking.rows == [int((p.probs[:, 1] - 0.5).abs().argmin())]
    assert suggest(labels, candidates, 1, "learn", acquisition="bald") == [
        int(p.epistemic.argmax())
    ]
    with pytest.raises(ValueError, match="is for classes"):
        suggest(posterior, GRID, 1, "learn", acquisition="margin")
    with pytest.raises(ValueError, match="count must be a whole number of at least 1, got None"):
        suggest(posterior, GRID, None)
