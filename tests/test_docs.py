"""Run the Python blocks of the manual and the docstrings' examples, and follow the links."""

import doctest
import re
import sys
import textwrap
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

import streamlda

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```python[ \t]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
EXAMPLE = re.compile(rb">>> (?!.*\+SKIP)")
FENCE = re.compile(r"```.*?```", re.DOTALL)
LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)")


def name_of(page):
    return page.name


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=name_of
)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    text, module = page.read_text("utf-8"), ModuleType("__main__")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", module)
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback give the line of the page.
        source = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        exec(compile(source, str(page), "exec"), vars(module))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("C*.md")}), ids=name_of)
def test_every_local_link_leads_to_a_file_and_its_heading(page):
    for path, anchor in LOCAL_LINK.findall(CODE.sub("", page.read_text("utf-8"))):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.parametrize(
    "path",
    [
        p
        for p in sorted(Path(streamlda.__file__).parent.rglob("*.py"))
        if EXAMPLE.search(p.read_bytes())
    ],
    ids=name_of,
)
def test_the_examples_in_docstrings_give_what_they_show(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts = path.relative_to(Path(streamlda.__file__).parents[1]).with_suffix("").parts
    results = doctest.testmod(import_module(".".join(parts).removesuffix(".__init__")))
    assert results.attempted and not results.failed
