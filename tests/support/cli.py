"""Runs the `ds3l` command in the test's process."""

import gc
import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from ds3l_fast.cli import app


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_cli(*arguments):
    stdout, stderr, gc_thresholds = io.StringIO(), io.StringIO(), gc.get_threshold()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.setattr(sys, "argv", ["ds3l", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            app.main()
    gc.set_threshold(*gc_thresholds)
    return CommandResult(exit_info.value.code, stdout.getvalue(), stderr.getvalue())
