"""What the Boltzmann models share: training by contrast, log Z, samples and a classifier."""

import copy
import dataclasses
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.core.data import Batch, TensorData
from dubito.core.distributions import check_labels
from dubito.core.errors import UnavailableError, check_count, require_count
from dubito.core.randomness import stream
from dubito.core.rows import as_rows
from dubito.generative.bits import Bits, uniform_like
from dubito.generative.contrast import Contrast
from dubito.generative.layers import Layers
from dubito.generative.model import Estimate, Generative, paired
from dubito.generative.networks import Parts, in_blocks
from dubito.generative.partition import Halves
from dubito.generative.reading import labelled
from dubito.methods.sampling.annealing import log_mean_weight
from dubito.nn import MLP

_MOST_CLASSES = 10_000


@dataclass(kw_only=True, eq=False)
class Boltzmann(Generative):
    """A model of bits. `hidden` gives the hidden layers' sizes: by default the number of columns,
    from 8 to 500. Each training step takes `sweeps` Gibbs sweeps, of chains that are `persistent`
    or else start at the data. `tuning_epochs` is the classifier's own `epochs`."""

    hidden: int | Sequence[int] | None = None
    sweeps: int = 1
    persistent: bool = True
    tuning_epochs: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("sweeps", self.sweeps)
        check_count("tuning_epochs", self.tuning_epochs)
        for size in self._hidden(1) or [0]:
            require_count("Each size in hidden", size)
        # Hidden states in the model's shares, if its chains cannot move between clusters.
        self._starts: Tensor | None = None

    @abstractmethod
    def _log_unnormalized(self, rows: Tensor) -> Tensor: ...

    def fit(self, x: Any, y: Any = None) -> Self:
        """Fit to rows of any shape: an array, a frame, a `Dataset` or a loader. Values between 0
        and 1 are taken as chances. Given classes `y`, this goes on to `fine_tune`."""
        if y is None:
            return self._fit(x, "binary")
        x, y = labelled(x, y)
        return self._fit(x, "binary", *_classes(y))

    @torch.inference_mode(False)
    def fine_tune(self, x: Any, y: Any = None) -> Self:
        """Train a copy of the machine as a classifier, leaving the density as it is. Classes count
        from 0, with -100 for none. Without `y`, `x` is a `Dataset` or loader of pairs."""
        x, y = labelled(x, y)
        labels, classes = _classes(y)
        data = paired(self.layout.read(x, shades=True), labels)
        with self._replaced(dataclasses.replace(self.layout, targets=classes)) as twin:
            twin.parts.machines, twin._log_partition = self.parts.machines, self._log_partition
            twin._tune(data)
        return self

    def log_partition(
        self, *, exact: bool | None = None, chains: int | None = None, steps: int | None = None
    ) -> Estimate:
        """log Z, which `log_prob` uses from then on. By default it is `exact` where that is quick,
        and otherwise from `chains` annealed over `steps` sweeps. A standard error near 1 calls for
        more steps."""
        check_count("chains", chains, least=2)
        check_count("steps", steps)
        halves, generator = Halves(self.parts.machines[-1]), self._stream("partition")
        if exact or (exact is None and halves.quick_to_enumerate):
            self._log_partition = Estimate(halves.enumerated(), 0.0)
        else:
            chains, steps = chains or halves.usual_chains, steps or halves.usual_steps
            log_weights = halves.annealed(chains, steps, generator, self.progress)[1]
            self._log_partition = Estimate(*log_mean_weight(log_weights))
        return self._log_partition

    def log_prob(self, x: Any) -> Tensor:
        """Exact for an RBM, and a lower bound for the deep models, up to the error of log Z."""
        values = in_blocks(self._log_unnormalized, self.layout.read(x), values=self._values)
        return values - (self._log_partition or self.log_partition()).value

    def sample(self, n: int, seed: int = 0, steps: int | None = None) -> Tensor:
        """The ends of `n` separate chains, each annealed over `steps` sweeps. Where `fit` found
        clusters that chains cannot leave, they start in those instead, in the model's shares."""
        check_count("steps", steps)
        zeros, generator = self._zeros(n, 1), self._stream("sample", seed)
        *lower, top = self.parts.machines
        halves = Halves(top)
        sweeps = steps or halves.usual_steps // 5

        def draw(zeros: Tensor) -> Tensor:
            if self._starts is None:
                rows = halves.annealed(len(zeros), sweeps, generator, self.progress)[0]
            else:
                chosen = (len(self._starts) * uniform_like(zeros[:, 0], generator)).long()
                rows = halves.swept(self._starts[chosen].to(zeros), sweeps, generator)
            for machine in reversed(lower):
                rows = Bits(machine.field([rows, rows], 0)).sample(generator)
            return rows

        return self.layout.written(in_blocks(draw, zeros, values=self._values))

    def transform(self, x: Any) -> Tensor:
        """The means of the last hidden layer, before any fine-tuning."""
        rows, machines = self.layout.read(x, shades=True), self.parts.machines
        return in_blocks(lambda rows: _upward(machines, rows, 25), rows, values=self._values)

    def predict_proba(self, x: Any) -> Tensor:
        """The fine-tuned classifier's probabilities (rows, classes)."""
        if not self.layout.targets:
            raise UnavailableError(
                "This model was fitted without labels. Call fit(x, y) or fine_tune(x, y)."
            )
        rows = self.layout.read(x, shades=True)
        return in_blocks(self._logits, rows, values=self._values).softmax(1)

    def predict(self, x: Any) -> Tensor:
        """Each row's likeliest class."""
        return self.predict_proba(x).argmax(1)

    def saved_state(self) -> dict[str, Any]:
        return super().saved_state() | ({} if self._starts is None else {"starts": self._starts})

    @classmethod
    def from_saved_state(cls, *given: Any, starts: Tensor | None = None, **state: Any) -> Self:
        model = super().from_saved_state(*given, **state)
        model._starts = starts
        return model

    def _hidden(self, width: int, depth: int = 2) -> list[Any]:
        if self.hidden is None:
            return [min(500, max(8, width))] * depth
        return list(self.hidden) if isinstance(self.hidden, Sequence) else [self.hidden] * depth

    @property
    def _values(self) -> int:
        return sum(sum(machine.sizes) for machine in self.parts.machines)

    def _layers(self, sizes: Sequence[int]) -> Layers:
        return Layers(sizes, stream(self.seed, "weights")).to(self.layout.gap)

    def _parts(self, shapes: Sequence[Sequence[int]], features: int) -> nn.Module:
        machines = nn.ModuleList(map(self._layers, shapes))
        if not self.layout.targets:
            return Parts(machines=machines)
        head = MLP([features, self.layout.targets], seed=self.seed)
        classifier = Parts(machines=nn.ModuleList(map(self._layers, shapes)), head=head)
        return Parts(machines=machines, classifier=classifier)

    def _features(self, machines: Any, rows: Tensor) -> Tensor:
        return _upward(machines, rows, 1)

    def _logits(self, rows: Tensor) -> Tensor:
        classifier = self.parts.classifier
        return classifier.head(self._features(classifier.machines, rows))

    def _train(self, data: TensorData) -> None:
        self._starts = None
        self._train_density(data.whole.x)
        if self.layout.targets:
            self._tune(data)

    def _train_density(self, rows: Tensor) -> None:
        self._stack(self.parts.machines, rows, [1] * (len(self.parts.machines) + 1))

    def _stack(
        self, machines: Sequence[Layers], rows: Tensor, gains: Sequence[int], share: float = 1.0
    ) -> None:
        """Greedy training of restricted machines, each on the last one's hidden units."""
        for number, machine in enumerate(machines):
            contrast = Contrast(machine, rows, gains[number : number + 2])
            contrast.start_from(rows.mean(0))
            self._contrast(contrast, rows, share)
            if number < len(machines) - 1:
                rows = contrast.chances([rows], 1)

    def _contrast(self, contrast: Contrast, rows: Tensor, share: float, pace: float = 1.0) -> None:
        """Train for a `share` of the epochs, at `pace` times the learning rate."""
        data = TensorData(rows, rows)
        rate = self.learning_rate or min(0.03, 0.15 / math.sqrt(max(contrast.layers.sizes[1:])))
        epochs, generator = math.ceil(share * self._epochs(data)), self._stream("contrast")
        start = copy.deepcopy(contrast.layers.state_dict())

        def run(weighted: bool) -> None:
            steps = self._steps(data, [contrast.theta], epochs)
            contrast.run(steps, pace * rate, self.sweeps, self.persistent, generator, weighted)

        if self._starts is None:  # Once one layer is stuck, those after it will be.
            run(weighted=False)
            if not (self.persistent and contrast.survey(rows, 256, generator).misjudged):
                return
            contrast.layers.load_state_dict(start)
        run(weighted=True)
        self._starts = contrast.survey(rows, 1024, generator).odd_draws(generator)

    def _tune(self, data: TensorData) -> None:
        def objective(batch: Batch, generator: torch.Generator, fraction: float) -> Tensor:
            rows = uniform_like(batch.x, generator).lt_(0.8).mul_(batch.x).div_(0.8)  # dropout
            return -functional.cross_entropy(self._logits(rows), batch.y, reduction="none")

        classifier, data = self.parts.classifier, data.subset((data.targets >= 0).nonzero()[:, 0])
        classifier.machines.load_state_dict(self.parts.machines.state_dict())
        self._climb(classifier, objective, data, 5e-3, epochs=self.tuning_epochs)


def _upward(machines: Sequence[Layers], rows: Tensor, sweeps: int) -> Tensor:
    for machine in machines:
        rows = machine.mean_field(rows, sweeps)[-1]
    return rows


def _classes(y: Any) -> tuple[Tensor, int]:
    """Checked labels, and how many classes there are."""
    labels = as_rows(y, "labels")
    check_labels(labels, _MOST_CLASSES)
    if labels.shape[1] != 1 or labels.max() < 1:
        raise ValueError(
            f"The labels have shape {tuple(labels.shape)} and reach {float(labels.max()):g}. "
            "Give one class for each row, of two or more that are numbered from 0."
        )
    return labels[:, 0].long(), int(labels.max()) + 1
