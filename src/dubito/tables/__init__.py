"""Tables: reading, encoding and the estimators. Names are imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dubito.tables.columns import Schema as Schema
    from dubito.tables.comparison import compare as compare
    from dubito.tables.frames import as_frame as as_frame
    from dubito.tables.reading import read_table as read_table

_HOMES = {
    "Schema": "columns",
    "as_frame": "frames",
    "compare": "comparison",
    "read_table": "reading",
}
__all__ = ["Schema", "as_frame", "compare", "read_table"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dubito.tables' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dubito.tables.{_HOMES[name]}"), name)
