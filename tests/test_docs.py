"""The manual is true to the product: its examples run, its reference is current, and its links lead somewhere."""

import re
import runpy

import pytest
from docs_kit import ROOT, follow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_readmes_examples(tmp_path):
    assert re.match(r"\d+ tokens in \d+ sequences\n", follow("README.md", tmp_path))


def test_the_reference_is_current():
    for name, text in runpy.run_path(str(ROOT / "scripts/make_reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "run scripts/make_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / name if name else page
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
