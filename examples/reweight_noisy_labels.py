"""Weights noisy CIFAR-10 labels against 1,000 clean ones: `python reweight_noisy_labels.py DATA_DIR [STEPS]`."""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim
from torchvision.datasets import CIFAR10

import ds3l_fast

Examples = tuple[Tensor, Tensor]  # features [N, 256] and labels [N]


def extract_features(images: Tensor) -> Tensor:
    """Return principal components [N, 256] of pooled responses to whitened patches. Only images[:10_000] are fitted."""
    patches = F.unfold(images[:1000] / 255, 6, stride=5).mT.flatten(0, 1)
    mean, (values, vectors) = patches.mean(0), torch.linalg.eigh(patches.T.cov())
    whitening = vectors * (values + 0.01).rsqrt() @ vectors.T
    filters = F.normalize((patches[torch.randperm(len(patches))[:128]] - mean) @ whitening) @ whitening
    maps = (F.conv2d(batch / 255, filters.view(-1, 3, 6, 6), -filters @ mean, 2) for batch in images.split(50))
    features = torch.cat([F.adaptive_avg_pool2d(F.relu(torch.cat([x, -x], 1) - 0.5), 3).flatten(1) for x in maps])
    features.sqrt_().sub_(features[:10_000].mean(0))
    _, scales, components = torch.pca_lowrank(features[:10_000], 256)
    features = features @ (components / scales**0.7)
    return features / features[:10_000].std()


def build_classifier(step_count: int, decay: float) -> tuple[nn.Module, optim.AdamW, optim.lr_scheduler.LRScheduler]:
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = optim.AdamW(model.parameters(), weight_decay=decay, fused=True)
    return model, optimizer, optim.lr_scheduler.OneCycleLR(optimizer, 0.01, step_count + 1, pct_start=0.1)


def sample_batch(examples: Examples, batch_size: int) -> Examples:
    indices = torch.randint(len(examples[1]), (batch_size,))
    return examples[0][indices], examples[1][indices]


def compute_weights(logits: Tensor, losses: Tensor, labels: Tensor, transition: Tensor) -> Tensor:
    """Return the normalized posterior of each label. `transition` [label, true class] has the noise model's logits."""
    weights = (logits + transition.log_softmax(0)[labels]).softmax(1).gather(1, labels[:, None])[:, 0]
    return weights / weights.mean()


def compute_outer_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """A bounded loss. Cross-entropy penalizes confidence, so its meta-gradient favors the flipped labels."""
    return -(-0.5 * F.cross_entropy(logits, labels, reduction="none")).exp().mean()


def train_model(
    noisy: Examples, clean: Examples, step_count: int = 1000, decay: float = 1, clean_weight: float = 0.1
) -> tuple[nn.Module, Tensor]:
    model, optimizer, scheduler = build_classifier(step_count, decay)
    weight_optimizer = optim.Adam([transition := torch.zeros(10, 10, requires_grad=True)], 0.03)
    meta_step = ds3l_fast.MetaStep(model, optimizer, partial(F.cross_entropy, reduction="none"), compute_outer_loss)
    for _ in range(step_count):
        optimizer.zero_grad()
        weight_optimizer.zero_grad()
        (features, labels), batch = sample_batch(clean, 25), sample_batch(noisy, 250)
        (clean_weight * F.cross_entropy(model(features), labels)).backward()
        meta_step(batch, sample_batch(clean, 250), partial(compute_weights, labels=batch[1], transition=transition))
        weight_optimizer.step()
        scheduler.step()
    return model, transition.detach()


if __name__ == "__main__":
    train, test = (CIFAR10(sys.argv[1], is_train, download=True) for is_train in (True, False))
    images = torch.cat([torch.from_numpy(dataset.data) for dataset in (train, test)]).permute(0, 3, 1, 2)
    (features, test_features), labels = extract_features(images).split(len(train.data)), torch.tensor(train.targets)
    noisy = features[1000:], torch.where(torch.rand(len(labels)) < 0.4, (labels + 1) % 10, labels)[1000:]
    model, _ = train_model(noisy, (features[:1000], labels[:1000]), *map(int, sys.argv[2:]))
    print(f"Test accuracy: {(model(test_features).argmax(1) == torch.tensor(test.targets)).float().mean():.1%}")
