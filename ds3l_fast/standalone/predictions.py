"""A model's output type, and its conversion to the rows that `predict` returns."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TextIO

import numpy as np

from ds3l_fast.standalone.files import write_rows
from ds3l_fast.standalone.listing import UNSEEN_LABEL


class ModelOutput(NamedTuple):
    """A model's outputs for N images. The field names are also the names of ONNX outputs."""

    probabilities: np.ndarray  # [N, classes], conditional on a seen class
    seen_score: np.ndarray  # [N], negative for a rejected image
    confidence: np.ndarray  # [N]: the probability that the outcome is correct
    embedding: np.ndarray  # [N, dimensions], in the space of the run's embedding table


class Prediction(NamedTuple):
    """The result for one image. The field names are also CSV headers.

    Attributes:
        id: The image's path.
        prediction: The most probable class, also for a rejected image.
        confidence: The probability that `outcome` is correct.
        seen_score: Negative if the image is rejected as out-of-distribution.
        unseen: 1 if the image is rejected, otherwise 0.
    """

    id: str
    prediction: str
    confidence: float
    seen_score: float
    unseen: int

    @property
    def outcome(self) -> str:
        """The predicted class, or `_unseen` if the image is rejected."""
        return UNSEEN_LABEL if self.unseen else self.prediction


PREDICTION_COLUMNS = (*Prediction._fields, "outcome")


def make_prediction(image_id: str, class_name: str, confidence: float, seen_score: float) -> Prediction:
    """Return a `Prediction` with `confidence` and `seen_score` rounded to the precision of float32."""
    return Prediction(image_id, class_name, round(confidence, 7), round(seen_score, 6), int(seen_score < 0))


def make_predictions(ids: Sequence[str], classes: Sequence[str], output: ModelOutput) -> list[Prediction]:
    """Convert `output` to one `Prediction` for each of `ids`. `classes` names the columns of its probabilities."""
    columns = output.probabilities.argmax(1).tolist(), output.confidence.tolist(), output.seen_score.tolist()
    return [
        make_prediction(image_id, classes[label], confidence, seen_score)
        for image_id, label, confidence, seen_score in zip(ids, *columns, strict=True)
    ]


def write_predictions(file: TextIO, rows: Iterable[Prediction], line_end: str = "\r\n") -> None:
    """Write `rows` to `file` as CSV with the header PREDICTION_COLUMNS, ending each line with `line_end`."""
    write_rows(file, PREDICTION_COLUMNS, ((*row, row.outcome) for row in rows), line_end=line_end)


def print_predictions(rows: Iterator[Prediction], file: TextIO) -> None:
    """Stream `rows` to `file` as CSV. If the first row raises, not even the header is written."""
    first_row = next(rows)
    write_predictions(file, chain([first_row], rows), line_end="\n")
