"""Every public feature at three sizes, beside a peer or a baseline. A module is an area."""

import ctypes
import gc
import importlib
import math
import os
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import added_gib, side_by_side


@dataclass(frozen=True)
class Feature:
    name: str
    prepare: Callable  # a size to two functions of nothing: ours, and the other side's
    sizes: tuple[int, ...]  # small, usual and ten times that; one, where size means nothing
    unit: str
    against: str
    is_peer: bool
    interface: str


def feature(name, sizes, unit="rows", *, peer=None, baseline=None, interface="Python"):
    """A peer does the same job. A baseline is a stated lesser job, such as a forward pass."""
    if (peer is None) == (baseline is None):
        raise ValueError(f"Give {name} either a peer or a baseline.")
    return lambda prepare: Feature(
        name, prepare, tuple(sizes), unit, peer or baseline, peer is not None, interface
    )


class Command:
    """A fresh process as one side of a feature. Its memory is that of the whole process."""

    def __init__(self, *arguments, **environment):
        self.arguments, self.environment, self.peak_gib = arguments, environment, 0.0

    def __call__(self):
        arguments = [str(argument) for argument in self.arguments]
        environment = os.environ | self.environment
        with subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                if found := re.search(r"VmHWM:\s*(\d+)", status):
                    self.peak_gib = int(found[1]) / 2**20
                time.sleep(0.005)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, arguments)


def _measured(ours, theirs, warm):
    """Seconds for each side, and our MiB. Quick calls are repeated, and slow ones made once."""
    if not warm:
        ours(), theirs()  # imports and compilation
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would hide what this call takes
    sides = {"ours": ours, "theirs": theirs}
    seconds = {}
    gib = added_gib(lambda: seconds.update(side_by_side({"ours": ours}, repeats=1, warm_up=0)))
    seconds |= side_by_side({"theirs": theirs}, repeats=1, warm_up=0)
    if (both := sum(seconds.values())) < 0.3:
        calls = max(1, min(100, int(0.02 / both)))
        seconds = side_by_side(sides, repeats=5 if both < 0.1 else 3, warm_up=0, calls=calls)
    return seconds["ours"], seconds["theirs"], 1024 * getattr(ours, "peak_gib", gib)


def _three(values, digits=2):
    rounded = (float(f"{value:.{digits}g}") for value in values)
    return " / ".join(f"{value:,.0f}" if value >= 10 else f"{value:g}" for value in rounded)


def measure(area):
    """A row for each feature of an area whose name matches the pattern in DUBITO_FEATURES."""
    found = []
    for value in vars(importlib.import_module(f"{__name__}.{area}")).values():
        items = value if isinstance(value, list) else [value]
        found += [item for item in items if isinstance(item, Feature)]
    for each in found:
        if not re.search(os.environ.get("DUBITO_FEATURES", ""), each.name):
            continue
        results = [
            _measured(*each.prepare(size), warm=k > 0 or each.interface == "shell")
            for k, size in enumerate(each.sizes)
        ]
        ours, theirs, mib = zip(*results, strict=True)
        speeds = [other / own for own, other in zip(ours, theirs, strict=True)]
        yield {
            "feature": each.name + ("" if each.interface == "Python" else f" ({each.interface})"),
            "sizes": f"{_three(each.sizes, 9)} {each.unit}",
            "ms": _three(1000 * seconds for seconds in ours),
            "MiB": _three(round(value) for value in mib),
            "growth": f"{math.log(ours[2] / ours[1], each.sizes[2] / each.sizes[1]):.1f}"
            if len(ours) > 2
            else "",
            "beside": each.against if each.is_peer else f"*{each.against}*",
            "speed": _three(speeds),
        }
