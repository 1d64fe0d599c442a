"""Checksummed safetensors files with JSON metadata. Loading them as NumPy arrays does not import torch."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ds3l_fast.standalone.errors import Ds3lError, InputError, summarize_error
from ds3l_fast.standalone.files import write_atomically

if TYPE_CHECKING:
    from torch import Tensor

Tensors = dict[str, "Tensor"]
TensorFileContent = tuple[dict[str, Any], dict[str, Any]]  # tensors or arrays, and metadata


def select_by_prefix[T](prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """Return the entries of `tensors` whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def compute_checksum(tensors: Mapping[str, "Tensor | np.ndarray"], text: str) -> str:
    """Return the SHA-256 of `text` and of the names, shapes and contents of `tensors`."""
    hasher = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name}{list(tensor.shape)}".encode())
        if all(tensor.shape):
            hasher.update(_view_as_bytes(tensor.reshape(-1)).data)
    return hasher.hexdigest()


def _view_as_bytes(flat: "Tensor | np.ndarray") -> np.ndarray:
    if isinstance(flat, np.ndarray):
        return flat
    import torch

    return flat.view(torch.uint8).numpy()


def serialize_tensors(tensors: Tensors, metadata: dict[str, Any]) -> bytes:
    import safetensors.torch

    return safetensors.torch.save(*_prepare_tensors_and_header(tensors, metadata))


def save_tensors(path: Path, tensors: Tensors, metadata: dict[str, Any]) -> None:
    """Write `serialize_tensors(tensors, metadata)` to `path` atomically, without its two extra copies in memory."""
    import safetensors.torch

    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode  # safetensors would make the file private
        tensors, header = _prepare_tensors_and_header(tensors, metadata)
        try:
            safetensors.torch.save_file(tensors, temporary_path, header)
        except SafetensorError as error:
            raise Ds3lError(f"Cannot write {path} ({summarize_error(error)}). Fix that, and add --resume.") from error
        temporary_path.chmod(mode)


def _prepare_tensors_and_header(tensors: Tensors, metadata: dict[str, Any]) -> tuple[Tensors, dict[str, str]]:
    import torch

    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    text = json.dumps(metadata)
    # A single key, because safetensors writes multiple keys in a nondeterministic order.
    return tensors, {"ds3l": json.dumps({"notes": text, "sha256": compute_checksum(tensors, text)})}


def load_tensors(path: Path, framework: str = "pt") -> TensorFileContent:
    """Return the tensors and metadata in `path`, after verifying the checksum. `framework` is "pt" or "np"."""
    try:
        with safe_open(path, framework) as file:
            header = json.loads((file.metadata() or {})["ds3l"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if framework == "pt":  # torch tensors map the file, and Windows cannot replace or delete a mapped file
                tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        if compute_checksum(tensors, header["notes"]) != header["sha256"]:
            raise ValueError("its checksum does not match")
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise InputError(f"{path} is missing or damaged ({summarize_error(error)}).") from error
    return tensors, json.loads(header["notes"])
