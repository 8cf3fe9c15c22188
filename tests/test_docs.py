"""The manual's Python examples run, and its relative links lead somewhere."""

import re
import shlex
import sys
import textwrap
import types
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from markdown_it import MarkdownIt

from dubito.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples(page):
    """Each Python block, padded so that a traceback gives its line in the page."""
    previous = ""
    for token in parse(page):
        left_out = re.fullmatch(r"<!-- not run: \S.*-->\s*", previous, re.DOTALL)
        if token.type == "fence" and token.info.strip() == "python" and not left_out:
            yield "\n" * (token.map[0] + 1) + token.content
        previous = token.content


def run_examples(page, monkeypatch):
    # A real module: dataclasses and pickle look a class's module up by name.
    module = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for source in examples(page):
            exec(compile(source, page, "exec"), vars(module))
    return module


def anchors(page):
    """The names that GitHub gives to the page's headings, or to those of the file it includes."""
    included = re.fullmatch(r'--8<-- "(.+)"\s*', page.read_text(encoding="utf-8"))
    tokens = parse(ROOT / included[1] if included else page)
    titles = [
        tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    for token in (child for block in parse(page) for child in block.children or ()):
        link = token.attrs.get("href") or token.attrs.get("src")
        if not link or (parts := urlsplit(link)).scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        heading = unquote(parts.fragment) if target.suffix == ".md" else ""
        if not target.exists() or (heading and heading not in anchors(target)):
            yield link


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page, monkeypatch)


def test_the_quick_start_at_the_shell(tmp_path, monkeypatch):
    page = ROOT / "docs" / "start" / "shell.md"
    monkeypatch.chdir(tmp_path)
    run_examples(page, monkeypatch)
    for token in parse(page):
        if token.type == "fence" and token.info == "sh":
            with pytest.raises(SystemExit, match=r"^0$"):
                main(shlex.split(token.content)[1:])
    header, *rows = (tmp_path / "predictions.csv").read_text(encoding="utf-8").splitlines()
    assert len(rows) == 102
    assert all(column in header for column in ["age", "prediction", "lower", "unfamiliar"])
    assert (tmp_path / "report.html").stat().st_size > 0


@pytest.mark.parametrize("page", [*PAGES, ROOT / "benchmarks" / "README.md"], ids=name)
def test_relative_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_the_checks_see_what_a_page_holds(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    text = """
        # A `first` title
        [here](#a-first-title), [gone](#other), ![gone](gone.png), [far](https://example.org/a)
        ```python
        steps = [1]
        ```
        <!-- not run: needs a GPU -->
        ```python
        steps.append(2)
        ```
        ```python
        steps.append(3)
        ```
    """
    page.write_text(textwrap.dedent(text))
    assert run_examples(page, monkeypatch).steps == [1, 3]
    assert list(broken_links(page)) == ["#other", "gone.png"]
