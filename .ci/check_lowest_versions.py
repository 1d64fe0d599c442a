"""Runs the main commands on tiny inputs, in one process. `.ci/lowest-versions` runs it on the oldest dependencies."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from ds3l_fast import Run
from ds3l_fast.cli.app import app
from ds3l_fast.review_app import server
from tests.support.images import make_photos
from tests.support.review import send_request

COMMAND_LINES = (
    "train digits --steps 10 --compile off --out digits",
    "eval-ood digits",
    "export digits --out digits.pt2",
    "train photos --image-size 56 --out run",  # the default backbone, converted to int8
    "suggest run --count 2",
    "audit run photos/truth.csv",
    "sort run --min-precision 0.9 --out sorted",
    "predict run photos/test --out predictions.csv",
    "export run --out sorter/",
)


def main() -> None:
    make_photos(Path("photos"))
    for command_line in COMMAND_LINES:
        print(f"$ ds3l {command_line}", flush=True)
        if status := app(shlex.split(command_line), prog_name="ds3l", standalone_mode=False):
            sys.exit(status)
    for name in "digits", "run":
        if dropped := Run(name).dropped:
            sys.exit(f"The run {name} disabled an optimization: {dropped}")
    subprocess.run([sys.executable, "sorter/sort.py", "photos/test", "--out", "sorted-test"], check=True)
    with (
        server.open_listener(0) as listener,
        server.open_review_session(Run("run"), None, None) as session,
        server.run_server(session, listener) as url,
    ):
        if (statuses := [send_request(url, path).status for path in ("", "thumbnails/small/0")]) != [200, 200]:
            sys.exit(f"The review page and a thumbnail returned {statuses}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DS3L_CACHE"] = f"{directory}/cache"
        os.chdir(directory)
        main()
