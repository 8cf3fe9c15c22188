"""Rows however the user holds them (pairs, mappings, data sets, loaders), as checked batches."""

import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from dubito.core.data import SAMPLE_ROWS, Batch, Data, TensorData
from dubito.core.inputs import (
    Inputs,
    as_inputs,
    as_tensor,
    check_finite,
    count_rows,
    row_tensors,
)
from dubito.core.randomness import borrowed_global_state, stream

_KEPT_BYTES = 2**28  # of a data set that is read once and then held
_CPU = torch.device("cpu")
_PLAIN_SAMPLERS = (SequentialSampler, RandomSampler)


class LoadedData(Data):
    """Rows from a `Dataset`, or from anything that gives batches each time it is iterated."""

    def __init__(self, source: Dataset | Iterable[Any], name: str, room: int = 0) -> None:
        """A first pass of up to `room` bytes is kept for `in_memory`."""
        self.source, self.name = source, name
        self.rows = self._count = 0
        self.sample = []
        self._kept: list[Batch] = []
        targets, stride, size = [], 1, 0
        with borrowed_global_state(0, _CPU):
            for batch in self.batches(64):
                if self._count % stride == 0:
                    self.sample.append(batch)
                if len(self.sample) > 3 and sum(b.rows for b in self.sample) > SAMPLE_ROWS:
                    self.sample, stride = self.sample[::2], 2 * stride
                self.rows += batch.rows
                self._count += 1
                targets.append(batch.y)
                size += sum(tensor.nbytes for tensor in row_tensors(batch.x))
                self._kept.append(batch) if size <= room else self._kept.clear()
        if not self.rows:
            raise ValueError(f"The {name} have no rows.")
        self.batch_size = (
            None if isinstance(source, Dataset) else math.ceil(self.rows / self._count)
        )
        ragged = len({y.shape[1:] for y in targets}) > 1
        self.targets = torch.cat([y.flatten() if ragged else y for y in targets])

    def in_memory(self) -> TensorData | None:
        """The first pass as tensors, if it is small and later passes would give the same rows."""
        kept, self._kept = self._kept, []
        alike = len({batch.form for batch in kept}) == 1
        return TensorData.joined(kept, self.batch_size) if alike and self.repeats() else None

    def batches(self, size: int, shuffle: int | None = None) -> Iterator[Batch]:
        source: Any = self.source
        if isinstance(source, Dataset):
            shuffled = shuffle is not None and not isinstance(source, IterableDataset)
            source = DataLoader(source, size, shuffled, generator=stream(shuffle or 0))
        for number, item in enumerate(source):
            yield Batch(*_checked(item, self.name, f" of batch {number}"))

    @property
    def generators(self) -> list[torch.Generator]:
        owners = self.source, getattr(self.source, "sampler", None)
        found = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def repeats(self) -> bool:
        loader = self.source if isinstance(self.source, DataLoader) else None
        rows: Any = self.source if loader is None else loader.dataset
        if loader is None and not isinstance(rows, Dataset):
            return isinstance(rows, list)  # of batches
        if not hasattr(rows, "__getitem__") or isinstance(rows, IterableDataset):
            return False
        # A worker's set-up may look for the loader's own data set, and not a part of it.
        if loader is not None and (loader.worker_init_fn or not _reads_each_row_once(loader)):
            return False
        few = Subset(
            rows, torch.linspace(0, self.rows - 1, 64, dtype=torch.float64).long().unique().tolist()
        )
        probe = DataLoader(few, 64) if loader is None else _loader_like(loader, few)
        with borrowed_global_state(0, _CPU):
            reads = [[_checked(item, self.name) for item in probe] for _ in range(2)]
        first, second = ([t for x, y in read for t in (*row_tensors(x), y)] for read in reads)
        return all(map(torch.equal, first, second))

    def count_batches(self, size: int) -> int:
        return super().count_batches(size) if self.batch_size is None else self._count

    def subset(self, rows: Tensor) -> "LoadedData | None":
        loader = self.source if type(self.source) is DataLoader else None
        dataset = self.source if loader is None else loader.dataset
        if not isinstance(dataset, Dataset) or isinstance(dataset, IterableDataset):
            return None
        part = Subset(dataset, rows.tolist())
        if loader is None:
            return LoadedData(part, self.name)
        if not _reads_each_row_once(loader):
            return None  # the loader may be keeping some of its data set's rows back
        return LoadedData(_loader_like(loader, part, shuffle=True), self.name)


def as_data(data: Any, name: str = "data") -> Data:
    """Accept a pair (x, y), a mapping with `labels`, a `Dataset` or a loader."""
    if isinstance(data, Data):
        return data
    if _is_plain_loader(data):
        return TensorData(*_checked(data.dataset.tensors, name), batch_size=data.batch_size)
    if isinstance(data, DataLoader) and data.drop_last and _reads_each_row_once(data):
        # The posterior is of all the rows.
        data = _loader_like(data, data.dataset, sampler=data.sampler, generator=data.generator)
    if type(data) is TensorDataset:
        data = data.tensors
    if isinstance(data, list) and data and _is_one_row(data[0]):
        data = Subset(data, range(len(data)))  # type: ignore[arg-type]
    if isinstance(data, tuple | Mapping) or _is_listed_pair(data):
        return TensorData(*_checked(data, name))
    if isinstance(data, Iterator):
        raise TypeError(
            f"The {name} can be read only once ({type(data).__name__}). "
            "Give a DataLoader, or a list of batches."
        )
    if isinstance(data, Dataset | Iterable) and not hasattr(data, "__array__"):
        loaded = LoadedData(data, name, _KEPT_BYTES)
        return loaded.in_memory() or loaded
    raise TypeError(
        f"The {name} must be a pair (x, y), a Dataset or a DataLoader, got {type(data).__name__}."
    )


def input_batches(x: Any) -> Iterator[Inputs]:
    """What `predict` takes, as checked batches of inputs. Targets in a loader are passed over."""
    if isinstance(x, Dataset):
        x = DataLoader(x, 256)
    if _is_plain_loader(x) and isinstance(x.sampler, SequentialSampler):
        x = _split(x.dataset.tensors)[0]
    if isinstance(x, tuple | Mapping) or hasattr(x, "__array__") or not isinstance(x, Iterable):
        items: Iterable[Any] = [_split(x)[0] if isinstance(x, Mapping) else x]
    elif isinstance(x, list) and not any(hasattr(part, "shape") for part in _leaves(x[:1])):
        items = [x]  # nested lists of numbers
    else:
        rows = isinstance(x, list) and _is_one_row(x[0])
        x = DataLoader(x, 256) if rows else x  # type: ignore[arg-type]
        items = (_split(item)[0] for item in _drawn_in_private(x))
    for number, item in enumerate(items):
        inputs = as_inputs(item)
        check_finite(inputs, "inputs", f" of batch {number}" if number else "")
        yield inputs


def _drawn_in_private(loader: Iterable[Any]) -> Iterator[Any]:
    """A DataLoader takes a seed from the global generator, even when it does not shuffle."""
    with borrowed_global_state(0, _CPU):
        yield from loader


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    else:
        yield value


def _is_listed_pair(data: Any) -> bool:
    return isinstance(data, list) and len(data) == 2 and hasattr(data[1], "__array__")


def _is_one_row(item: Any) -> bool:
    """Whether an item of a list is a row with a single target, and so no batch."""
    y = _split(item)[1] if isinstance(item, tuple | Mapping) else None
    return isinstance(y, Real) or getattr(y, "ndim", None) == 0


def _is_plain_loader(data: Any) -> bool:
    """Whether a loader only slices tensors, which is far quicker done directly."""
    return (
        type(data) is DataLoader
        and type(data.dataset) is TensorDataset
        and data.collate_fn is default_collate
        and _reads_each_row_once(data)
    )


def _reads_each_row_once(loader: DataLoader) -> bool:
    """Apart from a last batch that it may drop."""
    return (
        type(loader) is DataLoader
        and loader.batch_size is not None
        and type(loader.sampler) in _PLAIN_SAMPLERS
        and not getattr(loader.sampler, "replacement", False)
        and len(loader.sampler) == len(loader.dataset)  # type: ignore[arg-type]
    )


def _loader_like(loader: DataLoader, dataset: Dataset, **options: Any) -> DataLoader:
    shared = ("collate_fn", "num_workers", "worker_init_fn", "persistent_workers")
    options |= {name: getattr(loader, name) for name in shared}
    return DataLoader(dataset, loader.batch_size, **options)


def _split(item: Any) -> tuple[Any, Any]:
    """A batch's inputs, and its targets or None."""
    if isinstance(item, Mapping):
        key = "labels" if "labels" in item else "label"
        return {name: value for name, value in item.items() if name != key}, item.get(key)
    if not isinstance(item, tuple | list):
        return item, None
    x, y = (item[:-1], item[-1]) if len(item) > 1 else (item, None)
    if len(x) != 1:
        return tuple(x), y
    # Collating turns a tuple of arguments into a list.
    collated = isinstance(x[0], list) and all(isinstance(part, Tensor) for part in x[0])
    return tuple(x[0]) if collated else x[0], y


def _checked(item: Any, name: str, where: str = "") -> tuple[Inputs, Tensor]:
    x, y = _split(item)
    if y is None:
        raise ValueError(
            f"The {name} have no targets. Give pairs (x, y) or mappings with 'labels'."
        )
    x, y = as_inputs(x), as_tensor(y, "targets")
    if y.ndim == 0 or count_rows(x) != len(y):
        raise ValueError(
            f"The {name} have {count_rows(x)} rows of inputs but targets of shape "
            f"{tuple(y.shape)}{where}. Give one target for each row."
        )
    if not len(y):
        raise ValueError(f"The {name} have no rows.")
    check_finite(x, f"inputs of the {name}", where)
    check_finite(y, f"targets of the {name}", where)
    return x, y
