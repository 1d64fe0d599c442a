"""Formatting of counts and paths for messages."""

import os
import shlex
import subprocess
from pathlib import Path


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural, such as "1,024 images"."""
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def quote_path(path: str | Path) -> str:
    """Return `path` quoted for the platform's shell."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))
