"""Runs independent tasks in worker processes."""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence

from joblib import Parallel, delayed, parallel_config

from ds3l_fast.core.device import disable_malloc_trim

IDLE_TIMEOUT_SECONDS = 5  # after which a worker exits and releases its GPU memory
EXIT_TIMEOUT_SECONDS = 2


def map_in_processes[T, R](
    function: Callable[[T], R], tasks: Sequence[T], process_count: int, thread_count: int
) -> list[R]:
    """Return `function(task)` for each of `tasks`. With a `process_count` of 1, it runs in the calling process.

    The workers do not import the caller's script, so it needs no `__main__` guard.
    """
    with parallel_config(
        "loky",
        inner_max_num_threads=thread_count,
        idle_worker_timeout=IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(os.getpid(), thread_count),
    ):
        return Parallel(process_count, batch_size=1)(delayed(function)(task) for task in tasks)


def _initialize_worker(parent_pid: int, thread_count: int) -> None:
    disable_malloc_trim()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(thread_count))
    threading.Thread(target=_terminate_with_parent, args=(parent_pid,), daemon=True).start()


def _terminate_with_parent(parent_pid: int) -> None:
    """An orphaned worker would continue its task, and hold that run directory's lock."""
    while os.getppid() == parent_pid or os.name == "nt":  # on Windows a launcher can be the direct parent
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)  # the training loop saves a checkpoint
    time.sleep(EXIT_TIMEOUT_SECONDS)
    os._exit(1)  # the worker would otherwise start its next queued task
