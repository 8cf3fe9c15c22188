"""The promises that every method keeps.

Every exported method is held to all of them, unless a file in `entries/` says otherwise.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field

from dubito import methods, nn


@dataclass(frozen=True)
class Entry:
    name: str
    quick: object  # the method, with a short run
    default: object = None  # the method as users would run it on an untrained network
    refuses: Mapping[str, str] = field(default_factory=dict)  # zoo network: why
    uncertain: bool = True  # has epistemic uncertainty
    learns: bool = True  # promises less of it with more data
    wary: bool = True  # promises more of it away from the data
    whole_zoo: bool = False  # on every network in `make test`, not only in `make test-all`


def all_entries():
    package = importlib.import_module("tests.conformance.entries")
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    modules = [importlib.import_module(f"{package.__name__}.{name}") for name in sorted(names)]
    entries = [entry for module in modules for entry in module.ENTRIES]
    named = {type(entry.default) for entry in entries}
    return entries + [_plain_entry(kind) for kind in _exported_methods() if kind not in named]


def _exported_methods():
    exported = [getattr(module, name) for module in (methods, nn) for name in module.__all__]
    classes = [kind for kind in exported if inspect.isclass(kind) and not inspect.isabstract(kind)]
    return [kind for kind in classes if issubclass(kind, methods.Method)]


def _plain_entry(kind):
    return Entry(kind.__name__, kind(epochs=3) if hasattr(kind, "epochs") else kind(), kind())
