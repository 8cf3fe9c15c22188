"""The default model of a table, as a function of the table's size and nothing else."""

import math
from dataclasses import dataclass
from typing import final

from dubito.core.errors import check_choice
from dubito.methods import MAP, SGHMC, Microcanonical
from dubito.tables.examples import Examples
from dubito.tables.logarithm import suits_logarithms

EFFORTS = {"quick": 1 / 8, "default": 1.0, "best": 6.0}  # shares of the default's work

# Work is counted in rows x parameters, of which a core does some 4e10 in a second. So the result
# does not depend on the machine's speed, as it would if the budget were time.
_SECOND = 4e10
_MOST_INPUT_VALUES = 4e8
_MOST_VIEWED_VALUES = 2e7  # past which chains share one copy of the inputs
_BATCH = 128
_RAMPS = ((1500, 16), (20, 8), (4, 4), (0, 0))  # by the rows that there are for each number


@final
@dataclass(frozen=True)
class Design:
    """One chain's network."""

    activation: str = "gelu"
    varying_noise: bool = True
    logarithm: bool = False  # of the target, with normal noise
    placed_ramps: bool = False  # at thresholds that the classes show, in place of the quantiles
    even_ramps: bool = False  # scaled to one variance, so that a rare threshold can have its effect
    column_scales: bool = True  # whether the prior learns a scale for each column, or one for all


# For classes: chains that see the columns differently err differently, and their mix gains.
_UNLIKE = (
    Design(even_ramps=True),
    Design("relu", even_ramps=True),
    Design(placed_ramps=True),
    Design("relu", column_scales=False),
)


@final
@dataclass(frozen=True)
class Recipe:
    """Every setting of the default. `benchmarks.tuning` compares changes to them."""

    designs: tuple[Design, ...]
    hidden: tuple[int, ...]
    ramps: int
    work: float  # for all chains together
    most_steps: int  # of a chain
    draws: int  # from each chain
    energy: float  # variance of the energy error, for each row
    preconditioning: float
    rate: float  # of the Gamma prior on each learned factor of precision
    shape: float = 2.0
    variance: float = 4.0  # of a unit's input, before those factors
    decoherence: float = 150
    pilot: float = 0.35  # the share of the work that is done without the held-out rows
    swap_gain: float = 0.04  # held-out nats a row, for which one chain gives way to another

    @classmethod
    def choose(cls, examples: Examples, effort: str, free: bool = True) -> "Recipe":
        """`free` says that the likelihood is the recipe's to choose."""
        check_choice("effort", effort, EFFORTS)
        rows, share = len(examples), EFFORTS[effort]
        numbers, categories = examples.cells.numbers.shape[1], examples.cells.codes.shape[1]
        labels = examples.classes is not None
        outputs = len(examples.classes) if examples.classes is not None else examples.y[0].size

        width = 16 if rows < 2500 else 32 if rows < 20_000 else 48
        width = max(width, min(8 * math.ceil(3 * outputs / 8), 96))
        ramps = next(count for least, count in _RAMPS if rows >= least * numbers)
        ramps = min(ramps, int(_MOST_INPUT_VALUES / rows / max(numbers, 1)) - 1)
        cells = rows * (numbers + 0.3 * categories)
        seconds = min(0.7 + 1.2e-4 * cells, 0.05 * math.sqrt(cells) + 2)
        # Networks with constant noise weigh all rows alike, which gives the better mean.
        logarithm = free and not labels and suits_logarithms(examples.y)
        steady = Design(varying_noise=False), Design("relu", False, logarithm)
        designs = (Design(), Design("relu"), *steady)
        if labels and ramps and rows * (numbers * ramps + 10 * categories) <= _MOST_VIEWED_VALUES:
            designs = _UNLIKE
        # With more columns than rows, few of them can matter much.
        crowding = min(1.0, rows / (numbers + categories))
        return cls(
            designs=designs * (2 if effort == "best" else 1),
            hidden=(width,) * (2 if rows < 20_000 else 3),
            ramps=ramps,
            work=share * seconds * _SECOND,
            most_steps=round(12_000 * min(share, 3)),
            draws=16 if effort == "quick" else 32,
            energy=0.003 if labels else 0.03 if rows < 2500 else 0.1,
            preconditioning=-0.25 if labels else -0.5,
            rate=(0.5 if labels else 0.1) * math.sqrt(crowding),
        )

    def warm_start(self, rows: int) -> MAP:
        batches = math.ceil(rows / _BATCH)
        steps = min(1000, max(50, self.most_steps // 60, 10 * batches))
        return MAP(epochs=math.ceil(steps / batches), batch_size=_BATCH, learning_rate=0.01)

    def sampler(
        self, rows: int, parameters: int, share: float, warmup: float
    ) -> Microcanonical | SGHMC:
        """For one chain, with `share` of its work. Minibatches take over where the work buys too
        few steps on all the rows."""
        passes = self.work / len(self.designs) / (rows * parameters)
        if passes < 1000 and rows >= 4000:
            epochs = max(1, round(share * passes / 1.5))
            return SGHMC(
                epochs=epochs,
                batch_size=2 * _BATCH,
                draws=self.draws,
                warmup=warmup,
                step_size=10,
                exploration=0.04,  # much more, and the batches' noise overheats a wide network
            )
        steps = min(self.most_steps, max(self.most_steps / 12, passes))
        return Microcanonical(
            steps=round(share * steps),
            draws=self.draws,
            warmup=warmup,
            energy_variance=self.energy * rows / parameters,
            decoherence=self.decoherence * max(1, math.sqrt(rows / 1000)),
            preconditioning=self.preconditioning,
        )
