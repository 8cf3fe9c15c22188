"""Dates as inputs."""

from typing import Any

import numpy as np

_DAY = np.timedelta64(1, "D")


def in_days(x: Any) -> Any:
    """An array, series, index or frame with its dates as days since 1970, in UTC. Anything that
    holds no dates is given back as it is.

    >>> in_days(np.array(["1970-01-03T12"], "datetime64[h]"))
    array([2.5])
    """
    if isinstance(x, np.ndarray):
        return (x - np.datetime64(0, "D")) / _DAY if x.dtype.kind == "M" else x
    if hasattr(x, "detach") or not hasattr(x, "shape"):
        return x
    if hasattr(x, "iloc") and all(getattr(kind, "kind", "") != "M" for kind in np.ravel(x.dtypes)):
        return x  # at once, and whatever pandas allows its columns to be called

    import narwhals as nw

    native = x.to_series() if nw.dependencies.is_pandas_index(x) else x
    table = nw.from_native(native, pass_through=True, allow_series=True)
    frame = table.alias("input").to_frame() if isinstance(table, nw.Series) else table
    if not isinstance(frame, nw.DataFrame):
        return x
    dates = [name for name, kind in frame.schema.items() if kind in (nw.Date, nw.Datetime)]
    days = [frame.get_column(name).dt.timestamp("us") / 86_400e6 for name in dates]
    return frame.with_columns(days).to_native() if dates else x
