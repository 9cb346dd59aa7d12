"""The generated references are current, and every relative link in the docs leads somewhere."""

import functools
import re
import runpy
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


@functools.cache
def anchors(page):
    """GitHub's anchor for each heading: lower case, without punctuation, and with hyphens for spaces."""
    tokens = parse(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """Yield the file and the anchor of each link or image that is not a URL."""
    for block in parse(page):
        for token in block.children or []:
            link = token.attrs.get("href") or token.attrs.get("src")
            if link and "://" not in link:
                path, _, anchor = link.partition("#")
                yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        (file, anchor)
        for file, anchor in relative_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def test_the_flag_reference_is_current():
    generated = runpy.run_path(str(ROOT / "docs" / "make_flags.py"))["flags_page"]()
    assert (ROOT / "docs" / "reference" / "flags.md").read_text(encoding="utf-8") == generated, "Run `make docs`."


def test_the_table_of_families_is_current():
    made = runpy.run_path(str(ROOT / "docs" / "make_families.py"))
    assert made["PAGE"].read_text(encoding="utf-8") == made["models_page"](), "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_image_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `--json` flag\n\n[a](#the---json-flag) [b](page.md#gone) [c](gone.md) ![d](gone.png)")
    assert broken_links(page) == [(page, "gone"), (tmp_path / "gone.md", ""), (tmp_path / "gone.png", "")]


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in relative_links(ROOT / "README.md")}
