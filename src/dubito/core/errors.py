"""The library's own errors, and the checks of settings that every module needs."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class UnavailableError(ValueError):
    """A likelihood or method cannot give what was asked of it."""


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but None or a whole number of at least `least`."""
    if value is not None:
        require_count(name, value, least)


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")


def check_positive(name: str, value: object) -> None:
    """Refuse anything but None or a finite number above zero."""
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number above zero, got {value!r}.")


def check_nonnegative(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number, zero or more; got {value!r}.")


def check_share(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise ValueError(f"{name} must be a share from 0 to 1, got {value!r}.")


def check_seed(seed: object) -> None:
    if not isinstance(seed, Integral):
        raise TypeError(f"seed must be a whole number, got {seed!r}.")


def check_kind(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"The {name} must be an instance such as {example}, got {value!r}.")


def check_level(name: str, value: float) -> None:
    """Refuse anything outside the open unit interval."""
    if not (hasattr(value, "__float__") and 0 < value < 1):
        raise ValueError(f"{name} must lie strictly between 0 and 1, such as 0.9; got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
