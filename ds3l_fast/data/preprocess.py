"""Input normalization: per-channel standardization, or global contrast normalization and ZCA whitening."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ds3l_fast.core.cache import Cache, compute_code_digest
from ds3l_fast.data.split import ImageDataset
from ds3l_fast.standalone.errors import InputError

MAX_ZCA_DIMENSIONS = 64 * 64 * 3
ZCA_EPSILON = 0.1  # added to every eigenvalue, which bounds the gain of low-variance directions
MAX_ZCA_IMAGES = 50_000
MAX_STATISTICS_VALUES = 2**23  # the approximate number of pixel values from which the mean and std are estimated


class Preprocessor(nn.Module):
    """Normalizes inputs of `shape`, with whitening if `zca`. Its statistics must be fitted, set or loaded."""

    mean: Tensor
    std: Tensor
    zca: Tensor  # [dimensions, dimensions], or empty

    def __init__(self, shape: Sequence[int], zca: bool = False) -> None:
        super().__init__()
        dimensions = math.prod(shape)
        if zca and dimensions > MAX_ZCA_DIMENSIONS:
            raise InputError(f"zca=true takes images of up to 64 x 64 pixels, got {tuple(shape)}. Use --set zca=false.")
        self.register_buffer("mean", torch.zeros(*shape) if zca else torch.zeros(shape[0], *[1] * (len(shape) - 1)))
        self.register_buffer("std", torch.ones_like(self.mean))
        self.register_buffer("zca", torch.eye(dimensions if zca else 0))

    def scale_pixels(self, raw: Tensor) -> Tensor:
        """Cast `raw` to this module's dtype. uint8 is scaled to [0, 1], and floats are not scaled."""
        return raw.to(self.mean.dtype) / 255 if raw.dtype == torch.uint8 else raw.to(self.mean.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if not self.zca.numel():
            return (x - self.mean) / self.std
        return ((normalize_contrast(x) - self.mean.flatten()) @ self.zca).view(x.shape)

    def set_statistics(self, mean: Sequence[float] | Tensor, std: Sequence[float] | Tensor) -> None:
        for buffer, values in (self.mean, mean), (self.std, std):
            buffer.copy_(torch.as_tensor(values).view(buffer.shape))

    def fit(self, images: ImageDataset) -> None:
        """Estimate the statistics from a fixed sample of `images`. The whitening matrix is cached."""
        if not self.zca.numel():
            sample = images.sample_subset(MAX_STATISTICS_VALUES // math.prod(images.shape) + 2)
            x = self.scale_pixels(sample.read_batch().cpu()).transpose(0, 1).flatten(1)  # [channels, values]
            self.set_statistics(x.mean(1), x.std(1).square().mean().sqrt().clamp(min=1e-6).expand(len(x)))
            return
        dimensions, sample = len(self.zca), images.sample_subset(MAX_ZCA_IMAGES)
        cache = Cache(f"ZCA by {compute_code_digest(__name__)}")
        key = f"{sample.compute_fingerprint()} {sample.shape}".encode()
        (value,) = cache.get([key])
        if value is None:
            value = self.compute_zca(sample).float().numpy().tobytes()
            cache.put({key: value})
        statistics = torch.from_numpy(np.frombuffer(value, np.float32).reshape(dimensions + 1, dimensions).copy())
        self.mean.copy_(statistics[0].view(self.mean.shape))
        self.zca.copy_(statistics[1:])

    def compute_zca(self, images: ImageDataset) -> Tensor:
        """Return [1 + dimensions, dimensions]: the mean of `images`, followed by their whitening matrix."""
        total, gram = torch.zeros(len(self.zca)), torch.zeros_like(self.zca)
        for raw in images.iter_batches(2048):
            x = normalize_contrast(self.scale_pixels(raw.cpu()))
            total += x.sum(0)
            gram += x.T @ x
        mean = total / len(images)
        eigenvalues, eigenvectors = torch.linalg.eigh(gram / len(images) - mean.outer(mean))
        whitening = eigenvectors * (eigenvalues.clamp(min=0) + ZCA_EPSILON).rsqrt() @ eigenvectors.T
        return torch.cat([mean[None], whitening])


def normalize_contrast(x: Tensor) -> Tensor:
    """Flatten each image of `x` [N, ...] to a row with mean 0 and variance 1."""
    rows = x.flatten(1)
    rows = rows - rows.mean(1, keepdim=True)
    return rows / rows.square().mean(1, keepdim=True).sqrt().clamp(min=1e-4)
