"""Lets a command continue when standard output or error is closed, as with `2>&-` or `| head -1`."""

import io
import os
import sys
from typing import Any


class _ErrorTolerantFile(io.FileIO):
    """Ignores all write errors on standard error, and only a broken pipe on standard output."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self.fileno() == 1 and not isinstance(error, BrokenPipeError):
                raise
            return len(data)


def tolerate_closed_streams() -> None:
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # The next opened file would get this descriptor, and receive libraries' messages.
            if (null_descriptor := os.open(os.devnull, os.O_WRONLY)) != descriptor:
                os.dup2(null_descriptor, descriptor)
                os.close(null_descriptor)
        elif stream is not getattr(sys, f"__{name}__") or sys.platform == "win32":
            continue
        buffer = io.BufferedWriter(_ErrorTolerantFile(descriptor, "w", closefd=False))
        encoding = stream.encoding if stream else "utf-8"
        setattr(sys, name, io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True))
