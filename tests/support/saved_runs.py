"""Run directories that earlier releases wrote: format 1 by 05f78ce, format 2 by b4bff54."""

import json
import shutil

from safetensors.torch import save_file

from ds3l_fast.core.tensor_io import load_tensors, select_by_prefix
from tests.support.paths import FIXTURES

FORMAT_1_RUN = FIXTURES / "format_1/finished"


def copy_saved_runs(destination):
    """Copy the fixtures into `destination`, with absolute paths in each config.json as `train` writes them."""
    shutil.copytree(FIXTURES / "format_1", destination / "format_1")
    root = shutil.copytree(FIXTURES / "format_2", destination / "format_2")
    tensors, _ = load_tensors(root / "exact/model.safetensors")
    save_file(select_by_prefix("frozen.timm.", tensors), root / "weights.safetensors")
    for path in root.glob("*/config.json"):
        config = json.loads(path.read_text())
        names = ["source", "init"] if config["solver"] == "exact" else ["source"]
        path.write_text(json.dumps(config | {name: str(root / config[name]) for name in names}))
    return destination
