"""`dubito suggest`: the candidates to measure next, with the reasons."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dubito.cli import printing
from dubito.cli.models import load_model
from dubito.cli.options import Listing
from dubito.cli.predicting import copied_columns, predicted_columns
from dubito.decisions import rank
from dubito.tables.cells import Lookup
from dubito.tables.fitted import FittedTable
from dubito.tables.frames import Frame, quote
from dubito.tables.writing import write_table


def suggest(
    model_file: Path,
    frame: Frame,
    listing: Listing,
    count: int,
    goal: Any,
    target: str | None,
    **options: Any,
) -> None:
    model, out = load_model(model_file, len(frame)), listing.out
    sought, kept = _sought(model, goal, target), frame.select(listing.keep or frame.names)
    if count > len(frame):
        printing.say(f"Note: there are only {printing.count(len(frame), 'candidate')}.", error=True)
    ranking = rank(model, frame, min(count, len(frame)), goal, target=sought, **options)
    columns = {
        "rank": np.arange(1, len(ranking.rows) + 1),
        "row": ranking.rows + 1,
        **predicted_columns(model, frame[ranking.rows], listing.level),
        "score": ranking.scores,
    }
    write_table([pa.table(copied_columns(kept[ranking.rows], columns) | columns)], out)
    if out:
        printing.say(f"Wrote {printing.count(len(ranking.rows), 'suggestion')} to {out}.")


def _sought(model: FittedTable, goal: str, target: str | None) -> Any:
    """The class or the target column that `--target` names."""
    labels = model.classes_ is not None
    known = list(model.target_names_) if model.classes_ is None else model.classes_.tolist()
    if target is None and (goal == "learn" or len(known) <= 1 + labels):
        if labels and goal != "learn":
            printing.say(f"Note: ranking by the probability of {known[-1]!r}.", error=True)
        return None
    found = Lookup(known, range(len(known))).find(target)
    if found < 0:
        seen = "" if target is None else f", not {target!r}"
        raise ValueError(
            f"Say which {'class' if labels else 'target'} to seek: --target must be one of "
            f"{quote(map(str, known))}{seen}. Or use --goal learn."
        )
    return known[found]
