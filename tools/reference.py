"""Shapes the source's docstrings into the manual's API reference. `zensical.toml` loads this."""

import re
from typing import Any

import griffe

# Users give instances of these classes' subclasses to dubito, which alone calls their methods.
_INTERFACES = {"Emission", "Kernel", "Layer", "Likelihood", "Method", "Part", "Prior", "Solver"}
_FOR_USERS = {"__init__", "kept", "relevance"}
_DOCTEST = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)


class Reference(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Markdown would take a doctest for a quotation."""
        if obj.docstring:
            obj.docstring.value = _DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        bases = cls.mro()
        internal = _INTERFACES & {base.name for base in bases}
        for name, member in cls.members.items():
            if internal and name not in _FOR_USERS:
                member.docstring = None  # which leaves it out
            elif not member.docstring and name != "__init__":
                overridden = (base.members[name] for base in bases if name in base.members)
                member.docstring = next((m.docstring for m in overridden if m.docstring), None)
        if "Likelihood" in internal and "__init__" in cls.members:
            # Fields that are kept out of the repr hold what `adapt` finds, and are not settings.
            init, fields = cls.members["__init__"], cls.all_members
            settings = (p for p in init.parameters if not _is_hidden(fields.get(p.name)))
            init.parameters = griffe.Parameters(*settings)


def _is_hidden(field: Any) -> bool:
    return field is not None and "repr=False" in str(field.value)
