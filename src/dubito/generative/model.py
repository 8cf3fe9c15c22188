"""What all the models share: settings, fitting, and saving."""

import copy
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from dubito.core.data import Data, TensorData
from dubito.core.errors import check_count, check_positive, require_count
from dubito.core.fingerprint import check_fingerprint, fingerprint
from dubito.core.network import supplied_module
from dubito.core.randomness import fitting_state, stream
from dubito.core.storage import is_saved
from dubito.core.training import Step, training_steps
from dubito.generative.ascent import Judge, Objective, ascend
from dubito.generative.layout import Layout
from dubito.generative.networks import quicken
from dubito.generative.reading import gathered


class Estimate(NamedTuple):
    """A Monte Carlo estimate. The standard error of an exact value is zero."""

    value: float
    standard_error: float


@dataclass(kw_only=True, eq=False)
class Generative(ABC):
    """The settings of every model. Those left at None follow the data.

    `epochs` is by default 30, but between 2,000 and 50,000 steps of `batch_size` rows, and fewer
    once held-out rows show overfitting. `learning_rate` is Adam's at its peak. `seed` fixes the
    fit, and `progress` shows or hides the bar. A fit that fails leaves the model as it was.
    """

    epochs: int | None = None
    batch_size: int = 128
    learning_rate: float | None = None
    seed: int = 0
    progress: bool | None = None

    _networks: ClassVar[tuple[str, ...]] = ()  # the settings that may hold a user's module
    _whitens: ClassVar[bool] = False  # whether a ready network sees whitened rows

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        require_count("batch_size", self.batch_size)
        require_count("seed", self.seed, least=0)
        check_positive("learning_rate", self.learning_rate)
        for name, network in self._given().items():
            if not isinstance(network, nn.Module):
                raise TypeError(f"{name} must be a torch.nn.Module, got {type(network).__name__}.")
        self._layout: Layout | None = None
        self._log_partition: Estimate | None = None
        self.parts: Any = None

    @abstractmethod
    def _build(self) -> nn.Module:
        """The untrained parts for `layout`."""

    @abstractmethod
    def _train(self, data: TensorData) -> None: ...

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            raise ValueError(f"This {type(self).__name__} is not fitted. Call `fit` first.")
        return self._layout

    def _given(self) -> dict[str, nn.Module]:
        return {n: getattr(self, n) for n in self._networks if getattr(self, n) is not None}

    def _stream(self, *keys: int | str) -> torch.Generator:
        return stream(self.seed, *keys, device=self.layout.gap.device)

    def _zeros(self, rows: int, width: int | None = None) -> Tensor:
        require_count("The number of rows", rows)
        return self.layout.gap.new_zeros(rows, width or self.layout.width)

    @property
    def _values(self) -> int:
        """About how many values a row makes in a layer, for `in_blocks`."""
        return 256 + self.layout.width

    def _assemble(self, layout: Layout) -> None:
        self._layout, self._log_partition = layout, None
        self.parts = quicken(self._build()).to(layout.gap).eval()

    @contextmanager
    def _replaced(self, layout: Layout) -> Iterator[Self]:
        """An untrained twin, which takes this model's place if its training ends well."""
        twin = copy.copy(self)
        twin._assemble(layout)
        with fitting_state(self.seed, layout.gap.device):
            yield twin
        twin.parts.requires_grad_(False)
        vars(self).update(vars(twin))

    @torch.inference_mode(False)
    def _fit(self, x: Any, support: str, y: Tensor | None = None, targets: int = 0) -> Self:
        x, given = gathered(x), self._given().values()
        like = next((parameter for network in given for parameter in network.parameters()), None)
        layout = Layout.of(x, support, like, targets)
        data = paired(layout.read(x, shades=True), y)
        if self._whitens and not given:
            layout = layout.whitened(*(part.whole.x for part in self._split(data)))
            data = paired(layout.read(x), y)
        with self._replaced(layout) as twin:
            twin._train(data)
        return self

    def _split(self, data: TensorData) -> tuple[TensorData, TensorData]:
        """Training rows and held-out ones: a tenth, or of few rows up to a fifth."""
        parts: Any = data.split(min(0.2, max(0.1, 50 / data.rows)), self.seed)
        return parts or (data, data)

    def _epochs(self, data: Data) -> int:
        batches = data.count_batches(self.batch_size)
        return self.epochs or math.ceil(min(max(2000, 30 * batches), 50_000) / batches)

    def _steps(self, data: Data, state: list[Tensor], epochs: int | None = None) -> Iterator[Step]:
        return training_steps(
            type(self).__name__,
            data,
            state,
            batch_size=self.batch_size,
            epochs=epochs or self._epochs(data),
            seed=self.seed,
            progress=self.progress,
            lone_rows=self.batch_size == 1 or data.rows == 1,
        )

    def _climb(
        self,
        module: nn.Module,
        objective: Objective,
        data: Data,
        rate: float,
        judge: Judge | None = None,
        epochs: int | None = None,
    ) -> None:
        ascend(
            module,
            objective,
            lambda theta: self._steps(data, [theta], epochs),
            self.learning_rate or rate,
            self._stream("training"),
            judge,
            may_stop=self.epochs is None,
        )

    def _climb_validated(self, objective: Objective, data: TensorData, rate: float) -> None:
        """Judge by the objective itself, on held-out rows with one fixed noise."""
        training, held = self._split(data)

        def judge() -> Tensor:
            batches, generator = held.batches(self.batch_size), self._stream("validation")
            return torch.cat([objective(batch, generator, 1.0).detach() for batch in batches])

        self._climb(self.parts, objective, training, rate, judge)

    def saved_state(self) -> dict[str, Any]:
        layout = self.layout
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        own = {n: _structure(m) for n, m in self._given().items() if not is_saved(type(m))}
        return {
            "settings": {name: value for name, value in settings.items() if name not in own},
            "own": own,
            "layout": layout,
            "weights": dict(self.parts.state_dict()),
            "log_partition": self._log_partition and tuple(self._log_partition),
        }

    @classmethod
    def from_saved_state(
        cls,
        settings: dict[str, Any],
        own: dict[str, dict[str, str]],
        layout: Layout,
        weights: dict[str, Tensor],
        log_partition: tuple[float, float] | None = None,
    ) -> Self:
        supplied: Any = supplied_module.get()
        networks = list(supplied) if isinstance(supplied, nn.ModuleList) else [supplied]
        if own and (supplied is None or len(networks) != len(own)):
            names = ", ".join(own)
            raise ValueError(
                "This file holds a model with networks of your own. Give those too: "
                f"dubito.load(path, {names if len(own) == 1 else f'nn.ModuleList([{names}])'})."
            )
        given: dict[str, Any] = dict(zip(own, networks, strict=False))
        for name, network in given.items():
            check_fingerprint(own[name], _structure(network))
        model = cls(**settings, **given)
        model._assemble(layout)
        try:
            model.parts.requires_grad_(False).load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"The file's weights do not fit the networks: {error}") from None
        model._log_partition = Estimate(*log_partition) if log_partition else None
        return model


def _structure(network: nn.Module) -> dict[str, str]:
    return fingerprint(network, set(network.state_dict()))


def paired(rows: Tensor, y: Tensor | None) -> TensorData:
    if y is not None and len(y) != len(rows):
        raise ValueError(
            f"There are {len(rows)} rows of data but {len(y)} of labels. Give one for each."
        )
    return TensorData(rows, rows if y is None else y.to(rows.device, copy=True))
