"""Runs jobs concurrently, one process each, and suspends all the others while one is timed.

A worker writes JSON messages to its standard output, and waits for a line on its standard input before timing.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

MESSAGE_PREFIX = "message: "


class Job(NamedTuple):
    name: str
    command: Sequence[str]
    # Later jobs are not timed before this one until that many seconds after the start, unless it has been timed.
    priority_seconds: float = 0


def report_result(**fields: Any) -> None:
    """In a worker: merge `fields` into the job's result, which the scheduler writes at once."""
    _send_message("result", fields)


@contextmanager
def request_exclusive_use() -> Iterator[None]:
    """In a worker: run the block while every other job is suspended."""
    _send_message("acquire")
    sys.stdin.readline()
    try:
        yield
    finally:
        _send_message("release")


def _send_message(kind: str, payload: Any = None) -> None:
    print(f"\n{MESSAGE_PREFIX}{json.dumps([kind, payload])}", flush=True)


@dataclass
class Worker:
    job: Job
    process: subprocess.Popen
    log_path: Path
    state: str = "preparing"  # then "waiting", "exclusive", "released" and "exited"

    def send_signal(self, signal_number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)


def run_jobs(
    jobs: Sequence[Job], log_directory: Path, timeout: float, on_result: Callable[[str, dict[str, Any]], None]
) -> None:
    """Run `jobs`, which are in order of priority, for at most `timeout` seconds in all.

    `on_result` receives a job's name and each of its partial results. A job that fails reports `failed`.
    """
    messages: queue.Queue[tuple[Worker, str, Any]] = queue.Queue()
    start_time, workers = time.monotonic(), []
    try:
        for job in jobs:
            workers.append(_start_worker(job, log_directory, messages))
        while (running := [w for w in workers if w.state != "exited"]) and time.monotonic() - start_time < timeout:
            _grant_exclusive_use(running, time.monotonic() - start_time)
            try:
                worker, kind, payload = messages.get(timeout=0.2)
            except queue.Empty:
                continue
            if kind == "result":
                on_result(worker.job.name, payload)
                continue
            if worker.state == "exclusive":
                for other in running:
                    other.send_signal(signal.SIGCONT)
            worker.state = {"acquire": "waiting", "release": "released", "exit": "exited"}[kind]
            if kind == "exit" and payload:
                on_result(worker.job.name, {"failed": f"Exit status {payload}. {worker.log_path.read_text()[-3000:]}"})
        for worker in running:
            on_result(worker.job.name, {"failed": f"Timed out after {timeout:g} s, in the state {worker.state!r}."})
    finally:
        for worker in workers:
            worker.send_signal(signal.SIGKILL)


def _start_worker(job: Job, log_directory: Path, messages: queue.Queue) -> Worker:
    log_path, pipe = log_directory / f"{job.name}.log", subprocess.PIPE
    with log_path.open("w") as log:
        process = subprocess.Popen(job.command, text=True, stdin=pipe, stdout=pipe, stderr=log, process_group=0)
    worker = Worker(job, process, log_path)

    def forward_messages() -> None:
        for line in process.stdout or ():
            if line.startswith(MESSAGE_PREFIX):
                messages.put((worker, *json.loads(line.removeprefix(MESSAGE_PREFIX))))
        messages.put((worker, "exit", process.wait()))

    threading.Thread(target=forward_messages, daemon=True).start()
    return worker


def _grant_exclusive_use(workers: list[Worker], elapsed_seconds: float) -> None:
    if any(worker.state == "exclusive" for worker in workers):
        return
    for worker in workers:
        if worker.state == "preparing" and elapsed_seconds < worker.job.priority_seconds:
            return
        if worker.state == "waiting":
            for other in workers:
                if other is not worker:
                    other.send_signal(signal.SIGSTOP)
            worker.state = "exclusive"
            with suppress(BrokenPipeError):  # its exit message follows
                print(file=worker.process.stdin, flush=True)
            return
