"""The exported copy of standalone/ is complete, and needs neither this package nor torch."""

import re
import sys

import pytest

from ds3l_fast.inference.sorter_files import is_sorter_file, read_sorter_files
from tests.support.processes import run_python


def test_every_exported_module_imports_without_package(tmp_path):
    files = read_sorter_files()
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    modules = ", ".join(name.removesuffix(".py") for name in files if name.endswith(".py"))
    script = f"import sys; sys.modules.update(torch=None, ds3l_fast=None); import {modules}"
    process = run_python("-c", script, cwd=tmp_path)
    assert (process.returncode, process.stderr) == (0, "")


def test_requirements_list_every_imported_package():
    files = read_sorter_files()
    source = "\n".join(text for name, text in files.items() if name.endswith(".py"))
    modules = set(re.findall(r"^\s*(?:from (?=\S+ import)|import )(\w+)", source, re.MULTILINE))
    packages = {name for name in modules - sys.stdlib_module_names if f"{name}.py" not in files}
    requirements = set(re.findall(r"^[\w-]+", files["requirements.txt"], re.MULTILINE))
    assert {name.replace("PIL", "pillow").replace("_", "-") for name in packages} <= requirements
    assert "filelock" in packages


def test_documented_files_are_exported():
    assert {"sort.py", "decode.py", "onnx_runtime.py", "requirements.txt", "README.txt"} <= set(read_sorter_files())


def test_readme_names_gpl_dependency():
    readme = read_sorter_files()["README.txt"]
    assert "pillow-heif" in readme and "GPL" in readme


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (read_sorter_files()["decode.py"], True),
        ('"""From an image file to bytes of one shape, as a person would see it.\n', True),
        ("import my_decoder\n", False),
    ],
    ids=["current", "previous release", "user's"],
)
def test_only_exported_files_may_be_replaced(tmp_path, content, expected):
    (path := tmp_path / "decode.py").write_text(content, encoding="utf-8")
    assert is_sorter_file(read_sorter_files()["decode.py"], path) == expected
