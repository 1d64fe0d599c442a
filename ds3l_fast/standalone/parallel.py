"""An ordered `map` on a thread pool, for work on files and images."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched

from ds3l_fast.standalone.resource_limits import limit_thread_count

DEFAULT_CHUNK_SIZE = 16
MAX_WORKERS = 16


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], chunk_size: int = DEFAULT_CHUNK_SIZE
) -> Iterator[R]:
    """Yield `function` of each of `items` in order, with `chunk_size` items a task and two tasks a worker queued.

    Threads suffice because Pillow, hashlib and ONNX Runtime release the GIL.
    """
    worker_count = _get_worker_count()
    pending: deque[Future[list[R]]] = deque()
    with ThreadPoolExecutor(worker_count) as executor:
        for chunk in batched(items, chunk_size):
            pending.append(executor.submit(list, map(function, chunk)))
            if len(pending) > 2 * worker_count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _get_worker_count() -> int:
    """Follow torch's thread count if the process has imported torch."""
    core_count, torch = limit_thread_count(os.cpu_count() or 1), sys.modules.get("torch")
    return min(torch.get_num_threads() if torch else core_count, core_count, MAX_WORKERS)
