"""The optimizations of the training step, and the record of those that a run had to disable."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ds3l_fast.core.logging import logger
from ds3l_fast.standalone.errors import Ds3lError

if TYPE_CHECKING:  # `meta` uses FallbackLog, and may not import the settings
    from ds3l_fast.core.settings import Settings

MAX_REASON_LENGTH = 200


class Optimization(NamedTuple):
    title: str
    disabled_value: Any  # the value of its setting that disables it


# By setting name. Each builds on those before it.
OPTIMIZATIONS = {
    "engine": Optimization("the fused engine", "reference"),
    "precision": Optimization("bfloat16", "float32"),
    "kernels": Optimization("the Triton kernels", False),
    "compile": Optimization("compiling", "off"),
    "cuda_graph": Optimization("the CUDA graph", False),
}


def disable_optimizations(settings: "Settings", *names: str) -> "Settings":
    return replace(settings, **{name: OPTIMIZATIONS[name].disabled_value for name in names})


class FallbackLog:
    """Logs and records each disabled optimization. With `strict`, as in a benchmark, disabling one raises Ds3lError."""

    def __init__(self, *, strict: bool = True) -> None:
        self._strict = strict
        self.dropped: dict[str, str] = {}  # the reason, by setting name

    def log_info(self, message: str) -> None:
        if not self._strict:
            logger.info(message)

    def record_fallback(self, name: str, title: str, reason: str) -> None:
        reason = reason[:MAX_REASON_LENGTH].rstrip(".")
        if self._strict:
            raise Ds3lError(f"This requires {title}, which cannot be used on this machine: {reason}.")
        if name not in self.dropped:
            self.dropped[name] = reason
            logger.info(f"Continuing without {title}: {reason}.")

    def disable_optimization(self, settings: "Settings", name: str, reason: str) -> "Settings":
        """Record `reason`, and return `settings` with the optimization `name` disabled."""
        self.record_fallback(name, OPTIMIZATIONS[name].title, reason)
        return disable_optimizations(settings, name)
