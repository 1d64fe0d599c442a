"""timm backbones, and the linear head that is trained on their features."""

import difflib
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds3l_fast.core.logging import logger
from ds3l_fast.core.settings import CUSTOM_MODULE, DEFAULT_BACKBONE, Settings
from ds3l_fast.models.architectures import is_builtin_architecture
from ds3l_fast.models.weights_file import create_model_from_file
from ds3l_fast.standalone.errors import InputError, summarize_error

# License identifiers in timm's pretrained configs.
NON_COMMERCIAL_LICENSES = re.compile(r"-nc-|non-?commercial|apple-amlr|seer-license")
PERMISSIVE_LICENSES = re.compile(r"apache-2\.0|mit|bsd-\d-clause|cc-by-4\.0")


def validate_timm_name(name: str) -> None:
    """Raise InputError unless `name` is registered in timm.

    timm also accepts hub ids and paths, which a config.json from elsewhere must not be able to load.
    """
    if name == DEFAULT_BACKBONE:  # importing timm takes seconds
        return
    import timm

    if ":" in name or not timm.is_model(name):
        matches = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        raise InputError(f"model must be cnn, small, deep, strided, wrn-D-W or a timm name, got {name!r}.{hint}")


def get_license_warning(settings: Settings) -> str | None:
    """Return a warning if the pretrained weights of `settings.model` have a license that is not permissive."""
    name = settings.model
    if name in (CUSTOM_MODULE, DEFAULT_BACKBONE) or is_builtin_architecture(name) or settings.init == "random":
        return None
    import timm

    try:
        license_id = (getattr(timm.get_pretrained_cfg(name), "license", None) or "").lower()
    except RuntimeError:  # an unknown tag, which TimmBackbone reports
        return None
    if not license_id or PERMISSIVE_LICENSES.fullmatch(license_id):
        return None
    is_non_commercial = NON_COMMERCIAL_LICENSES.search(license_id)
    terms = "which forbids commercial use" if is_non_commercial else "so check that it allows your use"
    return (
        f"The pretrained weights of {name} have the license {license_id!r}, {terms}. "
        "The run's model and its exports contain those weights."
    )


def _create_model(name: str, init: str, image_size: int, pretrained_config: Any) -> nn.Module:
    import timm

    options: dict[str, Any] = {"img_size": image_size} if pretrained_config.fixed_input_size else {}
    if init not in ("pretrained", "random"):
        return create_model_from_file(name, init, options)
    if init == "pretrained" and pretrained_config.hf_hub_id:
        from ds3l_fast.models.weights_download import download_weights  # huggingface_hub is slow to import

        path = download_weights(pretrained_config.hf_hub_id, pretrained_config.hf_hub_filename)
        options["pretrained_cfg_overlay"] = {"file": path, "custom_load": path.endswith(".npz")}
    elif init == "pretrained" and pretrained_config.url:
        logger.info(f"Loading the weights from {pretrained_config.url}, or from torch's cache.")
    return timm.create_model(name, pretrained=init == "pretrained", num_classes=0, **options)


class TimmBackbone(nn.Module):
    """Maps images [N, 1 or 3, H, W] with values in [0, 1] to features [N, num_features].

    Args:
        name: A timm model name.
        init: "pretrained", "random", or the path of a weights file.
        image_size: The side, in pixels, that images are resized to.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, init: str, image_size: int) -> None:
        import timm

        super().__init__()
        validate_timm_name(name)
        if init not in ("pretrained", "random") and not Path(init).is_file():
            raise InputError(f"init must be pretrained, random or a weights file, and there is no file {init}.")
        try:
            pretrained_config: Any = timm.get_pretrained_cfg(name)
            self.timm = _create_model(name, init, image_size, pretrained_config)
            with torch.no_grad():
                self.num_features = self.timm.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]
        except InputError:
            raise
        except Exception as error:  # timm's errors have no common base class
            raise InputError(
                f"Cannot load {name} at {image_size} px: {summarize_error(error)[:200].rstrip('.')}. "
                "Check --model and --image-size, or pass local weights as --init FILE."
            ) from error
        self.image_size = image_size
        self.register_buffer("mean", torch.tensor(pretrained_config.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(pretrained_config.std).view(3, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.timm(self.normalize_images(x))

    def normalize_images(self, x: Tensor) -> Tensor:
        """Resize the images `x` to `image_size`, and standardize them as in pretraining."""
        size = self.image_size, self.image_size
        if x.shape[2:] != size:
            x = F.interpolate(x, size, mode="bilinear")
        return (x - self.mean) / self.std


class LinearHead(nn.Module):
    """A linear layer on L2-normalized features. Its logits are multiplied by `lr_scale`, so that it learns faster."""

    def __init__(self, num_features: int, num_outputs: int, lr_scale: float) -> None:
        super().__init__()
        self.linear, self.lr_scale = nn.Linear(num_features, num_outputs, bias=False), lr_scale
        nn.init.zeros_(self.linear.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.lr_scale * self.linear(F.normalize(x))
