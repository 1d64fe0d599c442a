"""The base methods: one module each, and those that a caller registers. `protocol.BaseMethod` is their interface."""

import sys
from importlib import import_module
from pathlib import Path
from typing import cast

from ds3l_fast.core.settings import BASE_METHODS, validate_setting
from ds3l_fast.kernels.reference import LOSS_KINDS
from ds3l_fast.solvers.iterative.methods.protocol import BaseMethod
from ds3l_fast.standalone.errors import InputError, summarize_error

_REGISTERED_METHODS: dict[str, BaseMethod] = {}


def register_method(name: str, method: BaseMethod) -> None:
    """Make `method` available as `base=name` in this process. It replaces an earlier registration of `name`.

    Args:
        name: Letters, digits, "_", "-" and ".". It must not be the name of a built-in method.
        method: A module or an object. `LOSS` is "squared", "kl" or "masked" (thresholded cross-entropy).
            `pair(batch)` takes a `MethodContext`, and returns the inputs to train on and their target class
            probabilities [N, C]. The optional `defaults(recipe)` returns settings that override the preset's.

    Raises:
        InputError: `name` or `method` is invalid.
    """
    if validate_setting("base", name) in BASE_METHODS:
        raise InputError(f"{name!r} is a built-in base method. Register the method under another name.")
    if (loss := getattr(method, "LOSS", None)) not in LOSS_KINDS:
        raise InputError(f"LOSS of the base method {name!r} must be one of {', '.join(LOSS_KINDS)}, got {loss!r}.")
    if not callable(getattr(method, "pair", None)):
        raise InputError(f"The base method {name!r} must define the function pair(batch).")
    _REGISTERED_METHODS[name] = method


def import_method(base: str) -> None:
    """Import and register the module `base`, unless a method has that name. It may be in the working directory.

    Pass only a value from the caller, so that a run's config.json cannot cause an import.
    """
    if validate_setting("base", base) in BASE_METHODS or base in _REGISTERED_METHODS:
        return
    original_path = sys.path
    sys.path = [*original_path, str(Path.cwd())]
    try:
        module = import_module(base)
    except Exception as error:  # a third-party module can raise any type
        if isinstance(error, ModuleNotFoundError) and f"{base}.".startswith(f"{error.name}."):
            raise InputError(f"{_describe_valid_bases()} or an importable module, got {base!r}.") from error
        raise InputError(f"Cannot import base={base!r}: {summarize_error(error)}") from error
    finally:
        sys.path = original_path
    register_method(base, cast(BaseMethod, module))


def get_method(base: str) -> BaseMethod:
    """Return the built-in or registered method `base`, or raise InputError."""
    if base in BASE_METHODS:
        return cast(BaseMethod, import_module(f"{__name__}.{base.replace('-', '_')}"))
    if base not in _REGISTERED_METHODS:
        raise InputError(
            f"{_describe_valid_bases()}, got {base!r}. A module that only a config file names is not imported: "
            f"add --base {base}, or call register_method first."
        )
    return _REGISTERED_METHODS[base]


def get_registered_object(base: str) -> BaseMethod | None:
    """Return the method that another process must register as `base`, or None if `import_method` suffices there."""
    method = _REGISTERED_METHODS.get(base)
    return None if method is sys.modules.get(base) else method


def _describe_valid_bases() -> str:
    return f"base must be one of {', '.join([*BASE_METHODS, *_REGISTERED_METHODS])}"
