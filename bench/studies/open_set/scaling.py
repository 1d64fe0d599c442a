"""Measure the closed-form solver's time and memory against the number of images, on synthetic features.

Usage: python -m ds3l_fast.bench.studies.open_set.scaling [SIZE...]
"""

import resource
import sys
import time

import torch

from ds3l_fast.analysis.active_learning import select_queries
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.solvers.closed_form.fitting import fit, refit

LAYER_COUNT, WIDTH, CLASS_COUNT, SEEN_CLASS_COUNT, LABEL_COUNT = 10, 384, 10, 6, 120


def measure_solver(size: int) -> str:
    generator = torch.Generator().manual_seed(0)
    truth = torch.cat(
        [
            torch.arange(LABEL_COUNT) % SEEN_CLASS_COUNT,
            torch.randint(CLASS_COUNT, (size - LABEL_COUNT,), generator=generator),
        ]
    )
    centers = 0.3 * torch.randn(CLASS_COUNT, LAYER_COUNT, WIDTH, generator=generator)
    features = torch.empty(size, LAYER_COUNT, WIDTH, dtype=torch.float16)
    for chunk, classes in zip(features.split(1024), truth.split(1024), strict=True):
        chunk.copy_(centers[classes] + torch.randn(chunk.shape, generator=generator))
    labels = truth.where(torch.arange(size) < LABEL_COUNT, UNLABELED)

    start_time = time.process_time()
    result = fit(features, labels, SEEN_CLASS_COUNT)
    fit_end_time = time.process_time()
    arrays = result.embedding.numpy(), result.probabilities.numpy(), result.unseen.numpy(), labels.numpy() >= 0
    rows = select_queries(*arrays, 25).rows
    query_end_time = time.process_time()
    labels[rows[:3]] = truth[rows[:3]]
    refit(result.embedding_index, labels, CLASS_COUNT)
    seconds = fit_end_time - start_time, query_end_time - fit_end_time, time.process_time() - query_end_time
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"| {size:,} | " + " | ".join(f"{value:.1f}" for value in (*seconds, peak_gigabytes)) + " |"


if __name__ == "__main__":
    print("CPU seconds\n\n| Images | Fit | 25 suggestions | Refit | Peak GB |\n|---|---|---|---|---|")
    for size in sorted(map(int, sys.argv[1:])) or [2_500, 10_000, 100_000]:
        print(measure_solver(size))
