"""The baseline for `ds3l train`, with timm and scikit-learn: `python baseline_script.py PHOTOS OUT.csv [WEIGHTS]`.

On a GPU it uses one decoding process per core, pinned batches of 256 and bfloat16.
"""

import csv
import os
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets.folder import default_loader

BACKBONE, IMAGE_SIZE = "vit_small_patch14_dinov2.lvd142m", 168
TRANSFORM = transforms.Compose(
    [
        default_loader,
        transforms.Resize((IMAGE_SIZE, IMAGE_SIZE), transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


def load_batch(files: list[Path]) -> torch.Tensor:
    return torch.stack([TRANSFORM(file) for file in files])


@torch.inference_mode()
def main(photo_directory: Path, output_path: Path, weights_path: Path | None = None) -> None:
    is_cuda = torch.cuda.is_available()
    device = "cuda" if is_cuda else "cpu"
    labeled, pool = sorted(photo_directory.glob("labeled/*/*")), sorted(photo_directory.glob("unlabeled/*"))
    overlay = {"file": str(weights_path)} if weights_path else None
    model = timm.create_model(BACKBONE, True, pretrained_cfg_overlay=overlay, num_classes=0, img_size=IMAGE_SIZE)
    model = model.eval().to(device)
    batch_size, worker_count = (256, os.cpu_count() or 2) if is_cuda else (16, 2)
    batches: DataLoader = DataLoader(
        labeled + pool,  # type: ignore[arg-type]
        batch_size,
        num_workers=worker_count,
        collate_fn=load_batch,
        pin_memory=is_cuda,
    )
    with torch.autocast(device, torch.bfloat16, enabled=is_cuda):
        outputs = torch.cat([model(batch.to(device, non_blocking=True)) for batch in batches])
    features = torch.nn.functional.normalize(outputs.float()).cpu().numpy()
    labeled_features, pool_features = features[: len(labeled)], features[len(labeled) :]
    head = LogisticRegression(C=100, max_iter=1000).fit(labeled_features, [file.parent.name for file in labeled])
    threshold = np.quantile(np.sort(labeled_features @ labeled_features.T)[:, -2], 0.05)
    is_unseen = (pool_features @ labeled_features.T).max(1) < threshold
    with output_path.open("w", newline="") as file:
        csv.writer(file).writerows(zip(pool, head.predict(pool_features), is_unseen, strict=True))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
