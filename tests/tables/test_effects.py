import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dubito
from dubito.tables.examples import read_examples
from dubito.tables.frames import as_column, as_frame


def postcodes(rows, seed, spread=1.0):
    """Each of 500 postcodes shifts the mean, beside noise of 0.5."""
    effects, random = (
        spread * np.random.default_rng(9).normal(size=500),
        np.random.default_rng(seed),
    )
    code, x = random.integers(500, size=rows), random.normal(size=rows)
    mean = x + effects[code]
    return (
        pd.DataFrame({"x": x, "area": [f"P{c}" for c in code]}),
        mean + 0.5 * random.normal(size=rows),
        mean,
    )


def examples(x, y):
    return read_examples(as_frame(x), as_column(y), "regression", 0)


def test_pooled_values_still_inform_and_intervals_stay_honest(tmp_path):
    (x, y, _), (new, new_y, _) = postcodes(3000, 0), postcodes(2000, 1)
    dubito.save(dubito.BayesianRegressor(effort="quick").fit(x, y), tmp_path / "model")
    model = dubito.load(tmp_path / "model")
    p = model.predict_distribution(new)
    assert dubito.metrics.rmse(p, new_y) < 0.8  # pooling alone would leave 1.0
    assert 0.87 < dubito.metrics.coverage(p, new_y, 0.9) < 0.94
    assert p.unfamiliar.float().mean() < 0.08
    assert model.importance(new)[0].importance > 1
    assert abs(model.predict(new.assign(area="new")) - new["x"]).mean() < 0.5


@pytest.mark.parametrize(("rows", "surprise"), [(4000, True), (1000, False)])
def test_a_new_value_is_unfamiliar_where_training_had_few_lone_ones(rows, surprise):
    (x, y, _), (new, _, _) = postcodes(rows, 0), postcodes(300, 1)
    model = dubito.BayesianRegressor(effort="quick").fit(x, y)
    assert model.schema_.categorical[0].effects is not None
    assert model.predict_distribution(new).unfamiliar.float().mean() < 0.1
    assert model.predict_distribution(new.assign(area="new")).unfamiliar.all() == surprise


def test_classes():
    (x, y, _), (new, _, mean) = postcodes(3000, 0), postcodes(2000, 1)
    model = dubito.BayesianClassifier(effort="quick").fit(x, y > 0)
    assert abs(model.predict_proba(new)[:, 1] - stats.norm.cdf(mean / 0.5)).mean() < 0.17


def test_a_training_rows_effect_knows_nothing_of_its_own_noise():
    x, y, mean = postcodes(3000, 0, spread=0.5)
    read = examples(x, y)
    noise = pd.Series(y - mean, y)[read.y].to_numpy()
    assert abs(np.corrcoef(read.cells.numbers[:, 1], noise)[0, 1]) < 3 / 3000**0.5
    assert np.corrcoef(read.schema.read(x).numbers[:, 1], y - mean)[0, 1] > 3 / 3000**0.5


@pytest.mark.parametrize("seed", range(3))
def test_values_that_say_nothing_get_no_effects(seed):
    assert examples(*postcodes(3000, seed, spread=0)[:2]).schema.number_sources == ("x",)
