"""The commands. Each reads its table first, so that a bad one is refused before PyTorch loads."""

from pathlib import Path
from typing import Annotated

import typer

import dubito
from dubito.cli import options
from dubito.cli.files import check_listing, check_output, read
from dubito.cli.options import Learning, Listing, ModelFile, Source, grouped

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dubito {dubito.__version__}")
        raise typer.Exit


@app.callback()
def introduce(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Predictions from a table, with honest uncertainty. Start with `dubito demo`."""


@app.command()
@grouped
def fit(
    source: Source,
    learning: Learning,
    out: Annotated[
        Path | None, typer.Option(help="The model file; by default TABLE's name + .safetensors.")
    ] = None,
    method: Annotated[str | None, options.name("linear, ensemble, laplace, ...")] = None,
) -> None:
    """Fit a Bayesian neural network to a table, and save it."""
    out = out or Path(f"{Path(source.table.name.removesuffix('.gz')).stem}.safetensors")
    check_output(out, source.table)
    frame = read(source, needed=learning.target)

    from dubito.cli import fitting

    fitting.fit(frame, learning, method, out)


@app.command()
@grouped
def predict(model: ModelFile, source: Source, listing: Listing) -> None:
    """Write a prediction and its uncertainty for each row."""
    check_listing(listing.out, model, source.table)
    frame = read(source, verbatim=listing.keep or ())

    from dubito.cli import predicting

    predicting.predict(model, frame, listing)


@app.command()
@grouped
def evaluate(
    model: ModelFile,
    source: Source,
    target: Annotated[
        list[str] | None, options.column("The true values, if not named as in training.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Also write an HTML page that explains the result.")
    ] = None,
    level: options.Level = 0.9,
    json: options.Json = False,
) -> None:
    """Score a model on rows whose true values are known."""
    if report:
        check_output(report, model, source.table)
    frame = read(source, needed=target or ())

    from dubito.cli import evaluating

    evaluating.evaluate(model, frame, target or (), level, json, report)


@app.command()
@grouped
def importance(
    model: ModelFile, source: Source, level: options.Level = 0.9, json: options.Json = False
) -> None:
    """Say how much each column matters, and how sure that is."""
    frame = read(source)

    from dubito.cli import explaining

    explaining.importance(model, frame, level, json)


@app.command()
@grouped
def compare(
    source: Source,
    learning: Learning,
    method: Annotated[
        list[str] | None, options.name("Compare these with the linear baseline. Repeatable.")
    ] = None,
    folds: Annotated[int, typer.Option(min=2, help="How often to fit each method.")] = 5,
    level: options.Level = 0.9,
    json: options.Json = False,
) -> None:
    """Cross-validate several methods on a table, side by side."""
    frame = read(source, needed=learning.target)

    from dubito.cli import comparing

    comparing.compare(frame, learning, method or (), folds, level, json)


@app.command()
@grouped
def suggest(
    model: ModelFile,
    source: Source,
    listing: Listing,
    count: Annotated[int, typer.Option(min=1, help="How many candidates to list.")] = 10,
    goal: Annotated[
        options.Goal, typer.Option(help="Find the highest or lowest values, or learn the most.")
    ] = options.Goal.max,
    target: Annotated[str | None, options.name("The class or target to seek, of several.")] = None,
    best: Annotated[
        float | None, typer.Option(help="The best value so far: rank by improvement on it.")
    ] = None,
    acquisition: Annotated[
        str | None, options.name("confidence_bound, thompson, bald, ...")
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """List the rows that are best measured next, and why."""
    check_listing(listing.out, model, source.table)
    frame = read(source, verbatim=listing.keep or True)

    from dubito.cli import suggesting

    rule = {"best": best, "acquisition": acquisition, "seed": seed}
    suggesting.suggest(model, frame, listing, count, goal.value, target, **rule)


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The picture.")] = Path("dubito-demo.png"),
    effort: options.EffortChoice = options.Effort.default,
) -> None:
    """Fit real data, score held-out rows, and draw the result."""
    check_output(out)

    from dubito.cli import demo

    demo.demo(out, effort.value)
