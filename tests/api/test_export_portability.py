"""A .pt2 export does not depend on the machine that wrote it."""

import os
import zipfile
from pathlib import Path

import pytest
import torch

import ds3l_fast


@pytest.fixture(scope="module")
def pt2_path(photo_run, tmp_path_factory):
    return ds3l_fast.export(photo_run[1], tmp_path_factory.mktemp("export") / "model.pt2")


def test_pt2_contains_no_local_paths(pt2_path):
    with zipfile.ZipFile(pt2_path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    for package in ds3l_fast, torch:
        assert os.fsencode(Path(package.__file__).parent) not in content


def test_pt2_runs_on_another_device(pt2_path):
    model = torch.export.load(pt2_path).module().to("meta")
    assert [output.shape[0] for output in model(torch.zeros(5, 3, 16, 16, device="meta"))] == [5, 5, 5]
