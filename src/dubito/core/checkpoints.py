"""Resuming a fit that was stopped.

A fit is a fixed sequence of long loops, its stages, with quick and repeatable work between them.
Each stage has a file of its own. A resumed fit runs from the top, and each stage takes up its
saved state, which for a finished one leaves nothing to do.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, final

import torch
from torch import Tensor

from dubito.core.data import Batch, Data
from dubito.core.randomness import global_generators
from dubito.core.storage import SavedFile, write
from dubito.core.team import Team

_SECONDS = 2.0  # at least, between writes
_WORK_PER_WRITE = 20  # a slow disk makes writes rarer, and so takes a twentieth of the time at most


class Resumable(Protocol):
    """State that is more than tensors which change in place."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any, /) -> Any: ...


@final
class Checkpoint:
    """A folder that belongs to one run, which `identity` describes part by part."""

    def __init__(
        self, path: str | os.PathLike[str], identity: Mapping[str, str], team: Team
    ) -> None:
        self.folder, self.rank = Path(path), team.rank
        self._shared, self._own = itertools.count(), itertools.count()
        # In turns, since processes on one machine see one folder.
        for rank in range(team.size):
            problem = self._claim(identity) if rank == team.rank else None
            if problem := team.collect(problem)[rank]:
                raise ValueError(problem)

    def _claim(self, identity: Mapping[str, str]) -> str | None:
        folder, marker = self.folder, self.folder / "run.safetensors"
        remedy = "Give `checkpoint` the name of a new or empty folder."
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Of a killed write: our temporary file, and the one that safetensors fills first.
            unfinished = {*folder.glob(".*.partial.safetensors"), *folder.glob(".tmp??????")}
            if marker.exists():
                found = SavedFile.open(marker).build()
                if changed := [name for name in identity if found.get(name) != identity[name]]:
                    return (
                        f"The checkpoint {folder} is of another run: the {changed[0]} was "
                        f"{found.get(changed[0])} and is now {identity[changed[0]]}. {remedy}"
                    )
            elif set(folder.iterdir()) - unfinished:
                return f"The folder {folder} holds other files and no checkpoint. {remedy}"
            else:
                write(dict(identity), marker)
            for path in unfinished:
                path.unlink()
        except (OSError, ValueError) as error:
            return f"Cannot keep a checkpoint in {folder} ({error}). {remedy}"
        return None

    def next_file(self, team: Team) -> Path:
        """For a stage that the whole team goes through alike, or one of this process alone."""
        if team.size > 1:
            return self.folder / f"shared-{next(self._shared)}.safetensors"
        return self.folder / f"process-{self.rank}-stage-{next(self._own)}.safetensors"


@final
class Stage:
    """One loop. Making it restores `state`, in order, and `done` then counts the steps to skip."""

    def __init__(
        self, checkpoint: Checkpoint | None, team: Team, state: Sequence[Tensor | Resumable]
    ) -> None:
        self.done, self._state, self._path = 0, state, None
        if checkpoint is None:
            return
        path, record = checkpoint.next_file(team), None
        if team.rank == 0:
            self._path, self._due = path, time.monotonic() + _SECONDS
            record = SavedFile.open(path).build() if path.exists() else None
        if record := team.collect(record)[0]:
            self.done, values = record
            for part, value in zip(state, values, strict=True):
                if isinstance(part, Tensor):
                    part.detach().copy_(value)
                else:
                    part.set_state(value)

    def reached(self, done: int, last: bool = False) -> None:
        """Say that the state is that after `done` steps. It is written if that is due."""
        if self._path is None or done == self.done:
            return
        if (began := time.monotonic()) >= self._due or last:
            values = [p if isinstance(p, Tensor) else p.get_state() for p in self._state]
            write((done, values), self._path)
            self.done, now = done, time.monotonic()
            self._due = now + max(_SECONDS, _WORK_PER_WRITE * (now - began))


@final
class Passes:
    """Batches, pass after pass, whose place is `Resumable` along with the global generators.

    A user's loader may shuffle from those, so to resume it is read again from the start of its
    pass, with the generators as they were then.
    """

    def __init__(
        self, data: Data, size: int, seed_of: Callable[[int], int], device: torch.device | None
    ) -> None:
        """Without a `device`, the place cannot be saved."""
        self.data, self.size, self.seed_of = data, size, seed_of
        self.epoch, self._taken = 0, 0
        self._generators = [] if device is None else global_generators(device) + data.generators
        self._began = self._random_state()
        self._batches: Iterator[Batch] | None = None

    def rest(self) -> Iterator[Batch]:
        """What is left of the present pass."""
        if self._batches is None:
            self._began = self._random_state()
            self._batches = self.data.batches(self.size, self.seed_of(self.epoch))
        for batch in self._batches:
            self._taken += 1
            yield batch
        self.epoch, self._taken, self._batches = self.epoch + 1, 0, None

    def get_state(self) -> Any:
        return self.epoch, self._taken, self._began, self._random_state()

    def set_state(self, state: Any) -> None:
        self.epoch, taken, began, now = state
        self._taken, self._batches = 0, None
        if taken:
            self._set_random_state(began)
            for _ in itertools.islice(self.rest(), taken):
                pass
        self._set_random_state(now)

    def _random_state(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _set_random_state(self, states: Sequence[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
