"""What is exported: some named results of `predict`, as a function of the input tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor
from torch._export.utils import _compiling_state_context
from torch.nn.attention import SDPBackend, sdpa_kernel

from dubito.conformal import Sets
from dubito.core.errors import UnavailableError, check_choice, check_level
from dubito.core.inputs import Inputs, count_rows, map_inputs, row_tensors, take_rows
from dubito.core.posterior import Posterior
from dubito.core.predictive import Predictive
from dubito.core.sources import input_batches

Named = dict[str, Tensor]

_NUMBERS = ("mean", "variance", "epistemic", "aleatoric")
_LABELS = ("probs", "epistemic", "aleatoric")
_OUTPUTS = (
    *_NUMBERS,
    "std",
    "probs",
    "log_probs",
    "lower",
    "upper",
    "prediction_set",
    "unfamiliar",
)
_CHECKED_ROWS = (5, 16)  # at least and at most


@final
@dataclass(frozen=True, eq=False)
class Prediction:
    posterior: Posterior
    example: Inputs
    outputs: tuple[str, ...]
    level: float
    draws: int | None
    expected: Predictive  # for the example

    @classmethod
    def of(
        cls,
        posterior: Posterior,
        example: Any,
        outputs: Sequence[str] | None,
        level: float,
        draws: int | None,
    ) -> "Prediction":
        if not isinstance(posterior, Posterior):
            raise TypeError(
                f"Expected a posterior from `dubito.fit`, got {type(posterior).__name__}. An "
                "estimator reads its tables outside PyTorch: deploy it with dubito.save and load."
            )
        check_level("level", level)
        names = [outputs] if isinstance(outputs, str) else outputs or ()
        for name in names:
            check_choice("Each of `outputs`", name, _OUTPUTS)
        x = _checked_rows(next(input_batches(example), None))
        expected = posterior.predict(x, draws)
        chosen = tuple(dict.fromkeys(names)) or _usual_outputs(expected)
        return cls(posterior, x, chosen, level, draws, expected)

    @property
    def tensors(self) -> Named:
        """The example's inputs that have rows, by name. Any other argument is built in."""
        x = self.example
        if isinstance(x, Tensor):
            return {"x": x}
        named = x if isinstance(x, dict) else {f"x{k}": value for k, value in enumerate(x)}
        return {name: t for name, t in named.items() if isinstance(t, Tensor) and t.ndim}

    def __call__(self, *tensors: Tensor) -> Named:
        given = iter(tensors)
        x = map_inputs(lambda _: next(given), self.example)
        with _recordable():
            return self._results(self.posterior.predict(x, self.draws))

    def check(self, run: Callable[[Named], Named], what: str, remedy: str) -> None:
        """Refuse a graph whose results, for all of the example or for one row of it, are further
        from those of `predict` than rounding explains."""
        wanted = self._results(self.expected)
        for rows in (slice(None), slice(1, 2)):
            results = run({name: tensor[rows] for name, tensor in self.tensors.items()})
            for name, whole in wanted.items():
                tolerance = self._tolerance(name, whole)[rows]
                if fault := _fault(results[name], whole[rows], tolerance):
                    raise UnavailableError(
                        f"{what} does not give what `predict` gives on the example: `{name}` "
                        f"{fault}. Nothing was exported. {remedy}"
                    )

    def _tolerance(self, name: str, values: Tensor) -> Tensor:
        if values.dtype == torch.bool:
            return torch.zeros_like(values)
        network = getattr(self.posterior, "network", None)
        precision = max(8 * torch.finfo(getattr(network, "input_dtype", torch.float32)).eps, 1e-5)
        share = max(precision, 1e-3)
        if self.expected.classes:
            return share * values.abs() + max(precision, 1e-4)
        if name in ("variance", "epistemic", "aleatoric"):
            return share * self.expected.variance
        return share * self.expected.std + precision * self.expected.mean.abs().max()

    def _results(self, predictive: Predictive) -> Named:
        return {name: self._result(predictive, name) for name in self.outputs}

    def _result(self, predictive: Predictive, name: str) -> Tensor:
        if name in ("lower", "upper"):
            try:
                return predictive.interval(self.level)[name == "upper"]
            except UnavailableError as error:
                if not torch.compiler.is_exporting():
                    raise
                raise UnavailableError(
                    "This interval is found by a search, which cannot be exported. Call "
                    "`dubito.calibrate` first, whose usual intervals need none."
                ) from error
        if name != "prediction_set":
            return getattr(predictive, name)
        if isinstance(predictive.conformal, Sets):
            return predictive.conformal.with_ties(predictive, self.level)
        return predictive.prediction_set(self.level)


def _fault(actual: Tensor, expected: Tensor, tolerance: Tensor) -> str | None:
    if actual.shape != expected.shape:
        return f"has the shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    actual, expected = actual.cpu().double(), expected.cpu().double()
    errors = (actual - expected).abs().where(actual != expected, 0.0)  # a bound may be infinite
    return None if (errors <= tolerance.cpu()).all() else f"is off by {float(errors.max()):.3g}"


def _checked_rows(x: Inputs) -> Inputs:
    """Rows to check the graph on. It is recorded on the first, so others must differ from that."""
    least, most = _CHECKED_ROWS
    rows = 0 if x is None else min(count_rows(x), most)
    if rows < 2 or all((tensor[:rows] == tensor[:1]).all() for tensor in row_tensors(x)):
        raise ValueError(
            f"The example has {'only equal' if rows > 1 else rows} rows. Give two or more "
            "different ones, such as x[:8]: the graph is made from one and checked on the others."
        )
    return take_rows(x, torch.arange(max(rows, least)) % rows)


def _usual_outputs(predictive: Predictive) -> tuple[str, ...]:
    names = _LABELS if predictive.classes else _NUMBERS
    if predictive.conformal is None:
        return names
    bounds = ("prediction_set",) if predictive.classes else ("lower", "upper")
    return (*names, *bounds, "unfamiliar")


@contextmanager
def _recordable() -> Iterator[None]:
    """Plain operations in place of fused kernels, and `torch.compiler.is_exporting()` true, at
    which Hugging Face models too stop looking at the values of their masks."""
    fused = torch.backends.mha.get_fastpath_enabled()
    with (
        ExitStack() as stack,
        _compiling_state_context(),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None),
        torch.backends.cudnn.flags(enabled=False),
    ):
        stack.callback(torch.backends.mha.set_fastpath_enabled, fused)
        torch.backends.mha.set_fastpath_enabled(False)
        yield
