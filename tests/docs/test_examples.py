"""Runs the `sh` and `python` examples of each page in order, offline, on synthetic photos."""

import csv
import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
import typer
from safetensors.torch import save_file
from typer.testing import CliRunner

import ds3l_fast
from ds3l_fast.cli.app import app
from tests.support.images import write_image
from tests.support.markdown import PAGES, read_code_blocks, read_page
from tests.support.processes import run_python

SEEN_COLORS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
COLORS = SEEN_COLORS | {"yellow": (230, 230, 30)}
POOL_IMAGES_PER_CLASS = 50  # an audit of 0.98 needs about 150 rows
STEP_COUNT = 10


def get_true_label(path):
    return Path(path).stem.partition("-")[0]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """The files that the examples assume, and random weights that replace the default backbone's."""
    directory, seeds = tmp_path_factory.mktemp("examples"), iter(range(1000))
    layout = [("labeled/{}", SEEN_COLORS, 6), ("test/{}", SEEN_COLORS, 2), ("unlabeled", COLORS, POOL_IMAGES_PER_CLASS)]
    for subdirectory, colors, count in layout:
        for name, color in colors.items():
            for index in range(count):
                write_image(
                    directory / "photos" / subdirectory.format(name) / f"{name}-{index}.jpg", color, next(seeds)
                )
    write_image(directory / "new/one.jpg", COLORS["red"], next(seeds))
    rows = [f"{path.name},{get_true_label(path)}\n" for path in directory.glob("photos/unlabeled/*")]
    (directory / "truth.csv").write_text("".join(["path,label\n", *rows]))
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), directory / "weights.safetensors")
    return directory


@pytest.fixture
def example_environment(template_directory, tmp_path, monkeypatch):
    """Change to a copy of the template, and make training small and offline."""
    train = ds3l_fast.train

    def train_small(source=None, **options):
        if source == "photos":
            options |= {"model": "test_vit", "init": "weights.safetensors", "image_size": 32, "precision": "float32"}
        elif source == "digits":
            options |= {"steps": STEP_COUNT}
        return train(source, **options | {"device": "cpu"})

    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "work"))
    monkeypatch.setenv("DS3L_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(ds3l_fast, "train", train_small)
    monkeypatch.setattr(ds3l_fast, "sweep", partial(ds3l_fast.sweep, steps=STEP_COUNT))
    monkeypatch.setattr(sys, "path", [*sys.path])


def fill_in_labels(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [row | {"label": get_true_label(row["path"])} for row in csv.DictReader(file)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


def run_shell_line(line):
    match shlex.split(line, comments=True):
        case ["ds3l", *arguments]:
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, f"{line}\n{result.output}"
            if "fill in the label column" in line:
                fill_in_labels(Path(arguments[arguments.index("--out") + 1]))
        case ["python", *arguments]:
            process = run_python(*arguments)
            assert process.returncode == 0, f"{line}\n{process.stderr}"
        case ["cp", source, destination]:
            shutil.copy(source, destination)
        case ["pip", "install", "-r", path]:
            assert Path(path).is_file()
        case _:
            pytest.fail(f"Cannot run {line!r}. Put <!-- not run: reason --> before its block.")


@pytest.mark.parametrize("page", [page for page in PAGES if any(b.is_runnable for b in read_code_blocks(page))])
def test_examples_run(page, example_environment):
    blocks, namespace = [block for block in read_code_blocks(page) if block.is_runnable], {}
    if "runs/1" in blocks[0].code and "--out runs/1" not in blocks[0].code:
        ds3l_fast.train("photos", out="runs/1", quiet=True)
    for block in blocks:
        if block.language == "python":
            exec(compile(block.code, page, "exec"), namespace)
        else:
            for line in block.code.splitlines():
                run_shell_line(line)


@pytest.mark.parametrize("page", [page for page in PAGES if "reference/" not in page])
def test_documented_commands_use_existing_options(page):
    commands = typer.main.get_command(app).commands
    for name, arguments in re.findall(r"(?:\bds3l|-m ds3l_fast) ([a-z][a-z-]+)([^`#&\n]*)", read_page(page)):
        options = {
            option for parameter in commands[name].params for option in parameter.opts + parameter.secondary_opts
        }
        assert set(re.findall(r"--[a-z-]+", arguments)) <= options, f"ds3l {name}{arguments}"
