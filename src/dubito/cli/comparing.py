"""`dubito compare`: methods side by side on one table."""

from collections.abc import Sequence

from dubito.cli.options import Learning
from dubito.cli.printing import say, say_json, say_table
from dubito.cli.training import divide
from dubito.tables import comparison
from dubito.tables.choices import LINEAR
from dubito.tables.frames import Frame


def compare(
    frame: Frame,
    learning: Learning,
    methods: Sequence[str],
    folds: int,
    level: float,
    as_json: bool,
) -> None:
    training = divide(frame, learning)
    if not as_json:
        training.introduce()
    results = comparison.compare(
        training.X,
        training.y,
        task=training.task,
        methods=list(dict.fromkeys([*methods, LINEAR])) if methods else comparison.USUAL_METHODS,
        folds=folds,
        level=level,
        **training.by_row,
        **learning.settings,
    )
    if as_json:
        say_json({"task": training.task, "folds": folds, "level": level, "methods": results})
        return
    say(f"Over {folds} folds, the best first:")
    say_table([list(results[0]), *(list(row.values()) for row in results)])
    say("A lower nll is better, and nll_error is its standard error. Seconds are for one fit.")
    say(f"Coverage should be near {level:g}{'' if training.task == 'regression' else ' or more'}.")
