"""The GPU check job that times a first `train` on a directory of photos, against `baseline_script.py`."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import ds3l_fast
from ds3l_fast.bench.gpu.commands import run_command
from ds3l_fast.bench.gpu.scheduler import report_result, request_exclusive_use
from ds3l_fast.core.settings import DEFAULT_BACKBONE
from ds3l_fast.models.timm_backbone import TimmBackbone
from ds3l_fast.standalone.parallel import map_in_threads

PHOTO_COUNT, PHOTO_SIZE = 20_000, (500, 375)
CLASS_COUNT, SEEN_CLASS_COUNT, LABELS_PER_CLASS = 10, 6, 10


def time_photo_training(device: str, directory: Path) -> None:
    """Both programs read the same synthetic JPEG files and the same file of random weights, so both run offline."""
    from safetensors.torch import save_file

    save_file(
        TimmBackbone(DEFAULT_BACKBONE, "random", 518).timm.state_dict(), weights := directory / "weights.safetensors"
    )
    for _ in map_in_threads(lambda index: _write_photo(directory / "photos", index), range(PHOTO_COUNT)):
        pass
    script: list[str | Path] = [
        sys.executable,
        "-P",
        Path(__file__).parent.parent / "baseline_script.py",
        "photos",
        "script.csv",
        weights,
    ]
    with request_exclusive_use():
        seconds, _ = run_command(
            f"train photos --init {weights.name} --out run --device {device}", directory, directory
        )
        report_result(seconds=seconds, phase_seconds=ds3l_fast.Run(directory / "run").result["phase_seconds"])
        start_time = time.monotonic()
        subprocess.run(script, cwd=directory, check=True)
        report_result(script_seconds=time.monotonic() - start_time)


def _write_photo(directory: Path, index: int) -> None:
    label, rng = index % CLASS_COUNT, np.random.default_rng(index)
    pixels = np.random.default_rng(label).integers(0, 128, 3) + rng.integers(0, 128, (48, 64, 3))
    is_labeled = label < SEEN_CLASS_COUNT and index < CLASS_COUNT * LABELS_PER_CLASS
    path = directory / (f"labeled/{label}" if is_labeled else "unlabeled") / f"{index}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).resize(PHOTO_SIZE, Image.Resampling.BILINEAR).save(path, quality=90)
