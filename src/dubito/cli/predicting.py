"""`dubito predict`: a row of predictions for each row of a table."""

from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from dubito.cli.models import load_model
from dubito.cli.options import Listing
from dubito.cli.printing import count, say
from dubito.core.predictive import Predictive
from dubito.core.progress import progress_bar
from dubito.tables.fitted import FittedTable
from dubito.tables.frames import Frame
from dubito.tables.writing import write_table

_BLOCK_CELLS = 2_000_000


def predict(model_file: Path, frame: Frame, listing: Listing) -> None:
    model, out = load_model(model_file, len(frame)), listing.out
    schema, kept = model.model_.schema, frame.select(listing.keep or ())
    width = len(schema.columns) + (0 if model.classes_ is None else len(model.classes_))
    size = min(50_000, _BLOCK_CELLS // width)
    parts = [slice(start, start + size) for start in range(0, len(frame), size)]
    for part in parts[1:]:  # a bad cell is found before any row is written
        schema.read(frame[part])

    def blocks() -> Iterator[pa.Table]:
        with progress_bar("Predicting", len(parts), None if out else False) as advance:
            for part in parts:
                columns = predicted_columns(model, frame[part], listing.level)
                yield pa.table(copied_columns(kept[part], columns) | columns)
                advance(1)

    write_table(blocks(), out)
    if out:
        say(f"Wrote {count(len(frame), 'prediction')} to {out}.")


def predicted_columns(model: FittedTable, frame: Frame, level: float) -> dict[str, np.ndarray]:
    predictive = model.predict_distribution(frame)
    if model.classes_ is not None:
        return _class_columns(predictive, model.classes_, level)
    columns = _number_columns(predictive, model.target_names_, level)
    return columns | {"unfamiliar": predictive.unfamiliar.numpy()}


def copied_columns(kept: Frame, taken: Container[str]) -> dict[str, pa.ChunkedArray]:
    return {
        f"input {name}" if name in taken else name: kept.column(index)
        for index, name in enumerate(kept.names)
    }


def _number_columns(
    predictive: Predictive, targets: Sequence[str], level: float
) -> dict[str, np.ndarray]:
    lower, upper = predictive.interval(level)
    columns = {
        "prediction": predictive.mean,
        "std": predictive.std,
        "lower": lower,
        "upper": upper,
        "epistemic_std": predictive.epistemic.sqrt(),
        "aleatoric_std": predictive.aleatoric.sqrt(),
    }
    prefixes = [f"{target}_" for target in targets] if len(targets) > 1 else [""]
    return {
        prefix + name: values.numpy().reshape(len(values), -1)[:, index]
        for index, prefix in enumerate(prefixes)
        for name, values in columns.items()
    }


def _class_columns(
    predictive: Predictive, classes: np.ndarray, level: float
) -> dict[str, np.ndarray]:
    probabilities = predictive.probs.numpy()
    labels = classes.astype(str)
    masks = predictive.prediction_set(level).contiguous().numpy()
    _, first, which = np.unique(masks.view(f"V{len(labels)}"), True, True)  # few sets differ
    sets = ["|".join(labels[mask]) for mask in masks[first]]
    return {
        "prediction": classes[probabilities.argmax(1)],
        "probability": probabilities.max(1),
        "set": np.array(sets, dtype=object)[which.ravel()],
        "epistemic": predictive.epistemic.numpy(),
        "aleatoric": predictive.aleatoric.numpy(),
        "unfamiliar": predictive.unfamiliar.numpy(),
        **{f"p_{label}": probabilities[:, index] for index, label in enumerate(classes)},
    }
