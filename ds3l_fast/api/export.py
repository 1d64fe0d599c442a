"""`export`: writes a run's model in a form that runs without this package."""

import base64
import mmap
import os
from functools import partial
from pathlib import Path

from torch import nn

from ds3l_fast.core.logging import logger
from ds3l_fast.core.outputs import OutputFile
from ds3l_fast.inference.model_export import serialize_as_onnx, serialize_as_pt2
from ds3l_fast.inference.predictor import load_image_classifier
from ds3l_fast.inference.sorter_files import is_sorter_file, read_sorter_files
from ds3l_fast.models.timm_backbone import get_license_warning
from ds3l_fast.runs.pool_reference import read_pool_reference
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError


def export(
    run: Run | str | Path,
    out: str | Path,
    *,
    model: nn.Module | None = None,
    overwrite: bool = False,
    confidence: bool = False,
) -> Path:
    """Export a run's model, in float32 and with a dynamic batch size.

    The exported model takes `images` [N, *input_shape] with values in [0, 1], and returns `probabilities`
    [N, classes], `seen_score` [N] and `unseen` [N]. Its metadata has `classes`, `input_shape`, `white_levels` and
    `decode_options`,
    each as JSON.

    Args:
        run: A finished run, or its directory.
        out: A `.pt2` file (torch.export), an `.onnx` file, or a directory. A directory gets `model.onnx` and a
            standalone script, `sort.py`, that sorts image files with it.
        model: For a run that trained a custom module, a module of the same architecture.
        overwrite: Replace files that `export` did not write.
        confidence: Add `confidence` [N] as a fourth output. Only for a `.pt2` or `.onnx` file.

    Returns:
        The path of `out`.

    Raises:
        InputError: `out` has another suffix or would replace an unrelated file, or `run` is not a finished run.
        Ds3lError: torch.export cannot trace the model.
    """
    path = Path(out)
    is_directory = str(out).endswith(("/", os.sep)) or path.is_dir() or not path.suffix
    if not is_directory and path.suffix not in (".pt2", ".onnx"):
        raise InputError(f"--out must end in .pt2 or .onnx, or in / for a directory with a sorter, got {path.name!r}.")
    if is_directory and confidence:
        raise InputError(f"--confidence needs a .pt2 or .onnx file, got {str(out)!r}. A sorter always reports it.")
    model_file = OutputFile(path / "model.onnx" if is_directory else out, "an export", _is_export, overwrite)
    run = run if isinstance(run, Run) else Run(run)
    if warning := get_license_warning(run.settings):
        logger.warning(warning)
    if is_directory:
        _export_sorter(run, model, model_file, overwrite)
    elif path.suffix == ".pt2":
        model_file.write_bytes(serialize_as_pt2(run.load(model).float(), confidence))
    else:
        model_file.write_bytes(serialize_as_onnx(run.load(model).float(), confidence, {}))
    return path


def _export_sorter(run: Run, module: nn.Module | None, model_file: OutputFile, overwrite: bool) -> None:
    # Constructing an OutputFile checks it, so a conflict is reported before anything is written.
    sorter_files = [
        (OutputFile(model_file.path.with_name(name), "a sorter's file", partial(is_sorter_file, text), overwrite), text)
        for name, text in read_sorter_files().items()
    ]
    metadata = {"pool_outputs": base64.b64encode(read_pool_reference(run).pool_outputs).decode()}
    classifier = load_image_classifier(run, module, "cpu").float()
    model_file.write_bytes(serialize_as_onnx(classifier, include_confidence=False, extra_metadata=metadata))
    for file, text in sorter_files:
        file.write_text(text)


def _is_export(path: Path) -> bool:
    """Recognize an export by its metadata keys, which both formats store uncompressed."""
    markers = (b"/extra/classes", b"/extra/input_shape") if path.suffix == ".pt2" else (b"input_shape", b"seen_score")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.rfind(marker) >= 0 for marker in markers)
