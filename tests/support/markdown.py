"""Reads the project's Markdown pages."""

import re
from typing import NamedTuple

from tests.support.paths import REPOSITORY_ROOT

PAGES = sorted(
    path.relative_to(REPOSITORY_ROOT).as_posix()
    for pattern in ("*.md", "docs/**/*.md")
    for path in REPOSITORY_ROOT.glob(pattern)
)
CODE_BLOCK = re.compile(r"^(<!-- not run: .*? -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class CodeBlock(NamedTuple):
    language: str
    code: str
    is_runnable: bool


def read_page(page):
    return (REPOSITORY_ROOT / page).read_text(encoding="utf-8")


def read_code_blocks(page):
    return [
        CodeBlock(language, code, language in ("sh", "python") and not marker)
        for marker, language, code in CODE_BLOCK.findall(read_page(page))
    ]


def read_prose(page):
    return CODE_BLOCK.sub("", read_page(page))
