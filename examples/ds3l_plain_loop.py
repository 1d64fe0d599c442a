"""DS3L with the Pi model in an ordinary training loop: `python ds3l_plain_loop.py DATA_DIR [STEPS]`.

MNIST's digits 0 to 5 have ten labels each. The unlabeled pool holds all ten digits.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.datasets import MNIST
from torchvision.transforms import v2

import ds3l_fast

NUM_SEEN, LABELS_PER_CLASS, BATCH_SIZE = 6, 10, 50
to_float = v2.ToDtype(torch.float32, scale=True)
augment = v2.Compose([v2.RandomAffine(15, (0.1, 0.1), (0.9, 1.1)), to_float, v2.GaussianNoise(sigma=0.15)])


def augment_batch(images: Tensor) -> Tensor:
    return torch.stack([augment(image) for image in images])


def compute_consistency_losses(logits: Tensor, target: Tensor) -> Tensor:
    return (logits.softmax(1) - target).square().sum(1)


def train_model(images: Tensor, labels: Tensor, pool: Tensor, step_count: int = 1000) -> nn.Module:
    """`images` and `pool` are uint8 [N, 1, 28, 28]."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5, 2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, NUM_SEEN)),
    )
    weight_net = nn.Sequential(nn.Linear(NUM_SEEN, 100), nn.ReLU(), nn.Linear(100, 1), nn.Sigmoid())
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    weight_optimizer = torch.optim.Adam(weight_net.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    meta_step = ds3l_fast.MetaStep(model, optimizer, compute_consistency_losses, F.cross_entropy)

    for _ in range(step_count):
        optimizer.zero_grad()
        weight_optimizer.zero_grad()
        inner_indices, outer_indices = torch.randint(len(labels), (2, BATCH_SIZE))
        F.cross_entropy(model(augment_batch(images[inner_indices])), labels[inner_indices]).backward()
        unlabeled = pool[torch.randint(len(pool), (BATCH_SIZE,))]
        with torch.no_grad():
            target = model(augment_batch(unlabeled)).softmax(1)
        meta_step(
            (augment_batch(unlabeled), target),
            (augment_batch(images[outer_indices]), labels[outer_indices]),
            lambda logits, losses: weight_net(logits.softmax(1))[:, 0],
        )
        weight_optimizer.step()
        scheduler.step()
    return model.eval()


if __name__ == "__main__":
    train, test = MNIST(sys.argv[1], True, download=True), MNIST(sys.argv[1], False, download=True)
    labeled = torch.cat([(train.targets == digit).nonzero()[:LABELS_PER_CLASS, 0] for digit in range(NUM_SEEN)])
    model = train_model(train.data[labeled, None], train.targets[labeled], train.data[:, None], *map(int, sys.argv[2:]))
    is_seen = test.targets < NUM_SEEN
    predictions = model(to_float(test.data[is_seen, None])).argmax(1)
    print(f"Test accuracy on the seen digits: {(predictions == test.targets[is_seen]).float().mean():.1%}")
