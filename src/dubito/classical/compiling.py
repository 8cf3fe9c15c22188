"""How the recursions are compiled.

Numba's cache notices edits only in a function's own file, so no compiled function calls one in
another file.
"""

from collections.abc import Callable
from typing import Any

import numba

from dubito.fused.caching import cached


def compiled(function: Callable[..., Any], **changes: Any) -> Any:
    """Compile on first use. Sums may be reordered, but infinities and NaN keep their meaning."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
    return cached(numba.njit, function, **options | changes)


def compiled_in_order(function: Callable[..., Any]) -> Any:
    """For arithmetic that must round alike whatever the lengths of its loops."""
    return compiled(function, fastmath=False)


def compiled_counting(function: Callable[..., Any]) -> Any:
    """For code that needs Numba's allocator although its callers have none."""
    return compiled(function, _nrt=True)


def compiled_bare(function: Callable[..., Any]) -> Any:
    """For code that allocates nothing. It then counts no references to its arrays, which with
    small matrices would take most of the time. `_nrt` is not in Numba's manual; the tests of the
    recursions pass with it on Numba 0.61 and 0.68."""
    return compiled(function, _nrt=False)


def compiled_step(function: Callable[..., Any]) -> Any:
    """For a part of such code, to be inlined there."""
    return compiled(function, _nrt=False, forceinline=True)
