"""An inference-only timm backbone, its multi-layer features, and the parity check for its device and precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.core.device import resolve_backbone_device, resolve_precision
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.settings import Settings
from ds3l_fast.models.timm_backbone import TimmBackbone
from ds3l_fast.standalone.errors import summarize_error

MAX_FEATURE_ERROR = 0.1  # relative L2 error. bfloat16 gives 0.02 with the default backbone


def make_autocast_context(precision: str, device: torch.device) -> AbstractContextManager:
    """Return a bfloat16 autocast context if `precision` resolves to bfloat16 on `device`, else a no-op."""
    if torch.compiler.is_exporting() or resolve_precision(precision, device) != torch.bfloat16:
        return nullcontext()  # an exported program is float32, and must not name a device
    return torch.autocast(device.type, torch.bfloat16)


def make_synthetic_images(image_size: int) -> Tensor:
    """Return two smooth, deterministic images [2, 3, image_size, image_size] with values in [0, 1]."""
    coarse = torch.rand(2, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    return F.interpolate(coarse, image_size, mode="bilinear")


def extract_multilayer_features(model: Any, images: Tensor) -> Tensor:
    """Return the features [N, layers, width] of normalized `images`, from shallow to deep. Traceable by torch.export.

    Early blocks separate textures, and late blocks objects. If the timm `model` is a `VisionTransformer`, there are
    ten layers, each passed through its final norm: the mean and standard deviation of the patch tokens after 1/4, 2/4
    and 3/4 of the blocks; the class token after 3/4; and the class token, mean and maximum after the last block.
    Without a class token there are eight. Any other model gives one layer, its pooled features.
    `vit_graph` computes the same layers for the default backbone.
    """
    if not _is_standard_vit(model):
        return model(images).float()[:, None]
    depth, layers = len(model.blocks), []
    tokens = model.norm_pre(model._pos_embed(model.patch_embed(images)))
    for quarter in range(1, 5):
        for block in model.blocks[(quarter - 1) * depth // 4 : quarter * depth // 4]:
            tokens = block(tokens)
        normalized = model.norm(tokens.float()).float()
        patches = normalized[:, model.num_prefix_tokens :]
        mean = patches.mean(1)
        class_token = [normalized[:, 0]] if model.has_class_token and quarter >= 3 else []
        if quarter == 4:
            layers += [*class_token, mean, patches.amax(1)]
        else:
            layers += [mean, ((patches * patches).mean(1) - mean * mean).clamp(min=0).sqrt(), *class_token]
    return torch.stack(layers, 1)


def _count_feature_layers(model: Any) -> int:
    if not _is_standard_vit(model):
        return 1
    return 10 if model.has_class_token else 8


def _is_standard_vit(model: Any) -> bool:
    """Subclasses and variants of `VisionTransformer` are excluded, since their blocks take other arguments."""
    return type(model).__name__ == "VisionTransformer" and len(model.blocks) >= 4


class FrozenBackbone(TimmBackbone):
    """Maps images (uint8, or float in [0, 1]) on any device to features on the same device.

    The features are [N, layers, width] for the closed-form solver, and the pooled [N, width] otherwise.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.model, settings.init, settings.image_size)
        self.precision = settings.precision
        self.is_multilayer = settings.solver_traits.uses_multilayer_features
        self.to(torch.float64 if settings.precision == "float64" else torch.float32).eval()
        layer_axis = (_count_feature_layers(self.timm),) if self.is_multilayer else ()
        self.output_shape = (*layer_axis, self.num_features)

    def forward(self, images: Tensor, force_float32: bool = False) -> Tensor:
        if images.device != self.mean.device:
            return self(images.to(self.mean.device), force_float32).to(images.device)
        x = images.to(self.mean.dtype)
        x = self.normalize_images(x / 255 if images.dtype == torch.uint8 else x)
        with make_autocast_context("float32" if force_float32 else self.precision, x.device):
            return (extract_multilayer_features(self.timm, x) if self.is_multilayer else self.timm(x)).to(x.dtype)

    @torch.no_grad()
    def move_with_parity_check(self, device_name: str, device: torch.device, fallbacks: FallbackLog) -> None:
        """Move from the CPU to the accelerator if the features there match the CPU's float32 features.

        Otherwise fall back to float32, or else stay on the CPU.

        Args:
            device_name: The `device` setting.
            device: The device that `device_name` resolved to for training.
            fallbacks: Records the fallback, if any.
        """
        target = resolve_backbone_device(device_name, device)
        if target.type == "cpu":
            return
        images = make_synthetic_images(self.image_size)
        requested_precision, self.precision = self.precision, "float32"
        expected = self(images)

        def find_failure(precision: str) -> str:
            self.precision = precision
            try:
                relative_error = float((self.to(target)(images) - expected).norm() / expected.norm())
            except (RuntimeError, TypeError) as error:  # an unsupported operator or dtype, or out of memory
                return summarize_error(error)
            if relative_error <= MAX_FEATURE_ERROR:
                return ""
            return f"the features differ from the CPU's by {relative_error:.0%}"

        if not (failure := find_failure(requested_precision)):
            return
        if resolve_precision(requested_precision, target) == torch.bfloat16 and not find_failure("float32"):
            fallbacks.record_fallback("precision", "bfloat16", failure)
        else:
            fallbacks.record_fallback("device", "the GPU for the backbone", failure)
            self.cpu().precision = requested_precision
