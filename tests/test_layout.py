"""Rules about the package that the import linter cannot express."""

import re
import tomllib

import ds3l_fast
from tests.support.paths import REPOSITORY_ROOT

PACKAGE_DIRECTORIES = {"ds3l_fast": REPOSITORY_ROOT / "ds3l_fast"} | {
    f"ds3l_fast.{name}": REPOSITORY_ROOT / name for name in ("bench", "cli", "kernels")
}
PRIVATE_TORCH_API = re.compile(r"\b(torch|aten)(\.\w+)*\._[a-zA-Z]|from torch\S* import (\w+, )*_[a-zA-Z]")


def test_private_torch_api_is_confined():
    locations = {
        "torch_internals" if path.parent.name == "torch_internals" else path.name
        for directory in PACKAGE_DIRECTORIES.values()
        for path in directory.rglob("*.py")
        if PRIVATE_TORCH_API.search(path.read_text("utf-8"))
    }
    assert locations == {"torch_internals", "torch_compat.py"}


def test_wheel_includes_every_package_except_studies():
    packages = {
        ".".join([name, *path.parent.relative_to(directory).parts])
        for name, directory in PACKAGE_DIRECTORIES.items()
        for path in directory.rglob("__init__.py")
    }
    expected = {name for name in packages if not name.startswith("ds3l_fast.bench.studies")}
    pyproject = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))
    assert set(pyproject["tool"]["setuptools"]["packages"]) == expected


def test_dir_lists_public_api():
    assert {"train", "review", "Run", "Settings", "SortResult", "InputError"} <= set(dir(ds3l_fast))


def test_every_public_name_resolves_to_its_definition():
    assert [getattr(ds3l_fast, name).__name__ for name in ds3l_fast.__all__] == ds3l_fast.__all__
