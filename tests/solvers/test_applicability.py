"""Every option is applied or refused."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest

import ds3l_fast
from ds3l_fast import InputError, sweep
from ds3l_fast.api.train_options import collect_options, resolve_and_validate
from ds3l_fast.bench import engines
from ds3l_fast.core.settings import SETTING_CHOICES, SETTING_RANGES, SETTING_TYPES
from ds3l_fast.runs.migrations import FORMAT_VERSION
from tests.support.cli import run_cli

PACKAGE = Path(ds3l_fast.__file__).parent
DIRECTORY = {"source": "/photos"}
CONTEXTS = {
    "directory": DIRECTORY,
    "exact": DIRECTORY | {"solver": "exact"},
    "finetune": DIRECTORY | {"finetune": True},
    "digits": {"source": "digits"},
}
STRING_VALUES = {"model": "small", "init": "random", "device": "cpu", "channels": "1", "subject_pattern": "(a)"}
SELECTORS = {"solver", "preset", "finetune"}  # applied by choosing the other settings


def resolve(options, config=None, world_size=1):
    merged, _ = collect_options(options, config, None, False, False)
    return resolve_and_validate(merged, None, world_size, options)


def list_other_values(name, current_value):
    if name in SETTING_CHOICES:
        return [choice for choice in SETTING_CHOICES[name] if choice != current_value]
    if SETTING_TYPES[name] is bool:
        return [not current_value]
    if SETTING_TYPES[name] in (int, float):
        return [max(current_value + 1, SETTING_RANGES[name][0]) if SETTING_TYPES[name] is int else 0.123]
    return [STRING_VALUES.get(name, "/other") if SETTING_TYPES[name] is str else ("/other",)]


def find_read_settings(*patterns):
    """Return the names that the modules matching `patterns` read from a `Settings`."""
    source = "\n".join(path.read_text() for pattern in patterns for path in PACKAGE.glob(pattern))
    return set(re.findall(r"settings\.(\w+)", source))


@pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
def test_every_setting_is_applied_or_refused(context):
    shared_names = find_read_settings(
        "data/*.py", "solvers/split_loading.py", "api/train.py", "api/python_inputs.py"
    ) | {
        "labeled",
        "unlabeled",
        "val",
        "test",
    }
    shared_names |= find_read_settings("models/f*.py") | SELECTORS
    read_names = {
        "exact": shared_names | find_read_settings("solvers/closed_form/*.py"),
        "steps": shared_names | find_read_settings("solvers/iterative/**/*.py", "ood/*.py", "models/classifier.py"),
    }
    # The closed-form solver reads `base` as `uses_pool`. It compiles nothing, and uses neither kernels nor graphs.
    satisfied_options = {("base", "supervised"), ("compile", "off"), ("kernels", False), ("cuda_graph", False)}
    defaults = resolve(context)
    for name in SETTING_TYPES.keys() - context.keys():
        for value in list_other_values(name, getattr(defaults, name)):
            try:
                settings = resolve(context | {name: value})
            except InputError:
                continue
            assert getattr(settings, name) == value
            assert name in read_names[settings.solver] or (name, value) in satisfied_options, name


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "exact", "base": "vat"},
        {"tensorboard": True},
        {"model": "small", "init": "/weights.pt"},
        {"base": "pi", "vat_epsilon": 1.0},
        {"model": "resnet18", "preset": "paper"},
        {"base": "supervised", "weights": "uniform"},
        {"finetune": True, "base": "supervised", "coefficient": 0.123},
        {"weights": "uniform", "meta_every": 3},
        {"meta_every": 0, "outer_holdout": 0.2},
        {"outer_holdout": 0.2, "outer_val": True},
        {"finetune": True, "augment": "none", "shift": 0.123},
        {"engine": "reference", "compile": "on"},
        {"data_dir": "/data"},
        {"source": "digits", "color_correction": False},
        {"source": "digits", "image_size": 64},
    ],
    ids=str,
)
def test_inapplicable_option_is_refused(options):
    with pytest.raises(InputError, match=f"{list(options)[-1]}=.* would have no effect"):
        resolve(DIRECTORY | options)


def test_option_that_disables_unused_feature_is_accepted():
    assert resolve(DIRECTORY | {"weights": "uniform", "meta_every": 0, "engine": "reference", "compile": "off"})


def test_callback_is_refused_by_closed_form_solver(photos, tmp_path):
    with pytest.raises(InputError, match="callback would have no effect"):
        ds3l_fast.train(photos, out=tmp_path / "run", callback=print)


def test_paper_preset_applies_to_finetuned_backbone():
    settings = resolve(DIRECTORY | {"preset": "paper", "model": "resnet18", "finetune": True})
    assert (settings.base, settings.gate_input, settings.graph_targets, settings.meta_every) == ("pi", "softmax", 0, 1)


def write_run_config(directory, options):
    (path := directory / "config.json").write_text(
        json.dumps(asdict(resolve(options)) | {"format_version": FORMAT_VERSION})
    )
    return path


@pytest.mark.parametrize("options", [{}, {"finetune": True}, {"solver": "steps"}, {"model": "small"}], ids=str)
def test_config_of_closed_form_run_equals_its_options(options, tmp_path):
    saved_options = DIRECTORY | {"seed": 3, "image_size": 64}
    assert resolve(options, write_run_config(tmp_path, saved_options)) == resolve(saved_options | options)


def test_config_of_iterative_run_combines_with_closed_form_solver(tmp_path):
    config = write_run_config(tmp_path, DIRECTORY | {"base": "vat"})
    assert resolve({"solver": "exact"}, config) == resolve(DIRECTORY)
    with pytest.raises(InputError, match="preset='full' would have no effect"):
        resolve({"preset": "full"}, config)


def test_batch_size_is_checked_only_if_used():
    assert resolve(DIRECTORY, world_size=3).solver == "exact"
    with pytest.raises(InputError, match="multiple of the number of ranks"):
        resolve(DIRECTORY | {"solver": "steps"}, world_size=3)


def test_sweep_refuses_option_that_no_method_reads():
    with pytest.raises(InputError, match="vat_epsilon=2.0 would have no effect"):
        sweep("digits", methods=["supervised", "pi"], vat_epsilon=2.0, dry_run=True)
    with pytest.raises(InputError, match="meta_every=3 would have no effect"):
        sweep("digits", methods=["supervised", "pi:uniform"], meta_every=3, dry_run=True)


def test_bench_applies_assignments(monkeypatch):
    def report_settings(settings, *_):
        raise InputError(f"{settings.model} {settings.base} {settings.labeled_batch} {settings.meta_every}")

    monkeypatch.setattr(engines, "_compare_engines", report_settings)
    assignments = "model=small", "base=vat", "labeled_batch=16", "meta_every=2"
    assert "small vat 16 2" in run_cli("bench", *(f"--set={assignment}" for assignment in assignments)).stderr
    assert "would have no effect" in run_cli("bench", "--set", "guard=true").stderr
    assert "given twice" in run_cli("bench", "--labeled-batch", "8", "--set", "labeled_batch=16").stderr


def test_setting_that_selects_iterative_solver_is_logged(capsys):
    assert resolve(DIRECTORY | {"engine": "reference"}).solver == "steps"
    assert "engine selects solver=steps" in capsys.readouterr().err
    resolve(DIRECTORY | {"engine": "reference", "solver": "steps"})
    resolve({"source": "digits", "engine": "reference"})
    assert "selects" not in capsys.readouterr().err
