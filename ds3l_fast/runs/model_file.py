"""model.safetensors: the trained model, including its preprocessing and backbone."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ds3l_fast.core.device import resolve_device
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.tensor_io import load_tensors, save_tensors
from ds3l_fast.data.decode_options import get_decode_options
from ds3l_fast.models.classifier import OpenSetClassifier
from ds3l_fast.runs import migrations
from ds3l_fast.runs.migrations.legacy_models import build_empty_legacy_model
from ds3l_fast.runs.run import Run
from ds3l_fast.solvers.registry import get_solver
from ds3l_fast.standalone.errors import InputError


def write_model(run_directory: Path, model: OpenSetClassifier, backbone_tensors: dict[str, Tensor]) -> None:
    """Save `model` in `run_directory`. `backbone_tensors` are the frozen weights if `model` does not hold them."""
    save_tensors(run_directory / "model.safetensors", model.state_dict() | backbone_tensors, model.get_metadata())


def read_model(run: Run, module: nn.Module | None, device_name: str) -> OpenSetClassifier:
    """Load the model of `run` onto `device_name`. `module` is the `model` argument of `Run.load`."""
    path, device = run.get_result_path("model.safetensors"), resolve_device(device_name)
    tensors, metadata = load_tensors(path)
    tensors, metadata = migrations.migrate_model_tensors(tensors), migrations.migrate_model_metadata(metadata)
    settings = replace(run.settings, init="random")  # no download: the file has all weights
    is_legacy = migrations.has_legacy_model(run.config)
    build_empty_model = build_empty_legacy_model if is_legacy else get_solver(settings).build_empty_model
    with torch.random.fork_rng([]):
        model = build_empty_model(settings, metadata, tensors, module)
    model.white_levels = metadata["white_levels"]
    model.decode_options = get_decode_options(run.settings)._asdict()
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"The weights in {run.path} do not fit model={settings.model}.") from error
    if model.frozen is not None:
        model.frozen.move_with_parity_check(device_name, device, FallbackLog(strict=False))
    return model.move_to_device(device).eval().requires_grad_(False)
