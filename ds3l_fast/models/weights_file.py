"""Creates a timm model from the weights file that `init` names, and verifies that the file fits the model."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ds3l_fast.standalone.errors import InputError, summarize_error

FILE_HINT = "Pass the --model that the file was saved from."


def create_model_from_file(name: str, path: str, options: dict[str, Any]) -> nn.Module:
    """Return the timm model `name`, without a classifier, with all its weights from `path`.

    The state dict may be nested in a checkpoint, and its keys may have a wrapper's prefix, such as `backbone.`.

    Args:
        name: A timm model name.
        path: A safetensors or torch.save file.
        options: Further arguments of `timm.create_model`.

    Raises:
        InputError: `path` is unreadable, lacks a tensor of the model, or holds a model of another size.
    """
    import timm

    tensors = _read_tensors(path)
    try:
        return _create_verified_model(name, path, tensors, options)
    except InputError:
        prefix = _find_prefix(path, tensors, timm.create_model(name, num_classes=0, **options).state_dict())
        if not prefix:
            raise
    tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    return _create_verified_model(name, path, tensors, options)


def _read_tensors(path: str) -> dict[str, Tensor]:
    from timm.models import load_state_dict

    try:
        tensors = dict(_flatten_tensors(load_state_dict(path)))
    except Exception as error:  # the errors of safetensors and pickle have no common base class
        raise InputError(
            f"Cannot read init={path} ({type(error).__name__}). It must be a .safetensors file, or a state dict that "
            "torch.load(weights_only=True) accepts."
        ) from error
    if not tensors:
        raise InputError(f"init={path} holds no tensors.")
    return tensors


def _flatten_tensors(checkpoint: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in checkpoint.items():
        if isinstance(value, Mapping):
            yield from _flatten_tensors(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}", value


def _find_prefix(path: str, file_keys: Collection[str], model_keys: Collection[str]) -> str:
    """Return the prefix under which most of `model_keys` occur in `file_keys`, or "" if none does."""
    match_counts = Counter(
        key[:start]
        for key in file_keys
        for start in range(len(key))
        if (start == 0 or key[start - 1] == ".") and key[start:] in model_keys
    )
    (prefix, match_count), (second_prefix, second_count) = [*match_counts.most_common(2), ("", 0), ("", 0)][:2]
    if match_count == second_count > len(model_keys) / 2:
        raise InputError(f"init={path} holds two models, under {prefix!r} and {second_prefix!r}. Save one of them.")
    return prefix


def _create_verified_model(name: str, path: str, tensors: dict[str, Tensor], options: dict[str, Any]) -> nn.Module:
    """timm converts other libraries' key names and resizes position embeddings, but it ignores missing keys."""
    import timm

    # With a nonzero `num_classes` in the overlay, timm discards the file's classifier.
    overlay = {"state_dict": tensors, "custom_load": False, "num_classes": 1}
    try:
        with _record_incompatible_keys() as (missing_keys, unexpected_keys):
            model: Any = timm.create_model(
                name, pretrained=True, num_classes=0, pretrained_cfg_overlay=overlay, **options
            )
    except Exception as error:  # each architecture's conversion raises its own errors
        details = [line.strip() for line in str(error).splitlines() if "size mismatch" in line]
        cause = details[0] if details else summarize_error(error)
        raise InputError(f"init={path} does not fit model={name}: {cause[:250].rstrip('.')}. {FILE_HINT}") from error
    if missing := sorted(key for key in missing_keys if not key.endswith("num_batches_tracked")):
        raise InputError(
            f"init={path} lacks {len(missing):,} of the {len(model.state_dict()):,} tensors of model={name}, such as "
            f"{missing[0]}. Its first key is {next(iter(tensors))}. {FILE_HINT}"
        )
    # A deeper model of the same family has every key, and further ones in the same stages.
    stages = {key.partition(".")[0] for key in model.state_dict()} - {"head", "classifier", "fc"}
    if extra := sorted(key for key in unexpected_keys if key.endswith(".weight") and key.partition(".")[0] in stages):
        raise InputError(f"init={path} has layers that model={name} lacks, such as {extra[0]}. {FILE_HINT}")
    return model


@contextmanager
def _record_incompatible_keys() -> Iterator[tuple[set[str], set[str]]]:
    """Yield sets that get the missing and unexpected keys of the modules that the block builds and loads."""
    missing_keys: set[str] = set()
    unexpected_keys: set[str] = set()
    parents: set[nn.Module] = set()

    def record_keys(_: nn.Module, keys: Any) -> None:
        missing_keys.update(keys.missing_keys)
        unexpected_keys.update(keys.unexpected_keys)

    def add_load_hook(parent: nn.Module, *_: Any) -> None:
        if parent not in parents:
            parents.add(parent)
            hooks.enter_context(parent.register_load_state_dict_post_hook(record_keys))

    with ExitStack() as hooks, register_module_module_registration_hook(add_load_hook):
        yield missing_keys, unexpected_keys
