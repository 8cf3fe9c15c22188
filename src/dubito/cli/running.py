"""Running a command as a process: one message and an exit status for whatever stops it."""

import atexit
import gc
import io
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from dubito.cli.commands import app
from dubito.cli.printing import say


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0, 1 for bad input, 2 for bad usage, or 130 when interrupted."""
    if arguments is None:  # the process is ours
        # Imports make a million lasting objects. Searching them for cycles, on the way in and
        # again on the way out, would take a quarter of a short run.
        gc.set_threshold(1_000_000)
        atexit.register(gc.freeze)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # A polite kill unwinds like Ctrl-C, which removes any half-written file.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    noted: set[str] = set()

    def note(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in noted:
            noted.add(str(message))
            say(f"Note: {message}", error=True)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = note
            app(arguments, prog_name="dubito")
    except (ValueError, TypeError, OSError) as error:
        say(f"Error: {error}", error=True)
        sys.exit(1)
    except MemoryError:
        say("Error: Out of memory. Use fewer rows or columns.", error=True)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
