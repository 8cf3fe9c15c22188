"""`dubito importance`: which columns matter to a model."""

from pathlib import Path

from dubito.cli.models import load_model
from dubito.cli.printing import say, say_json, say_table
from dubito.tables.frames import Frame
from dubito.tables.relevance import Importance, importances


def importance(model_file: Path, frame: Frame, level: float, as_json: bool) -> None:
    model = load_model(model_file, len(frame)).model_
    rows = importances(model, model.schema.read(frame), level)
    if as_json:
        say_json({"level": level, "columns": [row._asdict() for row in rows]})
        return
    say(f"How far predictions move when a column is shuffled, with a {100 * level:g}% interval:")
    say_table([Importance._fields, *rows])
