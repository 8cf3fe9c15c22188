"""The manual's site builds, its links hold, and its reference has every public name."""

import inspect
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import dubito
import dubito.tables

ROOT = Path(__file__).parents[1]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.loaded = set(), set(), set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.ids.add(attributes.get("id"))
        if address := attributes.get("href") or attributes.get("src"):
            (self.links if tag == "a" else self.loaded).add(address)


read = cache(Page)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name in ["docs", "src", "benchmarks", "tools"]:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["zensical.toml", "CONTRIBUTING.md", "CHANGELOG.md"]:
        shutil.copy(ROOT / name, folder)
    # Not strict, which `make docs` is: the tests below then say what is wrong, and where.
    subprocess.run([sys.executable, "-m", "zensical", "build"], cwd=folder, check=True)
    return folder / "site"


def public_names(module):
    """Each (dotted name, value) that a package exports, and so on for its packages."""
    bare = [name for name, value in vars(module).items() if callable(value) and name[0] != "_"]
    for name in getattr(module, "__all__", bare):
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from public_names(value)


def everything():
    return [*public_names(dubito), *public_names(dubito.tables)]


def leaves(entry):
    if isinstance(entry, str):
        return [entry]
    parts = entry.values() if isinstance(entry, dict) else entry
    return [leaf for part in parts for leaf in leaves(part)]


def test_the_navigation_has_every_page_once():
    project = tomllib.loads((ROOT / "zensical.toml").read_text(encoding="utf-8"))["project"]
    pages = [page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert Counter(leaves(project["nav"])) == Counter(pages)


def test_links_and_anchors_lead_somewhere(site):
    """The generator's own check does not see included files."""
    broken = []
    for path in set(site.rglob("*.html")) - {site / "404.html"}:
        for link in read(path).links | read(path).loaded:
            if (parts := urlsplit(link)).scheme:
                continue
            target = (path.parent / unquote(parts.path)).resolve() if parts.path else path
            anchor = unquote(parts.fragment)
            if not target.exists() or (anchor and anchor not in read(target).ids):
                broken.append((path.name, link))
    assert broken == []


def test_pages_load_nothing_from_another_host(site):
    loaded = {address for path in site.rglob("*.html") for address in read(path).loaded}
    assert loaded
    assert [address for address in loaded if urlsplit(address).netloc] == []


def test_the_reference_has_every_public_name(site):
    ids = set().union(*(read(path).ids for path in site.glob("reference/*.html")))
    names = [name for name, _ in everything()]
    assert {"dubito.fit", "dubito.methods.Laplace", "dubito.gp.kernels.Matern"} <= set(names)
    assert [name for name in names if name not in ids] == []


def test_every_public_name_has_a_docstring():
    # A dataclass or named tuple with none is given its signature for one.
    missing = [
        name
        for name, value in everything()
        if not value.__doc__ or value.__doc__.startswith(f"{value.__name__}(")
    ]
    assert missing == []
