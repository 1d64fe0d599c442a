"""Baselines for the closed-form solver. Unless stated, they use the backbone's class token at unit length."""

import csv
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from sklearn.semi_supervised import LabelSpreading
from torch import Tensor

from ds3l_fast.bench.studies.open_set.features import CLASS_TOKEN_INDEX
from ds3l_fast.bench.studies.open_set.tasks import OpenSetTask, TaskPrediction
from ds3l_fast.solvers.closed_form.fitting import ClosedFormResult
from ds3l_fast.solvers.closed_form.model import standardize_layers

KERNEL_RIDGE = 0.03
REJECTED_LABEL_FRACTION = 0.1  # each baseline's threshold rejects this fraction of the labeled images


def get_class_tokens(task: OpenSetTask, images: np.ndarray) -> np.ndarray:
    return normalize(task.collection.features[images, CLASS_TOKEN_INDEX].float().numpy())


def make_logistic_regression() -> LogisticRegression:
    return LogisticRegression(C=30, max_iter=1000)  # C=1 underfits unit vectors


def predict_logistic_regression(task: OpenSetTask) -> TaskPrediction:
    """Classify by logistic regression, and reject images that are far from every labeled image."""
    labeled, queries = (
        get_class_tokens(task, task.labeled),
        get_class_tokens(task, np.concatenate([task.test, task.pool])),
    )
    head = make_logistic_regression().fit(labeled, task.truth[task.labeled])
    threshold = np.quantile((labeled @ labeled.T - 2 * np.eye(len(labeled))).max(1), REJECTED_LABEL_FRACTION)
    test_prediction, pool_prediction = np.split(head.predict(queries), [len(task.test)])
    return TaskPrediction(test_prediction, pool_prediction, (queries[len(task.test) :] @ labeled.T).max(1) - threshold)


def predict_label_spreading(task: OpenSetTask) -> TaskPrediction:
    """Classify by scikit-learn's LabelSpreading. It cannot reject, so it uses the logistic regression's score."""
    spreading = LabelSpreading(kernel="knn", n_neighbors=10, alpha=0.9, max_iter=100)
    spreading.fit(get_class_tokens(task, task.indices), task.labels)
    pool = spreading.transduction_[len(task.labeled) :]
    return TaskPrediction(
        spreading.predict(get_class_tokens(task, task.test)), pool, predict_logistic_regression(task).pool_score
    )


def predict_cleanlab(task: OpenSetTask) -> TaskPrediction:
    """Classify by logistic regression, and reject by cleanlab's outlier score."""
    from cleanlab.outlier import OutOfDistribution

    detector = OutOfDistribution(params={"k": min(10, len(task.labeled) // task.num_classes - 1)})
    threshold = np.quantile(
        detector.fit_score(features=get_class_tokens(task, task.labeled), verbose=False), REJECTED_LABEL_FRACTION
    )
    return predict_logistic_regression(task)._replace(
        pool_score=detector.score(features=get_class_tokens(task, task.pool)) - threshold
    )


def predict_with_command(task: OpenSetTask, command: str) -> TaskPrediction:
    """Write `task` as a directory of symbolic links, and run `command`, which may be any version of `ds3l`."""
    with tempfile.TemporaryDirectory() as directory_name:
        root, paths = Path(directory_name), task.collection.paths
        subdirectories = {image: f"labeled/{task.truth[image]}" for image in task.labeled}
        subdirectories |= dict.fromkeys(task.pool, "unlabeled") | dict.fromkeys(task.test, "new")
        for image, subdirectory in subdirectories.items():
            (root / subdirectory).mkdir(parents=True, exist_ok=True)
            (root / subdirectory / f"{image}{paths[image].suffix}").symlink_to(paths[image].absolute())
        for arguments in ["train", ".", "--out", "run"], ["predict", "run", "new", "--out", "new.csv"]:
            subprocess.run([*shlex.split(command), *arguments], cwd=root, check=True, capture_output=True)
        return TaskPrediction(
            _read_predictions(root / "new.csv", task.test)[0], *_read_predictions(root / "run/scores.csv", task.pool)
        )


def _read_predictions(path: Path, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with path.open(encoding="utf-8") as file:
        rows_by_image = {int(Path(row["id"]).stem): row for row in csv.DictReader(file)}
    rows = [rows_by_image[image] for image in images]
    return np.array([int(row["prediction"]) for row in rows]), np.array([float(row["seen_score"]) for row in rows])


def predict_kernel_ridge(features: Tensor, labels: np.ndarray, result: ClosedFormResult) -> np.ndarray:
    """Return classes [rows] by kernel ridge regression on `features`, with the layer weights and scaling of `result`.

    It rejects nothing. `labels` [rows] holds a class or UNLABELED.
    """
    space, is_labeled = result.model.space, torch.from_numpy(labels >= 0)
    layers = standardize_layers(features, space.mean, space.deviation)[0]
    points = (layers * result.embedding_index.layer_weights.sqrt()[:, None]).flatten(1)
    kernel = (points @ points[is_labeled].T - 1).exp()
    targets = F.one_hot(torch.from_numpy(labels)[is_labeled]).float()
    gram = kernel[is_labeled] + KERNEL_RIDGE * torch.eye(len(targets))
    return (kernel @ torch.linalg.solve(gram, targets)).argmax(1).numpy()
