"""The processes that `torchrun` started, working on one fit."""

import atexit
import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, final

import torch
from torch import Tensor, distributed

from dubito.core.data import Batch
from dubito.core.network import Network, supplied_module
from dubito.core.randomness import borrowed_global_state, derive, global_generators
from dubito.core.storage import SavedFile, Writer

# A process with less work waits this long for the others. One that dies is noticed at once,
# because its connections close.
_PATIENCE = timedelta(days=7)

Result = TypeVar("Result")


@final
@dataclass(frozen=True)
class Team:
    """Every process must call the same methods in the same order. `Team()` is a process alone."""

    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls) -> "Team":
        """The default process group, which is started here if `torchrun` has prepared one."""
        if not distributed.is_available():
            return cls()
        if not distributed.is_initialized():
            if not distributed.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
                return cls()
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
            distributed.init_process_group(backend, timeout=_PATIENCE)
            atexit.register(
                lambda: distributed.is_initialized() and distributed.destroy_process_group()
            )
        return cls(distributed.get_rank(), distributed.get_world_size())

    def part(self, count: int) -> range:
        """This process's share of `count` things. The first process has the most."""
        first, last = (-(-count * rank // self.size) for rank in (self.rank, self.rank + 1))
        return range(first, last)

    def collect(self, value: Any) -> list[Any]:
        """Every process's plain value, in order of rank."""
        if self.size == 1:
            return [value]
        values = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every process's tensor, whatever their shapes."""
        if self.size == 1:
            return [tensor]
        return [part.to(tensor.device) for part in self.collect(tensor.cpu())]

    def add_up(self, tensor: Tensor) -> Tensor:
        """Overwrite a tensor with its sum over the processes."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def over_rows(
        self, batch: Batch, work: Callable[[Batch], Sequence[Tensor]], device: torch.device
    ) -> Sequence[Tensor]:
        """Data parallelism: each process gives `work` some of the rows, and one exchange turns the
        tensors that it returns into their mean over all rows, in place. This is the arithmetic of
        `DistributedDataParallel`, whose hooks cannot follow weights that are bound for each call.

        Dropout draws from a stream for each process. Counters are left as they are.
        """
        if self.size == 1:
            return work(batch)
        own, share = batch, 1 / self.size
        if batch.rows >= 2 * self.size:  # batch norm needs two rows in each process
            rows = self.part(batch.rows)
            own, share = _some_rows(batch, slice(rows.start, rows.stop)), len(rows) / batch.rows
        with borrowed_global_state(derive(int(torch.randint(2**62, ())), self.rank), device):
            results = work(own)
        parts = [part for part in results if part.is_floating_point()]
        wide = torch.promote_types(parts[0].dtype, torch.float32)
        joined = self.add_up(torch.cat([part.flatten().to(wide) for part in parts]).mul_(share))
        for part, mean in zip(parts, joined.split([part.numel() for part in parts]), strict=True):
            part.copy_(mean.view_as(part))
        return results

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite tensors with the first process's."""
        for tensor in tensors if self.size > 1 else ():
            whole = torch.empty_like(tensor, memory_format=torch.contiguous_format).copy_(tensor)
            distributed.broadcast(whole.view(-1).view(torch.uint8), 0)
            tensor.copy_(whole)

    def divide(self, count: int, work: Callable[[range], Result], network: Network) -> list[Result]:
        """The results of `work` on consecutive parts of `range(count)`, one part a process.

        Results are anything that can be saved. An error in one process is raised in all.
        """
        if self.size == 1:
            return [work(range(count))]
        packed = None
        try:
            if own := self.part(count):
                writer = Writer()
                root = writer.encode(work(own))
                packed = {"root": root, "objects": writer.objects}, writer.tensors
        except Exception as error:
            self.collect((f"{type(error).__name__}: {error}", None, None))
            raise
        generators = global_generators(network.device)
        reports = self.collect((None, packed, [each.get_state() for each in generators]))
        for rank, (failure, _, _) in enumerate(reports):
            if failure:
                raise RuntimeError(f"Process {rank} of {self.size} failed with {failure}")
        for generator, state in zip(generators, reports[0][2], strict=True):
            generator.set_state(state)  # so that loaders go on shuffling alike everywhere
        token = supplied_module.set(network.module)
        try:
            files = (SavedFile(Path("a result"), *packed) for _, packed, _ in reports if packed)
            return [file.build(network.device) for file in files]
        finally:
            supplied_module.reset(token)


def _some_rows(batch: Batch, rows: slice) -> Batch:
    """As `Batch.take`, but still an index into the whole data, so that no other row is gathered."""
    if isinstance(batch.index, slice):
        return batch.take(rows)
    return dataclasses.replace(batch, index=rows if batch.index is None else batch.index[rows])
