"""Plain text for the terminal. Nothing here reads markup, so users' text stays as it is."""

import json
import math
import re
import shutil
import sys
from collections.abc import Sequence
from typing import Any


def say(text: str = "", *, error: bool = False) -> None:
    # A cell could hold escape sequences, which would command the terminal.
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
    print(text, file=sys.stderr if error else sys.stdout)


def say_names(label: str, names: Sequence[str], most: int = 100) -> None:
    """Print a list over as many lines as it needs, with no name broken."""
    width = min(shutil.get_terminal_size((100, 24)).columns, 100)
    items = [*names[:most], *[f"and {len(names) - most:,} more"] * (len(names) > most)]
    line = f"  {label}: {items[0]}"
    for item in items[1:]:
        if len(line) + len(item) + 3 > width:
            say(f"{line},")
            line = f"      {item}"
        else:
            line += f", {item}"
    say(line)


def say_table(rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns."""
    cells = [[_show(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def say_json(result: dict[str, Any]) -> None:
    def plain(value: Any) -> Any:  # JSON has no infinity
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    say(json.dumps(plain(result)))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _show(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if 1000 <= abs(cell) < 1e15 else f"{cell:.4g}"
    return str(cell)
