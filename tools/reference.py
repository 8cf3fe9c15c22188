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
        interfaces = _INTERFACES & {base.name for base in bases}
        for name, member in cls.members.items():
            if interfaces and name not in _FOR_USERS:
                member.docstring = None  # which leaves it out
            elif not member.docstring and name != "__init__":
                overridden = (base.members[name] for base in bases if name in base.members)
                member.docstring = next((m.docstring for m in overridden if m.docstring), None)
        if "Likelihood" in interfaces:
            _hide_findings(cls)
        elif cls.docstring and bases:
            _inherit_settings(cls, bases)


def _hide_findings(likelihood: griffe.Class) -> None:
    """Fields that are kept out of the repr hold what `adapt` finds, and are not settings."""
    if init := likelihood.members.get("__init__"):
        fields = likelihood.all_members.items()
        hidden = {name for name, f in fields if f.is_attribute and "repr=False" in str(f.value)}
        init.parameters = griffe.Parameters(*(p for p in init.parameters if p.name not in hidden))


def _inherit_settings(cls: griffe.Class, bases: list[griffe.Class]) -> None:
    """Add the bases' `Args:` entries for any setting that the class's own docstring leaves out."""
    sections, own = cls.docstring.parsed, cls.docstring.value
    missing = {p.name: p for p in cls.parameters if not re.search(rf"`{p.name}\b|  {p.name}:", own)}
    entries = []
    for docstring in (base.docstring for base in bases if base.docstring):
        listed = _settings(docstring.parse("google", warnings=False))
        for entry in listed.value if listed else ():
            if parameter := missing.pop(entry.name, None):
                entry.default = parameter.default
                entries.append(entry)
    if listed := _settings(sections):
        listed.value += entries
    elif entries:
        sections.append(griffe.DocstringSectionParameters(entries))


def _settings(sections: list[griffe.DocstringSection]) -> griffe.DocstringSection | None:
    return next((s for s in sections if isinstance(s, griffe.DocstringSectionParameters)), None)
