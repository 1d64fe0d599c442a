"""Measure how often a model's outcome is the same on low-precision and on float32 features.

The model is fitted on features in `--precision`.

Usage: python -m ds3l_fast.bench.studies.open_set.runtimes DATA
"""

import torch
from torch import Tensor

from ds3l_fast.bench.studies.open_set.features import build_extractor, extract_features
from ds3l_fast.bench.studies.open_set.results import ResultTable
from ds3l_fast.bench.studies.open_set.tasks import build_parser, generate_tasks
from ds3l_fast.core.labels import UNSEEN
from ds3l_fast.inference.predictor import is_near_boundary
from ds3l_fast.solvers.closed_form.model import predict


def get_outcomes(probabilities: Tensor, seen_score: Tensor) -> Tensor:
    return torch.where(seen_score < 0, UNSEEN, probabilities.argmax(1))


def main() -> None:
    arguments = build_parser(__doc__, seeds=6).parse_args()
    extractor, results = build_extractor(arguments.backbone, "float32"), ResultTable("Percent of the images")
    for task in generate_tasks(arguments):
        model = task.fit().model
        outputs = predict(model, task.collection.features)
        is_equal = get_outcomes(*outputs) == get_outcomes(
            *predict(model, extract_features(task.collection.paths, extractor))
        )
        is_rechecked = torch.from_numpy(is_near_boundary(*(output.numpy() for output in outputs)))
        masks = {
            "Agreement": is_equal,
            "Near a decision boundary": is_rechecked,
            "Agreement after the float32 recheck": is_equal | is_rechecked,
        }
        for name, mask in masks.items():
            results.add_metrics(name, task, 100 * float(mask.double().mean()))
    print(results)


if __name__ == "__main__":
    main()
