"""Python subprocesses that can import `tests.support`."""

import os
import subprocess
import sys

from tests.support.paths import REPOSITORY_ROOT

TIMEOUT_SECONDS = 400


def run_python(*arguments, env=None, **options):
    """Run the interpreter with `arguments`, and return the CompletedProcess. `env` adds environment variables."""
    command = [sys.executable, *map(str, arguments)]
    search_path = os.pathsep.join(filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": search_path} | (env or {})
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=TIMEOUT_SECONDS, **options)


def run_torchrun(*arguments):
    """Run `arguments` on two local ranks, and return the CompletedProcess."""
    return run_python(
        "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1", *arguments
    )
