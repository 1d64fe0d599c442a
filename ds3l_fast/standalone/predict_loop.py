"""The loop from image files to predictions, shared by `predict`, `sort` and the exported sorter.

Training computes features in int8 or bfloat16, and inference may use other arithmetic, which flips an image near a
decision boundary. The loop therefore looks pool images up by pixel digest, so each has one result on every runtime.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from ds3l_fast.standalone.bit_depth import WhiteLevels
from ds3l_fast.standalone.decode import DecodeOptions, decode
from ds3l_fast.standalone.errors import NoReadableImageError, UnreadableImageError
from ds3l_fast.standalone.files import compute_digest
from ds3l_fast.standalone.parallel import map_in_threads
from ds3l_fast.standalone.predictions import ModelOutput, Prediction, make_prediction, make_predictions

POOL_RECORD = np.dtype([("digest", "S16"), ("label", "<i4"), ("confidence", "<f4"), ("seen_score", "<f4")])


class Predictor(NamedTuple):
    """A model on any runtime, with the parameters that decode its inputs."""

    classes: list[str]
    shape: tuple[int, ...]  # channels, height, width
    white_levels: WhiteLevels  # see `decode`
    batch_size: int
    predict_pixels: Callable[[np.ndarray], ModelOutput]  # takes [N, *shape] uint8
    decode_options: DecodeOptions


class PredictionBatch(NamedTuple):
    predictions: list[Prediction]
    embedding: np.ndarray  # [N, dimensions]


def predict_batches(
    predictor: Predictor,
    files: Iterable[str],
    input_paths: Sequence[str],
    pool_outputs: bytes,
    report_skipped: Callable[[str], None],
    observe_new_images: Callable[[np.ndarray, np.ndarray], None] | None = None,
) -> Iterator[PredictionBatch]:
    """Decode `files` on several threads, and yield their predictions in order.

    Args:
        predictor: The model.
        files: Image paths, which become the ids.
        input_paths: The paths that `files` were found under, for the error message.
        pool_outputs: The result of `pack_pool_outputs`, or empty.
        report_skipped: Called with a message for each unreadable file.
        observe_new_images: Called with the [M, dimensions] embedding and [M] seen_score of images outside the pool.

    Raises:
        NoReadableImageError: None of `files` is readable.
    """
    pool_table, is_empty = PoolOutputs(pool_outputs, predictor.classes), True
    for batch in batched(_decode_files(predictor, files, report_skipped), predictor.batch_size):
        ids, pixels = zip(*batch, strict=True)
        output, is_empty = predictor.predict_pixels(np.stack(pixels)), False
        stored_rows = list(map(pool_table.find_prediction, ids, pixels))
        if observe_new_images and (is_new := np.array([row is None for row in stored_rows])).any():
            observe_new_images(output.embedding[is_new], output.seen_score[is_new])
        rows = zip(stored_rows, make_predictions(ids, predictor.classes, output), strict=True)
        yield PredictionBatch([stored or computed for stored, computed in rows], output.embedding)
    if is_empty:
        raise NoReadableImageError(f"There is no readable image in {', '.join(input_paths[:3])}.")


def _decode_files(
    predictor: Predictor, files: Iterable[str], report_skipped: Callable[[str], None]
) -> Iterator[tuple[str, np.ndarray]]:
    def decode_file(file: str) -> tuple[str, np.ndarray | str]:
        try:
            return file, decode(file, predictor.shape, predictor.white_levels, predictor.decode_options).pixels
        except UnreadableImageError as error:
            return file, str(error)

    for file, pixels_or_error in map_in_threads(decode_file, files):
        if isinstance(pixels_or_error, str):
            report_skipped(f"Skipped {file}: {pixels_or_error}")
        else:
            yield file, pixels_or_error


def pack_pool_outputs(digests: np.ndarray, labels: np.ndarray, confidence: np.ndarray, seen_score: np.ndarray) -> bytes:
    """Serialize one POOL_RECORD per image, sorted by digest and, among identical images, by descending confidence.

    Args:
        digests: [N, 16] uint8 digests of the decoded pixels.
        labels: [N] predicted class indices.
        confidence: [N], as in scores.csv.
        seen_score: [N], as in scores.csv.
    """
    keys = np.ascontiguousarray(digests).view("S16")[:, 0]
    records = np.rec.fromarrays([keys, labels, confidence, seen_score], dtype=POOL_RECORD)
    return records[np.lexsort((-confidence, keys))].tobytes()


class PoolOutputs:
    """A lookup table over `content` from `pack_pool_outputs`, which may be empty."""

    def __init__(self, content: bytes, classes: Sequence[str]) -> None:
        self._records, self._classes = np.frombuffer(content, POOL_RECORD), classes
        self._digests = np.ascontiguousarray(self._records["digest"])

    def find_prediction(self, image_id: str, pixels: np.ndarray) -> Prediction | None:
        """Return the run's prediction for the pool image with these decoded `pixels`, under `image_id`, or None."""
        return self.find_by_digest(image_id, compute_digest(pixels.data))

    def find_by_digest(self, image_id: str, pixel_digest: bytes) -> Prediction | None:
        """Like `find_prediction`, given the digest of the decoded pixels."""
        key = np.array(pixel_digest, "S16")
        index = int(np.searchsorted(self._digests, key))
        if index == len(self._digests) or self._digests[index] != key:
            return None
        _, label, confidence, seen_score = self._records[index].item()
        return make_prediction(image_id, self._classes[label], confidence, seen_score)
