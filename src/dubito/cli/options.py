"""The options that several commands share, singly and in groups."""

import dataclasses
import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class Task(StrEnum):
    regression = "regression"
    classification = "classification"


class Effort(StrEnum):
    quick = "quick"
    default = "default"
    best = "best"


class Mark(StrEnum):
    point = "point"
    comma = "comma"


class DateOrder(StrEnum):
    day_first = "day-first"
    month_first = "month-first"


class Goal(StrEnum):
    max = "max"
    min = "min"
    learn = "learn"


def _check_level(level: float) -> float:
    if not 0 < level < 1:
        raise typer.BadParameter(f"it must lie between 0 and 1, such as 0.9; got {level:g}.")
    return level


def column(description: str) -> Any:
    return typer.Option(metavar="COLUMN", help=description)


def name(description: str) -> Any:
    return typer.Option(metavar="NAME", help=description)


ModelFile = Annotated[Path, typer.Argument(help="A file from `dubito fit` or `dubito.save`.")]
EffortChoice = Annotated[Effort, typer.Option(help="Trades time for quality.")]
Seed = Annotated[
    int, typer.Option(min=0, max=2**32 - 1, help="The same seed gives the same result.")
]
Level = Annotated[float, typer.Option(callback=_check_level, help="What intervals or sets cover.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@dataclasses.dataclass(frozen=True)
class Source:
    """A table's file, and how to read it."""

    table: Annotated[Path, typer.Argument(help="A CSV, TSV, gzip, Parquet or Excel file.")]
    encoding: Annotated[
        str,
        typer.Option(
            help="Of a text file: cp1252, utf-16, ... [default: UTF-8]", show_default=False
        ),
    ] = "utf-8-sig"
    sheet: Annotated[str | None, typer.Option(help="Of a workbook; else the largest.")] = None
    decimal: Annotated[
        Mark | None, typer.Option(help="The decimal mark, where 1,234 is ambiguous.")
    ] = None
    dates: Annotated[
        DateOrder | None, typer.Option(help="The order, where 01/02/2024 is ambiguous.")
    ] = None


@dataclasses.dataclass(frozen=True)
class Learning:
    """What to learn from a table, and how."""

    target: Annotated[list[str], column("What to predict. Repeat for several numbers.")]
    task: Annotated[Task | None, typer.Option(help="By default, from the target.")] = None
    ignore: Annotated[list[str] | None, column("Do not predict from this. Repeatable.")] = None
    effort: EffortChoice = Effort.default
    likelihood: Annotated[str | None, name("studentt, gaussian, poisson, ...")] = None
    weight: Annotated[str | None, column("How many rows each row counts as.")] = None
    group: Annotated[str | None, column("Rows that share this are held out together.")] = None
    time: Annotated[str | None, column("Hold out later rows, by these dates or numbers.")] = None
    seed: Seed = 0

    @property
    def settings(self) -> dict[str, Any]:
        """As an estimator takes them."""
        return {
            "effort": self.effort.value,
            "likelihood": self.likelihood,
            "random_state": self.seed,
        }


@dataclasses.dataclass(frozen=True)
class Listing:
    """Where rows of predictions go, and what they hold."""

    out: Annotated[
        Path | None, typer.Option(help="A .csv, .tsv, .gz or .parquet file; else standard output.")
    ] = None
    level: Level = 0.9
    keep: Annotated[list[str] | None, column("Copy this to the output. Repeatable.")] = None


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each group among a command's parameters, in its place."""
    own = inspect.signature(command).parameters
    groups = {
        n: p.annotation for n, p in own.items() if p.annotation in (Source, Learning, Listing)
    }
    fields = {
        n: inspect.signature(groups[n]).parameters if n in groups else {n: own[n]} for n in own
    }

    def run(**values: Any) -> None:
        parts = {n: group(**{f: values.pop(f) for f in fields[n]}) for n, group in groups.items()}
        command(**parts, **values)

    flat = [p.replace(kind=p.KEYWORD_ONLY) for each in fields.values() for p in each.values()]
    flat.sort(key=lambda p: p.name in ("encoding", "sheet", "decimal", "dates"))  # least used last
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {p.name: p.annotation for p in flat}
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return run
