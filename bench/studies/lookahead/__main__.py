"""Print each weighting variant's test accuracy, in points over the best fixed variant's.

Usage: python -m ds3l_fast.bench.studies.lookahead DATA
"""

import numpy as np

from ds3l_fast.bench.studies.lookahead import pools
from ds3l_fast.bench.studies.lookahead.variants import BEST_FIXED, VARIANTS, train_variant
from ds3l_fast.bench.studies.open_set import tasks
from ds3l_fast.bench.studies.open_set.features import build_extractor
from ds3l_fast.bench.studies.training import compute_accuracy


def measure_accuracies(source: pools.FeatureSource, seed: int, names: list[str]) -> list[list[float]]:
    """Return the test accuracies [pool kinds, variants] of the variants `names`."""
    pool_tasks = (pools.sample_task(source, kind, seed) for kind in pools.POOL_KINDS)
    return [
        [compute_accuracy(train_variant(VARIANTS[name], task, seed).build_classifier(), task.test) for name in names]
        for task in pool_tasks
    ]


def main() -> None:
    parser = tasks.build_parser(__doc__, seeds=4)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments = parser.parse_args()
    names = [name for name in VARIANTS if name in (BEST_FIXED, *arguments.only)]
    extractor = build_extractor(arguments.backbone, arguments.precision)
    sources = (
        pools.make_feature_source(tasks.load_collection(arguments.data, name, extractor))
        for name in arguments.collections
    )
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    accuracies = np.array([measure_accuracies(source, seed, names) for source in sources for seed in seeds])
    best_fixed = accuracies[:, :, [names.index(BEST_FIXED)]]
    print("| | " + " | ".join(pools.POOL_KINDS) + " | Mean |\n" + "|---" * (len(pools.POOL_KINDS) + 2) + "|")
    for name, gains in zip(names, (accuracies - best_fixed).transpose(2, 0, 1), strict=True):
        means = gains.mean(1)  # pools of one collection and seed share their labels, so they are one sample
        cells = [f"{gain:+.1f}" for gain in gains.mean(0)]
        print(f"| {name} | {' | '.join(cells)} | {means.mean():+.2f} ± {means.std() / (len(means) - 1) ** 0.5:.2f} |")
    print(f"\nThe best fixed variant scores {best_fixed.mean():.1f}.")


if __name__ == "__main__":
    main()
