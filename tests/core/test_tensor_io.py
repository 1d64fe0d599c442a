"""Checksummed tensor files."""

from pathlib import Path

import pytest
import torch

from ds3l_fast import InputError
from ds3l_fast.core.tensor_io import load_tensors, save_tensors

MEMORY_MAPS = Path("/proc/self/maps")


@pytest.fixture
def path(tmp_path):
    save_tensors(path := tmp_path / "ones.safetensors", {"x": torch.ones(10_000)}, {"step": 3})
    return path


@pytest.mark.skipif(not MEMORY_MAPS.exists(), reason="requires Linux's list of mapped files")
def test_loaded_file_is_not_left_mapped(path):
    tensors, metadata = load_tensors(path)
    assert str(path) not in MEMORY_MAPS.read_text()
    assert tensors["x"].sum() == 10_000 and metadata == {"step": 3}


def test_corrupt_tensor_is_rejected(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(InputError, match="checksum"):
        load_tensors(path)
