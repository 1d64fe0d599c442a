"""Time `ds3l review` on new, unlabeled photos: until it prints its URL, and until it serves its first suggestions.

The photos are copied with a corner of a random color, so that their features are not in the cache.

Usage: python -m ds3l_fast.bench.studies.speed.first_screen DIRECTORY
"""

import argparse
import json
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ds3l_fast.bench.studies.speed.commands import get_child_cpu_seconds
from ds3l_fast.standalone.listing import iter_image_files


def write_new_photos(source: Path, destination: Path, count: int) -> None:
    destination.mkdir()
    color = tuple(secrets.token_bytes(3))
    for index, file in enumerate(islice(iter_image_files(source), count)):
        with Image.open(file) as image:
            rgb = image.convert("RGB")
        rgb.paste(color, (0, 0, 4, 4))
        rgb.save(destination / f"{index}.jpg", quality=90)


def send_request(url: str, route: str, **body: Any) -> Any:
    request = urllib.request.Request(f"{url}api/{route}", json.dumps(body).encode())
    with urllib.request.urlopen(request) as response:
        return json.load(response)


class FirstScreen(NamedTuple):
    url_seconds: float
    seconds: float
    suggestion_count: int
    counts: dict[str, Any]  # of the page's state


def time_first_screen(directory: Path) -> FirstScreen:
    """Start `ds3l review` on `directory`, a source or a run, and stop it once it has served its suggestions."""
    command = sys.executable, "-m", "ds3l_fast", "review", directory, "--no-browser"
    start_time = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=directory.parent) as process:
        try:
            assert process.stdout is not None
            url, url_seconds = process.stdout.readline().strip(), time.monotonic() - start_time
            while (state := send_request(url, "state", version="")).get("is_ready") is False:
                time.sleep(0.25)
            suggestion_count = send_request(url, "list", kind="suggestions", name="")["image_count"]
            seconds = time.monotonic() - start_time
        finally:
            process.kill()
    return FirstScreen(url_seconds, seconds, suggestion_count, state["counts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--photos", type=int, default=2000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_new_photos(arguments.directory, photos := Path(directory, "photos"), arguments.photos)
        url_seconds, seconds, suggestion_count, counts = time_first_screen(photos)
    print(
        f"URL after {url_seconds:.1f} s. {suggestion_count} suggestions and {len(counts['clusters'])} clusters of "
        f"{counts['pool']:,} images after {seconds:.1f} s, and {get_child_cpu_seconds():.1f} s of CPU time."
    )


if __name__ == "__main__":
    main()
