"""Time labeling and scrolling in the review page, in Chromium, on synthetic features and hard links to one photo.

Usage: python -m ds3l_fast.bench.studies.speed.review_page [IMAGE_COUNT [LABEL_COUNT]]
"""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from playwright.sync_api import Page, sync_playwright

from ds3l_fast.core.settings import Settings
from ds3l_fast.data.source_layout import SourceLayout
from ds3l_fast.review_app.dataset import ReviewDataset, build_label_store
from ds3l_fast.review_app.run_saver import RunSaver
from ds3l_fast.review_app.server import open_listener, run_server
from ds3l_fast.review_app.session import ReviewSession
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions

LAYER_COUNT, WIDTH, CLASS_COUNT = 2, 128, 3  # the last class has no labels
IMAGES_PER_DIRECTORY = 10_000  # file systems limit the hard links to one file
KEY_PRESS_COUNT, FRAME_COUNT, SCROLL_STEP_PX = 20, 100, 60
# Resolves to the milliseconds from a key press until the footer stops showing the edit as pending.
TIME_LABEL_SCRIPT = """() => new Promise((resolve) => {
  const [status, start] = [document.getElementById("save-status"), performance.now()];
  document.getElementById("grid").dispatchEvent(new KeyboardEvent("keydown", { key: "1", bubbles: true }));
  new MutationObserver(() => resolve(performance.now() - start)).observe(status, { attributeFilter: ["class"] });
})"""
# Resolves to the milliseconds between consecutive frames.
TIME_SCROLL_SCRIPT = """async ([frameCount, step]) => {
  const times = [];
  for (let frame = 0; frame <= frameCount; frame++) {
    document.getElementById("grid").scrollTop += step;
    times.push(await new Promise(requestAnimationFrame));
  }
  return times.slice(1).map((time, index) => time - times[index]);
}"""


def build_session(source: Path, image_count: int, label_count: int) -> ReviewSession:
    ids = [f"unlabeled/{row // IMAGES_PER_DIRECTORY}/{row}.jpg" for row in range(image_count)]
    for row, image_id in enumerate(ids):
        if row % IMAGES_PER_DIRECTORY:
            os.link(source / ids[row - row % IMAGES_PER_DIRECTORY], source / image_id)
        else:
            (source / image_id).parent.mkdir(parents=True)
            Image.radial_gradient("L").convert("RGB").save(source / image_id)
    table = source / "labeled.csv"
    torch.manual_seed(0)
    truth = torch.cat(
        [torch.arange(label_count) % (CLASS_COUNT - 1), torch.randint(CLASS_COUNT, (image_count - label_count,))]
    )
    table.write_text("path,label\n" + "".join(f"{ids[row]},class {truth[row]}\n" for row in range(label_count)))
    centers = 0.3 * torch.randn(CLASS_COUNT, LAYER_COUNT, WIDTH)
    features = torch.randn(image_count, LAYER_COUNT, WIDTH) + centers[truth]
    dataset = ReviewDataset(ids, np.ones(image_count, bool), features, ClosedFormOptions(), [], {})
    settings = Settings(source=str(source))
    store = build_label_store(settings, SourceLayout(), ids, table)
    return ReviewSession(source, dataset, store, RunSaver(None, settings, ids, None))


def record_cpu_time(function: Callable[..., Any], durations_ms: list[float]) -> Callable[..., Any]:
    def call_function(*arguments: Any) -> Any:
        start_time = time.thread_time()
        result = function(*arguments)
        durations_ms.append(1000 * (time.thread_time() - start_time))
        return result

    return call_function


def record_stalls(stalls_ms: list[float], stop_event: threading.Event) -> None:
    """Record the process's CPU time between this thread's turns, which bounds how long a fit holds the GIL."""
    while not stop_event.is_set():
        start_time = time.process_time()
        time.sleep(0.005)
        stalls_ms.append(1000 * (time.process_time() - start_time))


def print_row(name: str, durations_ms: list[float]) -> None:
    print(f"| {name} | " + " | ".join(f"{value:.1f}" for value in np.percentile(durations_ms, (50, 95, 100))) + " |")


def measure_scrolling(page: Page, step_px: int) -> None:
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
    print_row(f"Frame interval at {step_px:,} px per frame", page.evaluate(TIME_SCROLL_SCRIPT, [FRAME_COUNT, step_px]))
    metrics = {metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]}
    cpu_time_ms = 1000 * metrics["TaskDuration"] / FRAME_COUNT
    print(f"| CPU time of the page's main thread per frame: mean {cpu_time_ms:.1f} | | | |")
    devtools.detach()


def measure_page(session: ReviewSession, url: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1366, "height": 650})
        page.goto(f"{url}#kind=class&name=class+1")
        page.wait_for_selector(".tile img[src]")
        print(
            f"{page.inner_text('#heading')}\n\n| Milliseconds | Median | 95th percentile | Maximum |\n|---|---|---|---|"
        )
        measure_scrolling(page, SCROLL_STEP_PX)
        measure_scrolling(page, 100 * SCROLL_STEP_PX)
        latencies_ms, stop_event = [], threading.Event()
        cpu_times_ms: list[float] = []
        stalls_ms: list[float] = []
        threading.Thread(target=record_stalls, args=(stalls_ms, stop_event), daemon=True).start()
        session.apply_edit = record_cpu_time(session.apply_edit, cpu_times_ms)  # type: ignore[method-assign]
        for _ in range(KEY_PRESS_COUNT):
            latencies_ms.append(page.evaluate(TIME_LABEL_SCRIPT))
            page.wait_for_timeout(250)
        print_row("Key press to saved label, during refits", latencies_ms)
        print_row("CPU time of the server for that label", cpu_times_ms)
        browser.close()
        session.scheduler.wait_for_fit(full=True)
        stop_event.set()
        print_row("CPU time for which the fits block other threads", stalls_ms)


def run_study(image_count: int = 100_000, label_count: int = 1000) -> None:
    with TemporaryDirectory() as directory:
        session = build_session(Path(directory), image_count, label_count)
        with open_listener(0) as listener, run_server(session, listener) as url:
            measure_page(session, url)
        session.scheduler.close()


if __name__ == "__main__":
    run_study(*map(int, sys.argv[1:]))
