"""Log densities of a tile of rows. Each overwrites the network's outputs with their gradients."""

import math
from collections.abc import Iterator
from typing import NamedTuple, get_args, get_type_hints

import numpy as np
from scipy.special import betaln

from dubito.fused.compiling import PANEL, Floats, Integer, Real
from dubito.fused.elementary import exp, log, log1p, softplus
from dubito.fused.products import Tile
from dubito.fused.spec import Head
from dubito.fused.tracing import (
    DOUBLE,
    FLOAT,
    Pointer,
    Value,
    Variable,
    at_least,
    convert,
    loop,
    when,
    where,
)

_FAMILY = {name: i for i, name in enumerate(get_args(get_type_hints(Head)["family"]))}
_SCALE = {name: i for i, name in enumerate(get_args(get_type_hints(Head)["scale"]))}


class HeadPlan(NamedTuple):
    family: Integer
    scale: Integer
    log_std: Floats
    log_floor: Floats
    df: Real
    constant: Real  # of a continuous target's log density
    scales_at: Integer  # where the learned log scales start in the parameter vector


def plan_head(head: Head, targets: int, outputs: int, weights: int, parameters: int) -> HeadPlan:
    continuous = head.family in ("gaussian", "student")
    scales = targets if continuous and head.scale == "learned" else 0
    needed = targets * (2 if continuous and head.scale in ("exp", "softplus") else 1)
    if targets != 1 if head.family == "categorical" else outputs != needed:
        raise ValueError(
            f"A {head.family} head cannot read {targets} targets with {outputs} outputs."
        )
    if weights + scales > parameters:
        raise ValueError(
            f"The layers and the head need {weights + scales} parameters, "
            f"but the prior covers {parameters}."
        )
    with np.errstate(divide="ignore"):
        log_std = np.log(np.full(targets, 1.0 if head.std is None else head.std))
        log_floor = np.log(np.full(targets, 0.0 if head.floor is None else head.floor))
    df, constant = head.df or 1.0, -0.5 * math.log(2 * math.pi)
    if head.family == "student":
        constant = -0.5 * math.log(df) - betaln(0.5, df / 2)
    return HeadPlan(
        _FAMILY[head.family],
        _SCALE[head.scale],
        log_std.astype(np.float32),
        log_floor.astype(np.float32),
        df,
        constant,
        parameters - scales,
    )


class Density:
    """The running log density of all rows seen, and of the gradient for the head's parameters."""

    def __init__(self, plan: HeadPlan, theta: Pointer, gradient: Pointer) -> None:
        self.plan, self.theta, self.gradient = plan, theta, gradient
        self.value = Variable(0, DOUBLE, PANEL)
        self.weight = Variable(0, DOUBLE)  # of the continuous targets, for their constants

    def add(self, outputs: Tile, targets: Tile, panels: Value) -> None:
        """`targets` is followed by the rows' weights, and then by a constant for each row."""
        family = self.plan.family
        with when((family == _FAMILY["gaussian"]) | (family == _FAMILY["student"])):
            self._continuous(outputs, targets, panels)
        with when(family == _FAMILY["categorical"]):
            for panel in loop(0, panels):
                self._categorical(outputs.at(panel), outputs.features, targets.at(panel))
        with when(family == _FAMILY["bernoulli"]):
            for output, y, weight in _cells(outputs, targets, panels):
                logit, weight = output[0, PANEL], where(y < 0, 0, weight)
                surprise, slope = softplus(-abs(logit))
                miss = where(logit > 0, y - 1, y)
                self._record(weight, miss * logit - surprise)
                output[0, PANEL] = _weigh(weight, miss + where(logit > 0, slope, -slope))
        with when(family == _FAMILY["poisson"]):
            for output, y, weight in _cells(outputs, targets, panels):
                rate = exp(output[0, PANEL])
                self._record(weight, y * output[0, PANEL] - rate)
                output[0, PANEL] = _weigh(weight, y - rate)
            for panel in loop(0, panels):
                after = targets.at(panel, targets.features)
                self._record(after[0, PANEL], after[PANEL, PANEL])

    def finish(self) -> Value:
        return self.value.value.sum() + self.weight.value * self.plan.constant

    def _record(self, weight: Value, density: Value) -> None:
        self.value.value += convert(_weigh(weight, density), DOUBLE)

    def _categorical(self, logits: Pointer, classes: Value, targets: Pointer) -> None:
        label = targets[0, PANEL]
        weight = where(label < 0, 0, targets[PANEL, PANEL])
        top, total, picked = (Variable(v, FLOAT, PANEL) for v in (-math.inf, 0, math.nan))
        for c in loop(0, classes):
            top.value = at_least(logits[c * PANEL, PANEL], top.value)
        for c in loop(0, classes):
            shifted = logits[c * PANEL, PANEL] - top.value
            picked.value = where(label == c, shifted, picked.value)
            logits[c * PANEL, PANEL] = odds = exp(shifted)
            total.value += odds
        self._record(weight, picked.value - log(total.value))
        share = 1 / total.value
        for c in loop(0, classes):
            error = where(label == c, 1, 0) - logits[c * PANEL, PANEL] * share
            logits[c * PANEL, PANEL] = _weigh(weight, error)

    def _continuous(self, outputs: Tile, targets: Tile, panels: Value) -> None:
        plan, count = self.plan, targets.features
        learned = plan.scale == _SCALE["learned"]
        modelled = (plan.scale == _SCALE["exp"]) | (plan.scale == _SCALE["softplus"])
        df = convert(plan.df, FLOAT)
        for t in loop(0, count):
            log_s = Variable(plan.log_std[t], FLOAT, PANEL)
            with when(learned):
                log_s.value = self.theta[plan.scales_at + t]
            by_scale, weights = (Variable(0, FLOAT, PANEL) for _ in range(2))
            for panel in loop(0, panels):
                mean, raw = outputs.at(panel, t), outputs.at(panel, count + t)
                weight = targets.at(panel, count)[0, PANEL]
                link_slope = Variable(1, FLOAT, PANEL)
                with when(modelled):
                    log_s.value = raw[0, PANEL]
                with when(plan.scale == _SCALE["softplus"]):
                    s, slope = softplus(log_s.value)
                    linear = log_s.value < -20  # where log softplus(x) = x, before it underflows
                    link_slope.value = where(linear, 1, slope / s)
                    log_s.value = where(linear, log_s.value, log(s))
                # log sqrt(s² + floor), without forming s², which overflows early.
                gap = 2 * log_s.value - plan.log_floor[t]
                excess, minor = softplus(-abs(gap))
                log_scale = at_least(log_s.value, 0.5 * plan.log_floor[t]) + 0.5 * excess
                inverse = exp(-log_scale)
                z = (targets.at(panel, t)[0, PANEL] - mean[0, PANEL]) * inverse
                density, pull = Variable(-0.5 * z * z, FLOAT, PANEL), Variable(z, FLOAT, PANEL)
                with when(plan.family == _FAMILY["student"]):
                    density.value = -0.5 * (df + 1) * log1p(z * z * (1 / df))
                    pull.value = z * ((df + 1) / (df + z * z))
                self._record(weight, density.value - log_scale)
                weights.value += weight
                mean[0, PANEL] = _weigh(weight, pull.value * inverse)
                share = where(gap > 0, 1 - minor, minor) * link_slope.value
                error = _weigh(weight, (pull.value * z - 1) * share)
                by_scale.value += error
                with when(modelled):
                    raw[0, PANEL] = error
            self.weight.value += convert(weights.value, DOUBLE).sum()
            with when(learned):
                self.gradient[plan.scales_at + t] += by_scale.value.sum()


def _weigh(weight: Value, value: Value) -> Value:
    """Padding and ignored rows add nothing, even where their value is infinite."""
    return where(weight == 0, 0, weight * value)


def _cells(outputs: Tile, targets: Tile, panels: Value) -> Iterator[tuple[Pointer, Value, Value]]:
    for panel in loop(0, panels):
        weight = targets.at(panel, targets.features)[0, PANEL]
        for t in loop(0, targets.features):
            yield outputs.at(panel, t), targets.at(panel, t)[0, PANEL], weight
