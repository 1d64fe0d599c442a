"""The entry point, which converts exceptions to error messages and exit statuses."""

import atexit
import errno
import gc
import os
import sys
import warnings
from typing import Annotated

import typer

from ds3l_fast import __version__
from ds3l_fast.cli import run_commands, training_commands
from ds3l_fast.cli.streams import tolerate_closed_streams
from ds3l_fast.standalone.errors import Ds3lError, InputError, summarize_error
from ds3l_fast.standalone.resource_limits import get_cpu_limit

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    training_commands.train,
    run_commands.review,
    run_commands.suggest,
    run_commands.audit,
    run_commands.sort,
    run_commands.predict,
    run_commands.export,
    training_commands.eval_ood,
    training_commands.sweep,
    training_commands.bench,
    training_commands.cache,
):
    app.command()(command)

# Allocations between garbage collections. Importing and compiling create millions of objects, nearly all long-lived.
GC_THRESHOLD = 100_000
OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "bad_alloc",
    "could not create a primitive",
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"ds3l {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Train an image classifier from a few labeled images and unlabeled images that include unseen classes."""


def format_error(error: Exception) -> str:
    if isinstance(error, Ds3lError):
        return str(error)
    if isinstance(error, MemoryError) or any(text in str(error).lower() for text in OUT_OF_MEMORY_MESSAGES):
        return (
            "Out of memory. Use a smaller --model or --image-size, or --set a lower unlabeled_batch. "
            "With thousands of classes, use fewer of them or fewer unlabeled images."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "The disk is full. Free some space there or in the cache (DS3L_CACHE), then rerun (train: add --resume)."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    return f"{type(error).__name__}: {summarize_error(error)} (DS3L_DEBUG=1 shows the traceback)."


def _skip_final_collection() -> None:
    """Skip the garbage collection at interpreter exit, which would traverse all of torch's objects."""
    if "triton" not in sys.modules:  # Triton would report each of its types as a leak
        gc.freeze()


def main() -> None:
    tolerate_closed_streams()
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(_skip_final_collection)
    if cpu_limit := get_cpu_limit():  # torch and BLAS size their thread pools by the machine
        os.environ.setdefault("OMP_NUM_THREADS", str(cpu_limit))
    debug = os.environ.get("DS3L_DEBUG") == "1"
    if not debug:  # hide library messages that are meant for developers
        warnings.simplefilter("ignore", FutureWarning)
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        app(prog_name="ds3l")
    except Exception as error:
        if debug:
            raise
        print(f"Error: {format_error(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
