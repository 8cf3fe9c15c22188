"""Structured prediction energy networks for multi-label data (Belanger and McCallum 2016)."""

import copy
from dataclasses import dataclass
from typing import Any, Self, final

import torch
from torch import Tensor, nn

from dubito.core.data import Batch, Data, TensorData
from dubito.core.errors import require_count
from dubito.core.randomness import derive, stream
from dubito.core.rows import as_rows
from dubito.core.storage import saved
from dubito.generative.bits import Bits, are_chances
from dubito.generative.label_energy import LabelEnergy
from dubito.generative.layout import refuse
from dubito.generative.model import Generative
from dubito.generative.networks import Parts, adopted, in_blocks
from dubito.generative.reading import labelled
from dubito.nn import MLP

_FOLDS = 3
_MARGIN = 0.5  # the hinge's cost of one wrong label, in nats
_EXAMPLES = 512  # rows whose logits are kept, for samples without inputs


@saved
@final
@dataclass(kw_only=True, eq=False)
class SPEN(Generative):
    """A `network` gives each label a logit, and an energy of the whole set of labels corrects them.

    The network is trained first, and then the energy by a structured hinge loss. Held-out rows
    choose where each stops, and the threshold, by F1. The energy takes `measurements` of the
    labels, and inference takes `steps` of descent.
    """

    network: nn.Module | None = None
    measurements: int = 32
    steps: int = 10

    _networks = ("network",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("measurements", self.measurements)
        require_count("steps", self.steps)

    def fit(self, x: Any, y: Any = None) -> Self:
        """`y` (rows, labels) holds 0 and 1. Without it, `x` is a `Dataset` or loader of pairs."""
        x, y = labelled(x, y)
        rows, labels = as_rows(x, "data"), _labels(y)
        if len(rows) < 10:
            raise ValueError(f"The data have {len(rows)} rows. Give 10 or more.")
        # Sparse features, such as the words of a text, are better left as they are.
        support = "plain" if are_chances(rows) else "real"
        return self._fit(x, support, labels, labels.shape[1])

    def predict_proba(self, x: Any, structured: bool = True) -> Tensor:
        """The relaxed labels of least energy or, if not `structured`, the network's own."""
        rows = self.layout.read(x)
        return in_blocks(lambda rows: self._relaxed(rows, structured), rows, values=self._values)

    def predict(self, x: Any, structured: bool = True) -> Tensor:
        """Labels (rows, labels) of 0 and 1, at the threshold that held-out rows chose."""
        relaxed = self.predict_proba(x, structured)
        return (relaxed >= self.parts.thresholds[int(structured)]).long()

    def f1(self, x: Any, y: Any, structured: bool = True) -> float:
        """The mean over rows of each row's F1."""
        predicted, labels = self.predict(x, structured), _labels(y)
        if predicted.shape != labels.shape:
            raise ValueError(
                f"The labels have shape {tuple(labels.shape)}. Give {tuple(predicted.shape)}."
            )
        return float(_f1(predicted, labels.to(predicted.device)).mean())

    def sample(self, n: int, seed: int = 0, *, x: Any = None, steps: int = 20) -> Tensor:
        """Sets of labels, by `steps` Gibbs sweeps under the energy: (n, rows, labels) for the rows
        `x`, and without them (n, labels) for rows like those that were fitted."""
        require_count("steps", steps)
        zeros, generator, energy = (
            self._zeros(n, 1),
            self._stream("sample", seed),
            self.parts.energy,
        )
        if x is None:
            chosen = torch.randint(_EXAMPLES, (n,), generator=generator, device=zeros.device)
            logits = self.parts.examples[chosen]
        else:
            logits = self._all_logits(self.parts.network, self.layout.read(x))
            logits = logits.expand(n, -1, -1)

        def draw(logits: Tensor) -> Tensor:
            return energy.sample(logits, energy.minimize(logits, self.steps), steps, generator)

        values = self.layout.targets + self.measurements
        return in_blocks(draw, logits.flatten(0, -2), values=values).view(logits.shape).long()

    def _all_logits(self, network: nn.Module, rows: Tensor) -> Tensor:
        return in_blocks(lambda rows: self._logits(network, rows), rows, values=self._values)

    def _logits(self, network: nn.Module, rows: Tensor) -> Tensor:
        return network(self.layout.shaped(rows)).reshape(len(rows), -1)

    def _relaxed(self, rows: Tensor, structured: bool) -> Tensor:
        logits = self._logits(self.parts.network, rows)
        return self.parts.energy.minimize(logits, self.steps if structured else 0).sigmoid()

    def _build(self) -> nn.Module:
        layout, labels = self.layout, self.layout.targets
        if self.network is None:
            first, activation, last = MLP([layout.width, 256, labels], seed=self.seed).layers
            network: nn.Module = nn.Sequential(
                nn.Flatten(), first, activation, nn.Dropout(0.5), last
            )
        else:
            network = adopted(self.network, layout.shaped(self._zeros(2)), labels, "network")
        energy = LabelEnergy(labels, self.measurements, derive(self.seed, "energy"))
        examples = torch.zeros(_EXAMPLES, labels)
        return Parts(network=network, energy=energy, thresholds=torch.zeros(2), examples=examples)

    def _train(self, data: TensorData) -> None:
        data = TensorData(data.whole.x, data.targets.to(self.layout.gap))
        training, held = self._split(data)
        (x, y), validation = (training.whole.x, training.targets), (held.whole.x, held.targets)
        # On its own rows a network is right too often, and would leave the energy nothing to mend.
        folds = torch.randperm(len(x), generator=stream(self.seed, "folds")).to(x.device) % _FOLDS
        logits = torch.empty_like(y)
        for fold in range(_FOLDS):
            network, out = copy.deepcopy(self.parts.network), folds == fold
            self._train_network(network, TensorData(x[~out], y[~out]), *validation)
            logits[out] = self._all_logits(network, x[out])
        self._train_network(self.parts.network, training, *validation)
        energy, held_logits = self.parts.energy, self._all_logits(self.parts.network, validation[0])

        def tuned(steps: int) -> tuple[Tensor, float]:
            return _best_f1(energy.minimize(held_logits, steps).sigmoid(), validation[1])

        def objective(batch: Batch, generator: torch.Generator, fraction: float) -> Tensor:
            """The truth must beat the best rival by a margin for each label that differs."""
            with torch.no_grad():
                rival = energy.minimize(batch.x + _MARGIN * (1 - 2 * batch.y), self.steps).sigmoid()
            cost = _MARGIN * (rival - batch.y).abs().sum(1)
            return -(cost + energy(batch.x, batch.y) - energy(batch.x, rival)).relu()

        self._climb(energy, objective, TensorData(logits, y), 1e-2, lambda: tuned(self.steps)[0])
        self.parts.thresholds.copy_(y.new_tensor([tuned(0)[1], tuned(self.steps)[1]]))
        self.parts.examples.copy_(logits[torch.arange(_EXAMPLES, device=x.device) % len(logits)])

    def _train_network(self, network: nn.Module, data: Data, x: Tensor, y: Tensor) -> None:
        def objective(batch: Batch, generator: torch.Generator, fraction: float) -> Tensor:
            return Bits(self._logits(network, batch.x)).log_prob(batch.y).sum(1)

        def judge() -> Tensor:
            return _best_f1(self._all_logits(network, x).sigmoid(), y)[0]

        self._climb(network, objective, data, 2e-3, judge)


def _best_f1(relaxed: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """Each row's F1 at the threshold with the best mean, and that threshold. Of equals, it is the
    nearest to a half."""
    thresholds = [n / 100 for n in sorted([1, 2, 3, *range(5, 100, 5)], key=lambda n: abs(n - 50))]
    scores = torch.stack([_f1(relaxed >= threshold, labels) for threshold in thresholds])
    best = int(scores.mean(1).argmax())
    return scores[best], thresholds[best]


def _labels(y: Any) -> Tensor:
    labels = as_rows(y, "labels")
    refuse(labels, (labels != 0) & (labels != 1), "a column of 0 and 1 for each label")
    return labels


def _f1(predicted: Tensor, labels: Tensor) -> Tensor:
    """A row with no labels, and none predicted, scores one."""
    return (2 * (predicted * labels).sum(1) / (predicted + labels).sum(1)).nan_to_num(1.0)
