"""The No-U-Turn sampler (Hoffman and Gelman 2014), with the multinomial choice and the criterion
of Betancourt (2017), built one leaf at a time (Phan et al. 2019).

The trajectory always grows forwards from its tip. To grow the other way, its ends change places
and its momenta change sign.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, final

from torch import Tensor

from dubito.core.errors import check_count, check_level
from dubito.core.model import Start
from dubito.methods.sampling.adjusted import DIVERGENT, Walk, sample_adjusted
from dubito.methods.sampling.back_ends import runs_compiled
from dubito.methods.sampling.budget import affordable_gradients
from dubito.methods.sampling.chains import Chains, Target, dot
from dubito.methods.sampling.hmc import leapfrog
from dubito.methods.sampling.isokinetic import Point
from dubito.methods.sampling.posterior import ChainsPosterior
from dubito.methods.sampling.sampler import Sampler

_NO_WEIGHT = -1e30  # in logs
_DEEPEST = 15


@final
@dataclass(frozen=True, kw_only=True)
class NUTS(Sampler):
    """Trajectories on the gradient of all the data, which double until they turn back.

    Args:
        steps: Trajectories for each chain, the warm-up included.
        max_depth: How often one may double. It takes fewer than 2^max_depth gradients.
        acceptance: The mean chance of acceptance to aim at.
    """

    steps: int | None = None
    max_depth: int | None = None
    acceptance: float = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps, least=2)
        check_count("max_depth", self.max_depth)
        if (self.max_depth or 0) > _DEEPEST:
            raise ValueError(f"max_depth can be {_DEEPEST} at most, got {self.max_depth}.")
        check_level("acceptance", self.acceptance)

    @property
    def exact(self) -> bool:
        return True

    def sample(self, start: Start) -> ChainsPosterior:
        budget = affordable_gradients(start.model, effort=25 if runs_compiled(start.model) else 8)
        steps = min(1000, max(20, min(100, budget // 8), budget // 64))
        depth = max(2, round(math.log2(budget / steps)))
        return sample_adjusted(
            type(self).__name__,
            start,
            partial(Tree.starting, depth=self.max_depth or depth),
            _grow,
            steps=self.steps or steps,
            warmup=self.warmup,
            draws=self.count_draws(start.model),
            acceptance=self.acceptance,
        )


class Opening(NamedTuple):
    """The first leaf of the open subtree of one size."""

    momentum: Tensor
    total: Tensor  # of the momenta before it, and half of its own


class Counts(NamedTuple):
    energy: Tensor  # at the start
    log_weight: Tensor  # of the trajectory, without the growing branch
    branch_log_weight: Tensor
    branch_size: Tensor  # when complete
    leaf: Tensor  # within the branch
    leaps: Tensor
    acceptance: Tensor  # summed over the leaps
    turned: Tensor


class Tree(NamedTuple):
    """`walk.point` is the choice so far, and `candidate` the choice within the growing branch."""

    walk: Walk
    tip: Point
    tail: Point
    candidate: Point
    momentum: Tensor
    tail_momentum: Tensor
    total: Tensor  # of all momenta
    openings: tuple[Opening, ...]  # for sizes 2, 4, 8, ...
    counts: Counts

    @classmethod
    def starting(cls, chains: Chains, walk: Walk, depth: int) -> "Tree":
        tip, tail, candidate = (Point.at_start(chains) for _ in range(3))
        momentum, tail_momentum, total = (chains.vector() for _ in range(3))
        openings = tuple(Opening(chains.vector(), chains.vector()) for _ in range(depth - 1))
        counts = Counts(*(chains.number(0, precise=True) for _ in Counts._fields))
        return cls(walk, tip, tail, candidate, momentum, tail_momentum, total, openings, counts)

    @property
    def position(self) -> Tensor:
        return self.walk.point.position

    @property
    def remaining(self) -> Tensor:
        return self.walk.remaining


def _grow(target: Target, tree: Tree) -> None:
    """Add one leaf."""
    walk, tip, _, candidate, momentum, tail_momentum, total, openings, counts = tree
    noise, fresh = target.normal(momentum), walk.fresh > 0
    direction, within, between = (target.uniform(walk.fresh) for _ in range(3))
    for _ in target.when(fresh):
        _plant(tree, noise, fresh)
    reversing = (counts.leaf < 1) & (direction < 0.5)
    for _ in target.when(reversing):
        _reverse(tree, reversing)

    leapfrog(target, tip, momentum, walk)
    error = dot(momentum, momentum) / 2 - tip.log_density - counts.energy
    sound = error.isfinite() & (error < DIVERGENT)
    log_weight = (-error).where(sound, _NO_WEIGHT)
    counts.leaps.add_(1)
    counts.acceptance.add_(log_weight.clamp_max(0.0).exp())
    earlier = counts.branch_log_weight.where(counts.leaf > 0, _NO_WEIGHT)
    counts.branch_log_weight.copy_(_log_add(earlier, log_weight))
    chosen = within <= (log_weight - counts.branch_log_weight).exp()
    for _ in target.when(chosen):
        candidate.take(tip, where=chosen)

    _check_subtrees(target, tree)
    total.add_(momentum)
    counts.leaf.add_(1)
    valid = sound & (counts.turned < 1)
    complete = valid & (counts.leaf >= counts.branch_size)
    deepest = counts.branch_size >= 2 ** len(openings)
    for _ in target.when(complete):
        # The new branch is favoured over the old trajectory, which moves the chain further.
        ratio = (counts.branch_log_weight - counts.log_weight).clamp_max(0.0).exp()
        walk.point.take(candidate, where=complete & (between < ratio) & (walk.remaining > 0))
        joined = _log_add(counts.log_weight, counts.branch_log_weight)
        counts.log_weight.copy_(joined.where(complete, counts.log_weight))
        span = total - (momentum + tail_momentum) / 2
        counts.turned.add_(complete & _turns(span, tail_momentum, momentum))
        counts.branch_size.add_(counts.branch_size.where(complete, 0.0))
        counts.leaf.copy_(counts.leaf.where(~complete, 0.0))

    stopped = ~sound | (counts.turned > 0)
    acceptance = counts.acceptance / counts.leaps
    ended = walk.conclude(target, stopped | (complete & deepest), acceptance, counts.leaps, ~sound)
    walk.ledger.cut_short.add_(ended & ~stopped)


def _plant(tree: Tree, noise: Tensor, fresh: Tensor) -> None:
    point, counts = tree.walk.point, tree.counts
    tree.tip.take(point, where=fresh)
    tree.tail.take(point, where=fresh)
    for vector in (tree.momentum, tree.tail_momentum, tree.total):
        vector.copy_(noise.where(fresh, vector))
    energy = (dot(noise, noise) / 2 - point.log_density).where(fresh, counts.energy)
    for number in counts:
        number.copy_(number.where(~fresh, 0.0))
    counts.energy.copy_(energy)
    counts.branch_size.add_(fresh)


def _reverse(tree: Tree, where: Tensor) -> None:
    """Between branches the candidate is free, and holds what changes places."""
    spare = tree.candidate
    spare.take(tree.tip, where)
    tree.tip.take(tree.tail, where)
    tree.tail.take(spare, where)
    spare.gradient.copy_(tree.momentum.where(where, spare.gradient))
    tree.momentum.copy_((-tree.tail_momentum).where(where, tree.momentum))
    tree.tail_momentum.copy_((-spare.gradient).where(where, tree.tail_momentum))
    tree.total.copy_((-tree.total).where(where, tree.total))


def _check_subtrees(target: Target, tree: Tree) -> None:
    """Note the subtrees that begin at the new leaf, and test those that end at it."""
    momentum, counts = tree.momentum, tree.counts
    total = tree.total + momentum / 2
    for level, opening in enumerate(tree.openings, 1):
        size = 2**level
        phase = (counts.leaf / size).frac() * size
        begins, ends = (phase < 1) & (counts.branch_size >= size), phase >= size - 1
        for _ in target.when(begins):
            opening.momentum.copy_(momentum.where(begins, opening.momentum))
            opening.total.copy_(total.where(begins, opening.total))
        for _ in target.when(ends):
            counts.turned.add_(ends & _turns(total - opening.total, opening.momentum, momentum))


def _turns(span: Tensor, first: Tensor, last: Tensor) -> Tensor:
    return (dot(span, first) <= 0) | (dot(span, last) <= 0)


def _log_add(first: Tensor, second: Tensor) -> Tensor:
    return first.where(first > second, second) + (-(first - second).abs()).exp().log1p()
