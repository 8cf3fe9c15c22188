import numpy as np

import dubito
from dubito.tables.thresholds import class_knots


def test_knots_lie_on_both_sides_of_each_change():
    x = np.r_[np.arange(100.0), np.nan]
    y = ((x >= 30) & (x < 90)).astype(int)
    assert class_knots(x[:, None], y, None)[0].tolist() == [0, 29, 30, 89, 90, 99]


def test_weights_count_as_repeated_rows():
    random = np.random.default_rng(0)
    x, counts = random.normal(size=(200, 3)), random.integers(1, 4, 200)
    y = np.digitize(x[:, 0] + random.normal(size=200), [-1, 1])
    repeated = class_knots(x.repeat(counts, 0), y.repeat(counts), None)
    for found, expected in zip(class_knots(x, y, counts.astype(float)), repeated, strict=True):
        np.testing.assert_array_equal(found, expected)
    assert len(repeated[0])


def test_noise_is_seldom_cut():
    random = np.random.default_rng(0)
    knots = class_knots(random.normal(size=(500, 200)), random.integers(2, size=500), None)
    assert np.mean([len(each) > 0 for each in knots]) < 0.1


def test_a_narrow_band_between_two_quantiles_is_found():
    random = np.random.default_rng(0)
    x = random.uniform(size=(3500, 3))
    y = (abs(x[:, 0] - 0.56) < 0.015) | (x[:, 1] > 0.7)
    model = dubito.BayesianClassifier(effort="quick").fit(x[:1500], y[:1500])
    band = (abs(x[1500:, 0] - 0.56) < 0.012) & (x[1500:, 1] < 0.7)
    assert model.predict(x[1500:][band]).mean() > 0.8
