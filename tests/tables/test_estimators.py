import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy import stats
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import dubito
from dubito import BayesianClassifier, BayesianRegressor, metrics
from dubito.tables.chains import choose_mix
from dubito.tables.choices import METHOD_NAMES
from dubito.tables.comparison import compare
from dubito.tables.recipe import Recipe


def houses(rows, seed=0):
    """A frame with text, gaps, an identifier and a constant; prices; and their true means."""
    random = np.random.default_rng(seed)
    area, district = random.uniform(40, 200, rows), random.choice(["north", "south", "east"], rows)
    mean = 1e6 + 2000 * area + 80_000 * (district == "north")
    frame = pd.DataFrame(
        {
            "id": np.arange(rows) + 1,
            "area": area,
            "district": district,
            "noise": np.where(random.random(rows) < 0.1, np.nan, random.normal(size=rows)),
            "country": 1.0,
        }
    )
    return frame, mean + 20_000 * random.normal(size=rows), mean


X, Y, _ = houses(400)
NEW, NEW_Y, TRUTH = houses(2000, seed=1)
BEST_NLL = stats.norm(scale=20_000).entropy()


def quick(kind=BayesianRegressor, **settings):
    return kind(effort="quick", **settings)


@pytest.fixture(scope="module")
def regressor():
    return BayesianRegressor().fit(X, Y)


@pytest.fixture(scope="module")
def classifier():
    return quick(BayesianClassifier).fit(X, np.where(Y > 1.25e6, "dear", "cheap"))


@parametrize_with_checks([quick(), quick(BayesianClassifier)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_pipelines_and_cross_validation():
    pipeline = make_pipeline(StandardScaler(), quick())
    assert cross_val_score(pipeline, X[["area"]], Y, cv=2).min() > 0.75


def test_the_default_comes_close_to_the_true_distribution(regressor):
    p = regressor.predict_distribution(NEW)
    assert metrics.nll(p, NEW_Y) < BEST_NLL + 0.08
    assert 0.86 < metrics.coverage(p, NEW_Y, 0.9) < 0.95
    assert np.mean(abs(p.mean.numpy() - TRUTH) < 2 * p.epistemic.sqrt().numpy()) > 0.85
    assert regressor.schema_.dropped == {"id": "identifier", "country": "constant"}


def test_every_kind_of_frame_and_any_column_order_predict_alike(regressor):
    rows = NEW[:50]
    expected = regressor.predict(rows)
    for other in (pl.from_pandas(rows), pa.table(rows), rows.iloc[:, ::-1].assign(extra=1)):
        np.testing.assert_array_equal(regressor.predict(other), expected)
    np.testing.assert_array_equal(regressor.predict(rows.assign(country=1e20)), expected)
    np.testing.assert_allclose(regressor.predict(rows[:1]), expected[:1], rtol=1e-12)
    with pytest.raises(ValueError, match="no column 'area'"):
        regressor.predict(rows.drop(columns="area"))


def test_strange_rows_are_flagged_and_stay_on_the_targets_scale(regressor):
    assert regressor.unfamiliar(NEW).mean() < 0.05 + 3 * (0.05 / 400) ** 0.5
    for strange in ({"area": 1e30}, {"area": np.nan}, {"district": "west"}):
        rows = NEW[:20].assign(**strange)
        assert regressor.unfamiliar(rows).all()
        assert (abs(regressor.predict(rows) - Y.mean()) < 10 * Y.std()).all()
    far, near = (regressor.predict_distribution(NEW.assign(area=a)).epistemic for a in (600, 100))
    assert far.mean() > 10 * near.mean()


def test_a_wild_value_is_flagged_among_many_ordinary_ones():
    x = np.random.default_rng(0).normal(size=(300, 40))
    model = quick().fit(x[:200], x[:200, 0])
    assert model.unfamiliar(x[200:]).mean() < 0.15
    assert model.unfamiliar(x[200:] + 20 * np.eye(40)[5]).all()


def test_the_seed_decides_and_cores_and_row_order_do_not():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    expected = quick(random_state=1, n_jobs=1).fit(X, Y).predict(NEW)
    backwards = quick(random_state=1, n_jobs=2).fit(X[::-1], Y[::-1]).predict(NEW)
    np.testing.assert_array_equal(backwards, expected)
    assert (quick(random_state=2).fit(X, Y).predict(NEW) != expected).any()
    assert torch.equal(state, torch.get_rng_state())
    assert threads == torch.get_num_threads()


def test_saving_and_pickling_keep_everything(regressor, classifier, tmp_path):
    for model in (regressor, classifier):
        dubito.save(model, tmp_path / "model.safetensors")
        for twin in (
            dubito.load(tmp_path / "model.safetensors"),
            pickle.loads(pickle.dumps(model)),
        ):
            assert twin.get_params() == model.get_params()
            np.testing.assert_array_equal(twin.predict(NEW), model.predict(NEW))
            np.testing.assert_array_equal(twin.unfamiliar(NEW), model.unfamiliar(NEW))
    np.testing.assert_array_equal(twin.predict_set(NEW, 0.98), model.predict_set(NEW, 0.98))


def test_probabilities_and_sets(classifier):
    labels = classifier.encode_labels(np.where(NEW_Y > 1.25e6, "dear", "cheap"))
    truth = stats.norm(TRUTH, 20_000).sf(1.25e6)
    assert classifier.classes_.tolist() == ["cheap", "dear"]
    assert abs(classifier.predict_proba(NEW)[:, 1] - truth).mean() < 0.04
    assert classifier.predict_proba(NEW).min() >= 0.99 / (4 * 401)  # 400 rows rule nothing out
    # 80 held-out rows leave a standard deviation of 0.024 in the coverage.
    assert classifier.predict_set(NEW, 0.95)[np.arange(2000), labels].mean() > 0.95 - 0.05


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-30), (1e15, 1.0), (0, 1e100)])
def test_targets_of_any_scale(offset, unit):
    lower, upper = quick().fit(X, offset + unit * Y).predict_interval(NEW)
    y = offset + unit * NEW_Y
    assert 0.85 < np.mean((lower <= y) & (y <= upper)) < 0.97


def test_integer_targets_do_not_collapse_the_noise():
    p = quick().fit(X, np.round(Y / 2e5).astype(int)).predict_distribution(NEW)
    assert p.aleatoric.min() >= 1 / 12


@pytest.mark.parametrize(("rows", "columns"), [(20, 3), (40, 2000)])
def test_tiny_and_very_wide_tables_get_sane_wide_intervals(rows, columns):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows + 300, columns))
    y = x[:, 0] + random.normal(size=len(x))
    lower, upper = quick().fit(x[:rows], y[:rows]).predict_interval(x[rows:])
    assert np.mean((lower <= y[rows:]) & (y[rows:] <= upper)) > 0.75
    assert np.median(upper - lower) < 6 * y.std()


def test_large_tables_take_minibatches():
    x, y, _ = houses(6000)
    chosen, sampler = [], Recipe.sampler

    def spy(self, *arguments):
        chosen.append(sampler(self, *arguments))
        return chosen[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recipe, "sampler", spy)
        p = quick().fit(x, y).predict_distribution(NEW)
    assert any(isinstance(each, dubito.methods.SGHMC) for each in chosen)
    assert metrics.nll(p, NEW_Y) < BEST_NLL + 0.08


def test_weights_pull_the_fit_and_survey_weights_claim_no_extra_certainty():
    shifted = Y + 2e5 * (np.arange(400) % 2)
    weights = np.where(np.arange(400) % 2, 3.7, 5000.1)
    p = quick().fit(X, shifted, sample_weight=weights).predict_distribution(NEW)
    assert metrics.nll(p, NEW_Y) < BEST_NLL + 0.15
    with pytest.raises(ValueError, match="zero or more"):
        quick().fit(X, Y, sample_weight=-weights)


def curve(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 5))
    return x, x[:, 0] + np.sin(2 * x[:, 1]) + 0.5 * random.normal(size=rows)


@pytest.mark.parametrize("most", [5, 5000])
def test_whole_weights_do_not_shrink_the_intervals(most):
    weights = np.r_[1, np.random.default_rng(0).integers(1, most + 1, 149)]
    new, new_y = curve(1000, 1)
    p = quick().fit(*curve(150, 0), sample_weight=weights).predict_distribution(new)
    assert 0.83 < metrics.coverage(p, new_y, 0.9) < 0.97


def test_a_table_pasted_three_times_is_the_table_once():
    x, y = curve(100, 0)
    thrice = quick().fit(np.tile(x, (3, 1)), np.tile(y, 3))
    np.testing.assert_array_equal(thrice.predict(x), quick().fit(x, y).predict(x))


def test_rows_that_repeat_by_chance_all_count():
    x = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    model = quick(BayesianClassifier).fit(x, [0, 1, 1, 0], sample_weight=[10, 60, 60, 60])
    assert (model.predict_proba(x)[range(4), [0, 1, 1, 0]] > 0.95).all()


def test_one_much_repeated_row_does_not_drown_the_others():
    (x, y), (new, new_y) = curve(300, 0), curve(1000, 1)
    x[:120], y[:120] = 0, 0
    assert metrics.rmse(quick().fit(x, y).predict_distribution(new), new_y) < 0.75


def test_weights_do_not_hide_identifiers():
    model = quick().fit(X[:60], Y[:60], sample_weight=2 + np.arange(60) % 3)
    assert model.schema_.dropped["id"] == "identifier"


@pytest.mark.parametrize("offset", [0, 10])
def test_one_wild_target_does_not_spoil_the_fit(offset):
    (x, y), (new, new_y) = curve(150, 0), curve(1000, 1)
    y[3] = 99999
    assert metrics.rmse(quick().fit(x, y + offset).predict_distribution(new), new_y + offset) < 0.75


def test_targets_that_share_their_noise_do_not_count_twice():
    (x, y), (new, new_y) = curve(150, 0), curve(1000, 1)
    p = quick().fit(x, np.c_[y, 2 * y]).predict_distribution(new)
    assert 0.83 < metrics.coverage(p, np.c_[new_y, 2 * new_y], 0.9) < 0.98


def test_a_few_groups_never_narrow_the_intervals():
    x, y = curve(150, 0)
    p = quick().fit(x, y, groups=np.arange(150) // 5).predict_distribution(x)
    for level in 0.5, 0.8, 0.9:
        (lower, upper), own = p.interval(level), p.quantile([(1 - level) / 2, (1 + level) / 2])
        assert (lower <= own[0]).all()
        assert (upper >= own[1]).all()


def test_the_linear_baseline_is_a_line():
    x, y = curve(150, 0)
    model = quick(method="linear").fit(x, 3 * x[:, 0] + 0.01 * y)
    np.testing.assert_allclose(model.predict(3 * x), 9 * x[:, 0], atol=0.3)


def test_times_can_be_dates_as_text():
    days = pd.date_range("2020-01-01", periods=60)
    as_text, as_dates = (
        quick().fit(X[:60], Y[:60], times=times).predict_interval(X[:5])
        for times in (days.strftime("%d %b %Y"), days)
    )
    np.testing.assert_array_equal(as_text, as_dates)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y[:30], {}, "400 rows and y has 30"),
        (np.arange(400) == 0, {}, "single value"),
        (Y, {"groups": np.arange(400) % 3}, "Use 3 folds"),
        (Y, {"groups": np.arange(400) % 2}, "Give more groups"),
    ],
)
def test_comparison_refuses_what_it_cannot_fold(y, options, message):
    with pytest.raises(ValueError, match=message):
        compare(X, y, methods=["linear"], effort="quick", **options)


def test_several_targets_and_rows_without_one():
    both = pd.DataFrame({"price": Y, "tax": Y / 1e4})
    both.loc[:9, "tax"] = np.nan
    model = quick().fit(X, both)
    lower, upper = model.predict_interval(NEW)
    truth = np.c_[NEW_Y, NEW_Y / 1e4]
    assert (model.target_names_, model.left_out_) == (("price", "tax"), 10)
    assert (((lower <= truth) & (truth <= upper)).mean(0) > 0.85).all()


@pytest.mark.parametrize("level", [2, 5000])
def test_counts(level):
    random = np.random.default_rng(0)
    rate, new_rate = (level * np.exp(frame["area"].to_numpy() / 200) for frame in (X, NEW))
    p = quick(likelihood="poisson").fit(X, random.poisson(rate)).predict_distribution(NEW)
    y = random.poisson(new_rate)
    assert metrics.nll(p, y) < 0.15 - stats.poisson(new_rate).logpmf(y).mean()
    assert (p.interval(0.9)[0] % 1 == 0).all()


def test_intervals_hold_for_new_groups():
    def clinics(count, seed):
        random = np.random.default_rng(seed)
        traits, effects = random.normal(size=(count, 3)), random.normal(size=count)
        groups = np.arange(count).repeat(8)
        return traits[groups], effects[groups] + 0.1 * random.normal(size=len(groups)), groups

    (x, y, groups), (new, new_y, _) = clinics(100, 0), clinics(300, 1)
    p = quick().fit(x, y, groups=groups).predict_distribution(new)
    assert metrics.coverage(p, new_y, 0.9) > 0.75  # from 20 held-out groups


def test_importance_finds_what_matters(regressor):
    area, district, noise = regressor.importance(NEW)
    assert (area.column, district.column, noise.column) == ("area", "district", "noise")
    assert area.importance == pytest.approx(2000 * 2**0.5 * NEW["area"].std(), rel=0.12)
    assert noise.upper < district.lower < district.importance < district.upper < area.lower


def test_a_column_that_gives_the_target_away_is_named(regressor):
    assert regressor.leaks_ == ()
    assert quick().fit(X.assign(tax=Y / 7), Y).leaks_ == ("tax",)
    total = quick().fit(X.assign(kind=["total"] + ["flat"] * 399), np.r_[Y.sum(), Y[1:]])
    assert total.leaks_ == ()  # though that one row holds nearly all of the variance
    dear = Y > 1.25e6
    assert quick(BayesianClassifier).fit(X.assign(band=np.where(dear, "a", "b")), dear).leaks_ == (
        "band",
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[] if n in ("linear", "laplace", "gp") else [pytest.mark.slow])
        for n in METHOD_NAMES
    ],
)
def test_every_method_by_name(name, tmp_path):
    model = quick(method=name).fit(X, Y)
    dubito.save(model, tmp_path / "model.safetensors")
    p = dubito.load(tmp_path / "model.safetensors").predict_distribution(NEW)
    assert metrics.nll(p, NEW_Y) < BEST_NLL + 0.4
    assert p.unfamiliar.float().mean() < 0.1


def test_method_and_likelihood_as_instances(tmp_path):
    method, likelihood = dubito.methods.Ensemble(epochs=100), dubito.likelihoods.Gaussian(std=2e4)
    dubito.save(quick(method=method, likelihood=likelihood).fit(X, Y), tmp_path / "model")
    model = dubito.load(tmp_path / "model")
    assert model.method == method
    np.testing.assert_allclose(model.predict_distribution(NEW).aleatoric, 4e8, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"effort": "most"}, Y, "effort must be one of"),
        ({"method": "magic"}, Y, "'ensemble'"),
        ({"likelihood": "categorical"}, Y, "not for numbers"),
        ({"likelihood": "quantiles"}, Y, "needs a density"),
        ({"random_state": "a"}, Y, "random_state must be"),
        ({"n_jobs": 0}, Y, "n_jobs must be"),
        ({}, None, "y is None"),
        ({}, Y[:10], "400 rows and y has 10"),
        ({}, Y * np.nan, "is empty"),
        ({}, Y * np.inf, "infinit"),
        ({}, Y * 0, "only one value"),
    ],
)
def test_bad_input_is_named(settings, y, message):
    with pytest.raises(ValueError, match=message):
        BayesianRegressor(**settings).fit(X, y)


def test_chains_are_swapped_only_for_a_clear_gain():
    scores = torch.zeros(3, 100)
    assert choose_mix(scores - 0.01 * torch.arange(3)[:, None], None, 2.0) == [0, 1, 2]
    assert choose_mix(scores - torch.tensor([[1], [0], [1]]), None, 2.0) == [1, 1, 1]


@pytest.mark.parametrize("split", [{}, {"groups": np.arange(400) // 4}, {"times": np.arange(400)}])
def test_comparison_ranks_a_network_above_a_line_on_a_curve(split):
    x = X[["area"]]
    y = np.sin(x["area"] / 20) + 0.1 * np.random.default_rng(0).normal(size=400)
    first, second = compare(x, y, methods=["linear", "default"], folds=2, effort="quick", **split)
    assert (first["method"], second["method"]) == ("default", "linear")
    assert first["rmse"] < 0.15 < second["rmse"]
    assert first["coverage"] > 0.8


@pytest.mark.slow
def test_minibatch_chains_stay_cool_among_many_useless_columns():
    random = np.random.default_rng(0)
    x = random.normal(size=(62_000, 50))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.3 * random.normal(size=len(x))
    p = quick().fit(x[2000:], y[2000:]).predict_distribution(x[:2000])
    assert metrics.rmse(p, y[:2000]) < 0.35
