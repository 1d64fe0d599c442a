"""The built-in network architectures, which are trained from scratch.

Submodule names (`early`, `late`, `head`, `activate`, `branch`, `shortcut`, `filters`) are keys in saved models.
"""

import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds3l_fast.standalone.errors import InputError

ARCHITECTURE_PATTERN = re.compile(
    r"cnn|wrn-(?P<depth>\d+)-(?P<widen_factor>\d+)|(?P<family>small|deep|strided)(?:-(?P<width>\d+))?"
)


def is_builtin_architecture(name: str) -> bool:
    """Return whether `name` is cnn, wrn-D-W, or small, deep or strided with an optional -WIDTH."""
    return ARCHITECTURE_PATTERN.fullmatch(name) is not None


def build_architecture(name: str, shape: Sequence[int], num_outputs: int) -> nn.Module:
    """Build the built-in network `name`, which maps [N, *shape] images to [N, num_outputs] logits.

    Raises:
        InputError: `shape` is not [channels, height, width] with sides of at least 8, or `name` has an invalid size.
    """
    match = ARCHITECTURE_PATTERN.fullmatch(name)
    assert match
    if len(shape) != 3 or min(shape[1:]) < 8:
        raise InputError(f"model={name!r} requires images of at least 8 x 8 pixels, got shape {tuple(shape)}.")
    if name == "cnn":
        return build_two_layer_cnn(shape, num_outputs)
    if match["depth"]:
        return build_wide_resnet(int(match["depth"]), int(match["widen_factor"]), shape[0], num_outputs)
    families = {"small": (SmallNet, 48), "deep": (DeepNet, 64), "strided": (StridedNet, 24)}
    network_class, default_width = families[match["family"]]
    width = int(match["width"] or default_width)
    if not 1 <= width <= 1024:
        raise InputError(f"The width in model={name!r} must be between 1 and 1024, got {width}.")
    return network_class(shape[0], width, num_outputs)


def build_two_layer_cnn(shape: Sequence[int], num_outputs: int) -> nn.Module:
    """Build the paper's MNIST network for images of `shape` [channels, height, width]."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in (shape[0], 16), (16, 32):
        # ReLU commutes with max-pooling, and costs a quarter as much after it.
        layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.MaxPool2d(3, 2, 1), nn.ReLU()]
    num_features = 32 * -(-shape[1] // 4) * -(-shape[2] // 4)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(num_features, num_outputs))


class PreActivationBlock(nn.Module):
    """The residual block of a wide ResNet."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(in_channels), nn.LeakyReLU(0.1, inplace=True))
        self.branch = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.LeakyReLU(0.1, inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
        )
        changes_shape = (in_channels, stride) != (out_channels, 1)
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False) if changes_shape else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.branch(activated) + (x if self.shortcut is None else self.shortcut(activated))


def build_wide_resnet(depth: int, widen_factor: int, image_channels: int, num_outputs: int) -> nn.Module:
    """Build WRN-`depth`-`widen_factor` (Zagoruyko and Komodakis, 2016)."""
    if depth < 10 or depth % 6 != 4 or not 1 <= widen_factor <= 64:
        raise InputError(
            f"model=wrn-D-W requires a depth D of 10, 16, 22, 28, ... and a width W from 1 to 64, "
            f"got D={depth}, W={widen_factor}."
        )
    channels = 16
    layers: list[nn.Module] = [nn.Conv2d(image_channels, channels, 3, padding=1, bias=False)]
    for stage in range(3):
        out_channels = 16 * widen_factor * 2**stage
        for block in range((depth - 4) // 6):
            layers.append(PreActivationBlock(channels, out_channels, stride=2 if stage and not block else 1))
            channels = out_channels
    pooling = nn.BatchNorm2d(channels), nn.LeakyReLU(0.1, inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *pooling, nn.Linear(channels, num_outputs))


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, pool: bool = False
) -> nn.Module:
    """Build a convolution, a 2 x 2 max-pool if `pool` is true, BatchNorm and ReLU."""
    pooling = [nn.MaxPool2d(2)] if pool else []
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(out_channels), nn.ReLU())


def _pool_quadrants(feature_maps: Tensor) -> Tensor:
    """Average each quadrant of `feature_maps` [N, C, H, W]. The quadrants overlap along an odd side."""
    sides = feature_maps.shape[2:]
    return F.avg_pool2d(feature_maps, [side - side // 2 for side in sides], [max(side // 2, 1) for side in sides])


class TwoStageNet(nn.Module):
    """A network whose embedding includes the feature maps of its first stage.

    The last layer alone discards the features that separate an unseen class from the nearest labeled one.
    """

    early: nn.Module
    late: nn.Module
    head: nn.Module
    early_weight = 1.0  # of the first stage in the embedding, relative to the second

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.late(self.early(x)).mean((2, 3)))

    def logits_and_embedding(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [N, outputs] and the embedding [N, dimensions] of the images `x`."""
        early_maps = self.early(x)
        late_maps = self.late(early_maps)
        early, late = (F.normalize(_pool_quadrants(maps).flatten(1)) for maps in (early_maps, late_maps))
        return self.head(late_maps.mean((2, 3))), torch.cat([self.early_weight * early, late], 1)


class PatchWhitening(nn.Module):
    """A fixed convolution that whitens patches. It keeps the `max_filters` directions of highest variance."""

    filters: Tensor

    def __init__(self, image_channels: int, kernel_size: int, stride: int, max_filters: int) -> None:
        super().__init__()
        self.stride = stride
        num_filters = min(max_filters, kernel_size * kernel_size * image_channels)
        filters = torch.randn(num_filters, image_channels, kernel_size, kernel_size) / kernel_size
        self.register_buffer("filters", filters)

    def fit(self, x: Tensor) -> None:
        """Set the filters from the patch covariance of the images `x` [N, C, H, W]."""
        patches = F.unfold(x.double(), self.filters.shape[2:], stride=2).transpose(1, 2).flatten(0, 1)
        eigenvalues, eigenvectors = torch.linalg.eigh(patches.T @ patches / len(patches))
        # eigh leaves each sign to the platform. Fixing it makes the filters reproducible.
        signs = (torch.arange(len(eigenvalues)).to(eigenvectors).cos() @ eigenvectors).sign()
        filters = (eigenvectors * signs * (eigenvalues.clamp(min=0) + 5e-3).rsqrt()).T[-len(self.filters) :]
        self.filters.copy_(filters.reshape(self.filters.shape))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.filters, stride=self.stride, padding=1)


class SmallNet(TwoStageNet):
    """The model `small`, for 32 px photos on a CPU."""

    early_weight = 1.5

    def __init__(self, image_channels: int, width: int, num_outputs: int) -> None:
        super().__init__()
        whitening = PatchWhitening(image_channels, kernel_size=4, stride=2, max_filters=32)
        self.early = nn.Sequential(
            whitening,
            build_conv_block(len(whitening.filters), width, kernel_size=1),
            build_conv_block(width, width),
            build_conv_block(width, 2 * width, pool=True),
            build_conv_block(2 * width, 2 * width),
        )
        self.late = nn.Sequential(
            build_conv_block(2 * width, 4 * width, pool=True), build_conv_block(4 * width, 4 * width)
        )
        self.head = nn.Linear(4 * width, num_outputs)


class ResidualBlock(nn.Sequential):
    """Two convolution blocks with a skip connection."""

    def __init__(self, channels: int) -> None:
        super().__init__(build_conv_block(channels, channels), build_conv_block(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class DeepNet(TwoStageNet):
    """The model `deep`, for 32 px photos. Unlike `SmallNet`, it whitens at stride 1 and has skip connections."""

    early_weight = 1.5

    def __init__(self, image_channels: int, width: int, num_outputs: int) -> None:
        super().__init__()
        whitening = PatchWhitening(image_channels, kernel_size=3, stride=1, max_filters=24)
        self.early = nn.Sequential(
            whitening,
            build_conv_block(len(whitening.filters), width, kernel_size=1, pool=True),
            ResidualBlock(width),
            build_conv_block(width, 2 * width, pool=True),
            ResidualBlock(2 * width),
        )
        self.late = nn.Sequential(
            build_conv_block(2 * width, 4 * width, pool=True), build_conv_block(4 * width, 4 * width)
        )
        self.head = nn.Linear(4 * width, num_outputs)


class StridedNet(TwoStageNet):
    """The model `strided`, for digits: four convolutions, three of them with stride 2."""

    def __init__(self, image_channels: int, width: int, num_outputs: int) -> None:
        super().__init__()
        self.early = nn.Sequential(
            build_conv_block(image_channels, width, kernel_size=5, stride=2),
            build_conv_block(width, 2 * width, stride=2),
        )
        self.late = nn.Sequential(
            build_conv_block(2 * width, 2 * width), build_conv_block(2 * width, 4 * width, stride=2)
        )
        self.head = nn.Linear(4 * width, num_outputs)
