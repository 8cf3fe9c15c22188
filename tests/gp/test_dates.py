import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import dubito
from dubito import gp
from dubito.gp import kernels

DATES = pd.Series(pd.date_range("2020-01-01", periods=30), name="date")
DAYS = 18262.0 + np.arange(30)
Y = np.sin(DAYS / 3)
FORMS = {
    "series": lambda dates: dates,
    "index": pd.DatetimeIndex,
    "frame": lambda dates: dates.to_frame(),
    "zoned": lambda dates: dates.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    "numpy": lambda dates: dates.to_numpy().astype("datetime64[D]"),
    "polars": lambda dates: pl.DataFrame({"date": dates.to_numpy().astype("datetime64[D]")}),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_dates_are_days_since_1970(form, tmp_path):
    expected = gp.fit(DAYS[:20], Y[:20]).update((DAYS[20:25], Y[20:25])).predict(DAYS[25:])
    dubito.save(gp.fit(form(DATES[:20]), Y[:20]), tmp_path / "process")
    posterior = dubito.load(tmp_path / "process").update((form(DATES[20:25]), Y[20:25]))
    torch.testing.assert_close(posterior.predict(form(DATES[25:])).mean, expected.mean)


def test_dates_beside_numbers_and_a_missing_date():
    frame = pd.DataFrame({"price": Y, "date": DATES})
    kernel = kernels.Matern([1.0, 5.0], 1.0)
    torch.testing.assert_close(kernel(frame), kernel(np.c_[Y, DAYS]))
    with pytest.raises(ValueError, match="NaN in row 3"):
        gp.fit(frame.assign(date=DATES.mask(DATES.index == 3)), Y)
