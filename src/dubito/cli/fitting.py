"""`dubito fit`: fit a model, save it, and say how the table was read."""

from pathlib import Path

from dubito.cli.models import save_model
from dubito.cli.options import Learning
from dubito.cli.printing import say, say_names
from dubito.cli.training import divide
from dubito.tables.columns import Schema
from dubito.tables.fitted import FittedTable
from dubito.tables.frames import Frame
from dubito.tables.kinds import CategoryColumn, DroppedColumn


def fit(frame: Frame, learning: Learning, method: str | None, out: Path) -> None:
    training = divide(frame, learning)
    training.introduce()
    settings = learning.settings | {"method": method}
    model = FittedTable.fit(training.X, training.y, training.task, settings, **training.by_row)
    save_model(model, out)
    _say_columns(model.model_.schema, training.set_aside)
    for name in model.leaks_:
        say(
            f"Warning: {name!r} all but equals the target. If it will not be known when you "
            "predict, fit again with --ignore for it."
        )
    say(f"Saved the model to {out}.")


def _say_columns(schema: Schema, set_aside: dict[str, str]) -> None:
    """One line for each way of reading, with the columns that were read so."""
    read: dict[str, list[str]] = {}
    for column in schema.columns:
        if isinstance(column, CategoryColumn) and not column.open_ended:
            pooled = f" + {len(column.rare):,} rare" if column.rare else ""
            read.setdefault("categories", []).append(
                f"{column.name} ({len(column.values)}{pooled})"
            )
        elif not isinstance(column, DroppedColumn):
            read.setdefault(column.describe(), []).append(column.name)
    dropped: dict[str, list[str]] = {}
    for name, reason in (schema.dropped | set_aside).items():
        dropped.setdefault(reason, []).append(name)
    for title, kinds in ("Columns read as", read), ("Columns dropped", dropped):
        if kinds:
            say(f"{title}:")
        for kind, names in kinds.items():
            say_names(kind, names)
