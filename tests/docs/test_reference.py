"""The generated reference is current, and the docs' links and study names resolve."""

import os
import re
from importlib.util import find_spec

import pytest

from docs.generate_reference import PAGE_GENERATORS, convert_docstring, render_page
from tests.support.markdown import PAGES, read_page, read_prose
from tests.support.paths import REPOSITORY_ROOT


@pytest.mark.parametrize("file_name", PAGE_GENERATORS)
def test_reference_is_current(file_name):
    assert read_page(f"docs/reference/{file_name}") == render_page(file_name), "Run python docs/generate_reference.py."


def test_docstring_sections_become_markdown():
    docstring = (
        "Sort.\n\nArgs:\n    out: Gets <class>/\n        and `a|<b>`.\n    link: Link.\n\nReturns:\n    A count."
    )
    assert list(convert_docstring(docstring)) == [
        "Sort.",
        "| Parameter | Description |\n|---|---|\n| `out` | Gets &lt;class>/ and `a\\|<b>`. |\n| `link` | Link. |",
        "**Returns:** A count.",
    ]


def read_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        path = REPOSITORY_ROOT / (os.path.normpath(f"{page}/../{target}") if target else page)
        assert path.exists(), target
        assert not anchor or anchor in read_anchors(path), f"{target}#{anchor}"


@pytest.mark.parametrize(
    ("page", "pattern", "package"),
    [
        ("open-set.md", r"^`(\w+)[^`]*`[.,] |^\| `(\w+)` \| [A-Z]", "open_set."),
        ("paper.md", r"bench\.studies\.([\w.]+)", ""),
        ("performance.md", r"`((?:speed|open_set)\.\w+)", ""),
    ],
)
def test_documented_studies_exist(page, pattern, package):
    matches = re.finditer(pattern, read_page(f"docs/benchmarks/{page}"), re.MULTILINE)
    names = [match[match.lastindex] for match in matches]
    assert names and [name for name in names if not find_spec(f"ds3l_fast.bench.studies.{package}{name}")] == []
