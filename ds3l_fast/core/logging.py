"""The package's logger, and the scopes that implement `quiet` and collect a run's warnings.

Records go to the standard logger "ds3l_fast", whose default handler writes them to standard error.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import wraps
from typing import Any


@dataclass
class _LogScope:
    quiet: bool
    warnings: list[str] = field(default_factory=list)


_SCOPE: ContextVar[_LogScope | None] = ContextVar("log_scope", default=None)
_COLLECTED_WARNINGS: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`. A missing or closed stream is not an error."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        if sys.stderr is not None:
            with suppress(OSError, ValueError):
                print(prefix + self.format(record), file=sys.stderr, flush=True)


class _ScopedLogger(logging.LoggerAdapter):
    """Applies the current scope before the level check, so result.json does not depend on the logging configuration."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if (scope := _SCOPE.get()) and level == logging.WARNING:
            message = str(msg) % args if args else str(msg)
            if message in scope.warnings:
                return
            scope.warnings.append(message)
            if (collected := _COLLECTED_WARNINGS.get()) is not None:
                collected.append(message)
        if not is_quiet():
            super().log(level, msg, *args, stacklevel=2, **kwargs)


logger = _ScopedLogger(logging.getLogger("ds3l_fast"))
if not logger.logger.handlers:  # otherwise the application configured this logger before the import
    logger.logger.addHandler(_StderrHandler())
    logger.logger.propagate = False
if logger.logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def is_quiet() -> bool:
    return (scope := _SCOPE.get()) is not None and scope.quiet


def get_logged_warnings() -> list[str]:
    """Return the distinct warnings of the innermost scope, in order."""
    return list(scope.warnings) if (scope := _SCOPE.get()) else []


@contextmanager
def log_scope(quiet: bool = False) -> Iterator[list[str]]:
    """Yield a list that collects the block's warnings. Each distinct warning is logged once.

    With `quiet`, or inside a quiet scope, nothing is emitted. A new thread starts outside any scope.
    """
    token = _SCOPE.set(scope := _LogScope(quiet or is_quiet()))
    try:
        yield scope.warnings
    finally:
        _SCOPE.reset(token)


@contextmanager
def collect_nested_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the warnings of every `log_scope` inside the block, including quiet ones."""
    warnings: list[str] = []
    token = _COLLECTED_WARNINGS.set(warnings)
    try:
        yield warnings
    finally:
        _COLLECTED_WARNINGS.reset(token)


def use_log_scope[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run in a `log_scope` that follows its keyword-only argument `quiet`."""

    @wraps(function)
    def call_in_scope(*args: P.args, **kwargs: P.kwargs) -> R:
        with log_scope(bool(kwargs.get("quiet"))):
            return function(*args, **kwargs)

    return call_in_scope


def iterate_in_log_scope[T](items: Iterator[T]) -> Iterator[T]:
    """Return an iterator that advances `items` in the current scope, even after that scope has exited."""
    context = copy_context()
    return iter(lambda: context.run(items.__next__), object())
