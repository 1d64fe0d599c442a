"""The declarations of the settings, and their parsing."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_type_hints

import pytest

from ds3l_fast import InputError, Settings
from ds3l_fast.core.options import TorchData, TrainOptions
from ds3l_fast.core.settings import PATH_SETTINGS, SETTING_TYPES, parse_assignments
from ds3l_fast.solvers import presets


def test_train_options_match_settings():
    expected = {
        name: value_type | Path if name in (*PATH_SETTINGS, "init") else value_type
        for name, value_type in SETTING_TYPES.items()
        if name not in ("source", "model")
    }
    expected |= {  # these also take lists
        "labeled": str | Path | Sequence[str | Path] | TorchData,
        "sheets": Sequence[str | Path],
        "seen_classes": str | Sequence[str | int],
        "keep_classes": str | Sequence[str],
        "channels": str | Sequence[int],
    }
    expected |= dict.fromkeys(("unlabeled", "val", "test"), str | Path | TorchData)
    assert get_type_hints(TrainOptions) == expected


def test_assignments_are_converted_to_setting_types():
    overrides = parse_assignments(["lr=1", "cuda-graph=False", "model=12"])
    assert overrides == {"lr": 1.0, "cuda_graph": False, "model": "12"} and type(overrides["lr"]) is float


def test_bool_is_not_accepted_as_integer():
    with pytest.raises(InputError, match="steps must be an integer, got True"):
        Settings(steps=True)


def test_default_preset_is_quick_on_gpu():
    assert presets.resolve_settings({"source": "cifar10", "device": "cuda"}).preset == "quick"


def test_default_backbone_is_frozen_in_full_preset():
    assert not presets.resolve_settings({"source": "/photos", "device": "cuda", "preset": "full"}).finetune


def test_assignments_accept_python_number_syntax():
    assert parse_assignments(["lr=.01", "steps=1e4", "shift=+2."]) == {"lr": 0.01, "steps": 10_000, "shift": 2.0}


@pytest.mark.parametrize("assignment", ["steps=1.5", "steps=inf", "lr=nan", "zca=1"])
def test_assignment_of_wrong_type_is_refused(assignment):
    with pytest.raises(InputError, match="must be"):
        parse_assignments([assignment])
