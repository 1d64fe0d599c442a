"""Identifies the Python objects that a run was given, such as a module, which config.json cannot store."""

from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ds3l_fast.standalone.files import compute_digest

DIGEST_LENGTH = 8  # hexadecimal digits
MODULE_BOOKKEEPING = vars(nn.Module()).keys() - {"_modules", "_parameters", "_buffers"}  # hooks, and `training`
LIBRARY_PACKAGES = ("torch", "torchvision", "timm", "builtins")  # whose classes and functions are identified by name
MAX_DEPTH = 100


def describe_objects(objects: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Return the entry `objects` of config.json: by argument name, a description of each object that is not None.

    Its `signature` is the object's name and a digest of its structure, attributes and code. Its `weights` is a digest
    of the values of its parameters.
    """
    return {
        argument: {"signature": compute_signature(value), "weights": _compute_weights_digest(value)}
        for argument, value in objects.items()
        if value is not None
    }


def compute_signature(value: Any) -> str:
    """Return a string such as "Net-1a2b3c4d", which is the same for two initializations of one architecture."""
    name = getattr(value, "__name__", type(value).__name__)
    return f"{name}-{compute_digest(repr(_describe_value(value, ()))).hex()[:DIGEST_LENGTH]}"


def _compute_weights_digest(value: Any) -> str:
    """The digest is of rounded L1 norms, so it is the same on every device and platform."""
    parameters = value.parameters() if isinstance(value, nn.Module) else ()
    norms = [
        f"{parameter.detach().cpu().abs().sum(dtype=torch.float64):.8g}"
        for parameter in parameters
        if not nn.parameter.is_lazy(parameter)
    ]
    return compute_digest(" ".join(norms)).hex()[:DIGEST_LENGTH]


def _describe_value(value: Any, ancestor_ids: tuple[int, ...]) -> Any:
    """Return nested built-in values with a repr that has no memory address and no tensor content."""
    if value is None or isinstance(value, (bool, int, float, str, bytes, torch.dtype)):
        return value
    if id(value) in ancestor_ids or len(ancestor_ids) > MAX_DEPTH:
        return "..."
    describe = partial(_describe_value, ancestor_ids=(*ancestor_ids, id(value)))
    match value:
        case Tensor():
            return None if nn.parameter.is_lazy(value) else tuple(value.shape), value.requires_grad
        case dict():
            return [(describe(key), describe(item)) for key, item in value.items()]
        case list() | tuple():
            return [describe(item) for item in value]
        case set() | frozenset():
            return sorted(repr(describe(item)) for item in value)
        case CodeType():
            return value.co_code, value.co_names, describe(value.co_consts)
        case MethodType():
            return describe(value.__func__)
        case partial():
            return describe((value.func, value.args, value.keywords))
        case FunctionType() if not _is_from_library(value):
            closure = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]  # it may be empty
            return describe((value.__code__, value.__defaults__, closure))
    if hasattr(value, "__qualname__") or not callable(value):  # a class, a library's function, or a plain object
        return getattr(value, "__qualname__", type(value).__qualname__), _describe_scalar_attributes(value)
    attributes = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in MODULE_BOOKKEEPING}
    methods = [
        method
        for base in type(value).__mro__
        if not _is_from_library(base)
        for name, method in sorted(vars(base).items())
        if isinstance(method, FunctionType) and (name == "__call__" or not name.startswith("__"))
    ]
    return type(value).__qualname__, describe(attributes), describe(methods)


def _describe_scalar_attributes(value: Any) -> list[tuple[str, Any]]:
    """Covers a configuration object, without following its references to loggers, datasets or other state."""
    attributes = {} if isinstance(value, type) else getattr(value, "__dict__", {})
    return [(name, item) for name, item in attributes.items() if isinstance(item, (bool, int, float, str))]


def _is_from_library(value: Any) -> bool:
    return (value.__module__ or "").partition(".")[0] in LIBRARY_PACKAGES
