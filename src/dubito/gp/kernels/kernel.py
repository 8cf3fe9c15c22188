"""What a kernel is, and the kernels that are made of others."""

import copy
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, Self, final

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import UnavailableError
from dubito.core.inputs import as_tensor, check_finite
from dubito.core.storage import saved
from dubito.gp.kernels.sample import Sample, as_points

Value = Any  # a number, a sequence or None as the user gives it; a tensor once started
Spectrum = Any  # the random numbers behind a kernel's features: tensors, in nested tuples

_FOUR_DIGITS: Any = {"float": "{:.4g}".format}


@dataclass(frozen=True, eq=False)
class Kernel(ABC):
    """A covariance function. Its hyperparameters are positive, and in the data's own units.

    A value that is given is where tuning starts, and one left at None starts from the data.
    `fixed` names those that tuning leaves alone.

    A new kernel is a frozen dataclass marked with `dubito.saved`, which names its tuned fields in
    `hyperparameters` and writes `matrix` in PyTorch. That serves every solver but two: `KISS` also
    needs `stationary`, and `RandomFeatures` needs `spectrum` and `features`. A subclass of `Radial`
    has them all from one formula.
    """

    hyperparameters: ClassVar[tuple[str, ...]] = ()
    costly: ClassVar[bool] = False  # then only `variance` is tuned, on one stored matrix
    fixed: Sequence[str] = field(default=(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        fixed = (self.fixed,) if isinstance(self.fixed, str) else tuple(self.fixed)
        object.__setattr__(self, "fixed", fixed)
        if unknown := set(fixed) - set(self.hyperparameters):
            raise ValueError(
                f"{type(self).__name__} has no {min(unknown)!r} to fix. "
                f"Choose among {self.hyperparameters}."
            )
        for name in self.hyperparameters:
            if (given := getattr(self, name)) is not None:
                value = as_tensor(given, name)
                if not (value.numel() and ((value > 0) & value.isfinite()).all()):
                    raise ValueError(f"{name} must be finite and above zero, got {given!r}.")

    @abstractmethod
    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        """(rows of x1, rows of x2), for a started kernel and inputs from `as_points`."""

    def diagonal(self, x: Tensor) -> Tensor:
        """(rows,) prior variances."""
        return torch.cat([self.matrix(part, part).diagonal() for part in x.split(128)])

    def defaults(self, sample: Sample) -> dict[str, Any]:
        """A value for each field that may be None. Any other hyperparameter starts at one."""
        names = {"lengthscale", "variance"}.intersection(self.hyperparameters)
        return {
            name: getattr(sample, name) for name in sorted(names) if getattr(self, name) is None
        }

    def started(self, sample: Sample) -> Self:
        """The kernel with every value settled, as a tensor beside the data."""
        values = {}
        for name, default in (
            dict.fromkeys(self.hyperparameters, 1.0) | self.defaults(sample)
        ).items():
            given = getattr(self, name)
            values[name] = as_tensor(default if given is None else given, name).to(sample.x)
            shape = (sample.x[0].numel(),) if name == "lengthscale" else np.shape(default)
            if values[name].numel() != 1 and values[name].shape != shape:
                raise ValueError(
                    f"{type(self).__name__}'s {name} has shape {tuple(values[name].shape)}, but "
                    f"these inputs call for {tuple(shape)} or a single number."
                )
        return self.holding(**values, _inputs=(sample.x.shape[1:], sample.x.device))

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        """The random numbers for `count` features of inputs like x."""
        raise UnavailableError(
            f"{type(self).__name__} has no random features. Use gp.Exact() or gp.Collapsed()."
        )

    def features(self, x: Tensor, spectrum: Spectrum) -> Tensor:
        """(rows, count) features, whose inner products are the kernel on average."""
        raise NotImplementedError

    def coordinates(self, x: Tensor) -> Tensor:
        """(rows, any) positions that are close where the kernel is large."""
        return x.flatten(1)

    @property
    def stationary(self) -> bool:
        """Whether it depends on x - x' alone."""
        return False

    def __str__(self) -> str:
        def shown(value: Any) -> str:
            if not isinstance(value, Tensor):
                return repr(value)
            numbers = value.detach().cpu().squeeze().numpy()
            return np.array2string(numbers, separator=", ", threshold=20, formatter=_FOUR_DIGITS)

        values = ((f.name, getattr(self, f.name)) for f in dataclasses.fields(self) if f.repr)
        settings = (f"{name}={shown(value)}" for name, value in values if value is not None)
        return f"{type(self).__name__}({', '.join(settings)})"

    def __call__(self, x1: Any, x2: Any = None) -> Tensor:
        """The matrix of covariances. Values left at None are taken from x1."""
        first = as_points(x1)
        second = first if x2 is None else as_points(x2, first.device)
        check_finite((first, second), "inputs")
        if first.shape[1:] != second.shape[1:]:
            raise ValueError(
                f"The inputs have the shapes {tuple(first.shape)} and {tuple(second.shape)}. Give "
                "both the same columns, with the rows first."
            )
        ready = vars(self).get("_inputs") == (first.shape[1:], first.device)  # set by `started`
        return (self if ready else self.started(Sample(first))).matrix(first, second)

    def __add__(self, other: "Kernel | float") -> "Kernel":
        return KernelSum((*_parts(self, KernelSum), *_parts(other, KernelSum)))

    def __mul__(self, other: "Kernel | float") -> "Kernel":
        first, second = (other, self) if isinstance(other, Real) else (self, other)
        return KernelProduct((*_parts(first, KernelProduct), *_parts(second, KernelProduct)))

    __radd__, __rmul__ = __add__, __mul__

    def on(self, *columns: int) -> "Kernel":
        """The same kernel, seeing only some columns of the inputs."""
        return KernelOnColumns((self,), columns)

    # Tuning sees the free hyperparameters as one vector of logarithms.

    def free(self) -> list[Tensor]:
        return [getattr(self, n).log() for n in self.hyperparameters if n not in self.fixed]

    def rebuilt(self, values: Iterator[Tensor]) -> Self:
        names = (name for name in self.hyperparameters if name not in self.fixed)
        return self.holding(**{name: next(values).exp() for name in names})

    def vector(self, like: Tensor) -> Tensor:
        return torch.cat([like.new_empty(0), *(value.flatten() for value in self.free())])

    def with_vector(self, vector: Tensor) -> Self:
        parts = vector.split([shape.numel() for shape in self._shapes]) if self._shapes else ()
        return self.rebuilt(p.view(s) for p, s in zip(parts, self._shapes, strict=True))

    @cached_property
    def _shapes(self) -> list[torch.Size]:
        return [value.shape for value in self.free()]

    def holding(self, **values: Any) -> Self:
        """As `dataclasses.replace`, without the checks, which would slow every step of tuning."""
        kernel = copy.copy(self)
        vars(kernel).update(values)
        vars(kernel).pop("_shapes", None)
        return kernel


def _bracketed(kernel: Kernel) -> str:
    return f"({kernel})" if isinstance(kernel, KernelSum | KernelProduct) else str(kernel)


def _parts(kernel: "Kernel | float", kind: type["Composite"]) -> Sequence[Kernel]:
    if isinstance(kernel, Real):
        return (Constant(kernel),)
    if not isinstance(kernel, Kernel):
        raise TypeError(f"Kernels combine with kernels and numbers, got {type(kernel).__name__}.")
    return kernel.parts if isinstance(kernel, kind) else (kernel,)


@dataclass(frozen=True, eq=False)
class Stationary(Kernel):
    """A kernel of x - x' whose value at zero is its `variance`, summed over any components."""

    def diagonal(self, x: Tensor) -> Tensor:
        return self.variance.sum().expand(len(x))  # type: ignore[attr-defined]

    @property
    def stationary(self) -> bool:
        return True


@saved
@final
@dataclass(frozen=True, eq=False)
class Constant(Stationary):
    """k = variance: an unknown level, or in a product an amplitude."""

    hyperparameters = ("variance",)
    variance: Value = None

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.variance * x1.new_ones(len(x1), len(x2))

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        return x.new_full((count,), count**-0.5)

    def features(self, x: Tensor, spectrum: Spectrum) -> Tensor:
        return (self.variance.sqrt() * spectrum).expand(len(x), -1)

    def coordinates(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), 1)


@dataclass(frozen=True, eq=False)
class Composite(Kernel):
    parts: Sequence[Kernel]

    def free(self) -> list[Tensor]:
        return [value for part in self.parts for value in part.free()]

    def rebuilt(self, values: Iterator[Tensor]) -> Self:
        return self.holding(parts=tuple(part.rebuilt(values) for part in self.parts))

    def coordinates(self, x: Tensor) -> Tensor:
        return torch.cat([part.coordinates(x) for part in self.parts], 1)

    @property
    def stationary(self) -> bool:
        return all(part.stationary for part in self.parts)


@saved
@final
@dataclass(frozen=True, eq=False)
class KernelSum(Composite):
    def __str__(self) -> str:
        return " + ".join(map(str, self.parts))

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        first, *others = (part.matrix(x1, x2) for part in self.parts)
        return sum(others, first)

    def diagonal(self, x: Tensor) -> Tensor:
        return torch.stack([part.diagonal(x) for part in self.parts]).sum(0)

    def started(self, sample: Sample) -> Self:
        # Two parts of one kind that started alike would stay alike, so each starts shorter.
        kinds = [type(part) for part in self.parts]
        share = sample.replace(variance=sample.variance / len(kinds))
        parts = [
            part.started(share.replace(stretch=sample.stretch / 4 ** kinds[:i].count(kinds[i])))
            for i, part in enumerate(self.parts)
        ]
        return self.holding(parts=tuple(parts))

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        shares = torch.arange(count).tensor_split(len(self.parts))
        pairs = zip(self.parts, shares, strict=True)
        return tuple(part.spectrum(x, len(share), generator) for part, share in pairs)

    def features(self, x: Tensor, spectrum: Spectrum) -> Tensor:
        return torch.cat([p.features(x, s) for p, s in zip(self.parts, spectrum, strict=True)], 1)


@saved
@final
@dataclass(frozen=True, eq=False)
class KernelProduct(Composite):
    def __str__(self) -> str:
        return " * ".join(map(_bracketed, self.parts))

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        first, *others = (part.matrix(x1, x2) for part in self.parts)
        return math.prod(others, start=first)

    def diagonal(self, x: Tensor) -> Tensor:
        first, *others = (part.diagonal(x) for part in self.parts)
        return math.prod(others, start=first)

    def started(self, sample: Sample) -> Self:
        first, *others = self.parts
        unit = sample.replace(variance=1.0)
        return self.holding(parts=(first.started(sample), *(p.started(unit) for p in others)))

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        return tuple(
            (part.spectrum(x, count, generator), torch.randperm(count, generator=generator))
            for part in self.parts
        )

    def features(self, x: Tensor, spectrum: Spectrum) -> Tensor:
        # Features of independent factors, paired at random, multiply to those of the product.
        pairs = zip(self.parts, spectrum, strict=True)
        first, *others = (part.features(x, own)[:, order] for part, (own, order) in pairs)
        return math.prod(others, start=first) * first.shape[1] ** (len(others) / 2)


@saved
@final
@dataclass(frozen=True, eq=False)
class KernelOnColumns(Composite):
    columns: Sequence[int] = ()

    def __str__(self) -> str:
        return f"{_bracketed(self.parts[0])}.on({', '.join(map(str, self.columns))})"

    def _seen(self, x: Tensor) -> Tensor:
        return x.flatten(1)[:, list(self.columns)]

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.parts[0].matrix(self._seen(x1), self._seen(x2))

    def diagonal(self, x: Tensor) -> Tensor:
        return self.parts[0].diagonal(self._seen(x))

    def started(self, sample: Sample) -> Self:
        width = sample.x[0].numel()
        if not self.columns or not all(c in range(-width, width) for c in self.columns):
            raise ValueError(
                f"The kernel is on the columns {tuple(self.columns)}, but the inputs have {width}. "
                "Give column numbers from zero, as in kernel.on(0, 2)."
            )
        return self.holding(parts=(self.parts[0].started(sample.replace(x=self._seen(sample.x))),))

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        return self.parts[0].spectrum(self._seen(x), count, generator)

    def features(self, x: Tensor, spectrum: Spectrum) -> Tensor:
        return self.parts[0].features(self._seen(x), spectrum)

    def coordinates(self, x: Tensor) -> Tensor:
        return self.parts[0].coordinates(self._seen(x))
