"""Keeping Numba's machine code on disk, wherever that can be done."""

from collections.abc import Callable
from typing import Any


def cached(decorator: Callable[..., Any], function: Any, *signature: Any, **options: Any) -> Any:
    """Apply one of Numba's decorators. Its cache goes to `NUMBA_CACHE_DIR`, beside the source, or
    to the user's own folder. If none can be written, each process compiles for itself."""
    try:
        return decorator(*signature, cache=True, **options)(function)
    except (RuntimeError, OSError):
        return decorator(*signature, **options)(function)
