"""Compare test accuracy, AUC and open-set accuracy with the baselines.

Usage: python -m ds3l_fast.bench.studies.open_set.quality DATA
"""

from collections.abc import Callable
from functools import partial

from ds3l_fast.bench.studies.open_set import baselines
from ds3l_fast.bench.studies.open_set.features import CLASS_TOKEN_INDEX
from ds3l_fast.bench.studies.open_set.results import ResultTable
from ds3l_fast.bench.studies.open_set.tasks import (
    DEFAULT_COLLECTIONS,
    OpenSetTask,
    TaskPrediction,
    build_parser,
    compute_metrics,
    generate_tasks,
)
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions, ClosedFormResult
from ds3l_fast.solvers.closed_form.model import predict


def get_prediction(task: OpenSetTask, result: ClosedFormResult) -> TaskPrediction:
    pool = slice(len(task.labeled), None)
    test = predict(result.model, task.collection.features[task.test])[0]
    return TaskPrediction(
        test.argmax(1).numpy(), result.probabilities[pool].argmax(1).numpy(), result.seen_score[pool].numpy()
    )


def predict_ds3l(task: OpenSetTask, solver_options: ClosedFormOptions | None = None) -> TaskPrediction:
    return get_prediction(task, task.fit(solver_options))


def predict_from_class_token(task: OpenSetTask) -> TaskPrediction:
    return predict_ds3l(
        task._replace(collection=task.collection._replace(features=task.collection.features[:, [CLASS_TOKEN_INDEX]]))
    )


METHODS: dict[str, Callable[[OpenSetTask], TaskPrediction]] = {
    "script": baselines.predict_logistic_regression,
    "label-spreading": baselines.predict_label_spreading,
    "cleanlab": baselines.predict_cleanlab,
    "supervised": partial(predict_ds3l, solver_options=ClosedFormOptions(use_pool=False)),
    "class-token": predict_from_class_token,
    "ds3l": predict_ds3l,
}


def main() -> None:
    parser = build_parser(__doc__, seeds=18, collections=[*DEFAULT_COLLECTIONS, "clothing", "cifar100"])
    parser.add_argument("--methods", nargs="*", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--command", help="also run this ds3l command, such as another version's, on each task")
    arguments = parser.parse_args()
    methods = {name: METHODS[name] for name in arguments.methods}
    if arguments.command:
        methods["command"] = partial(baselines.predict_with_command, command=arguments.command)
    results = ResultTable("Accuracy / AUC / open-set accuracy")
    for task in generate_tasks(arguments):
        for name, method in methods.items():
            results.add_metrics(name, task, *compute_metrics(task, method(task)))
    print(results)


if __name__ == "__main__":
    main()
