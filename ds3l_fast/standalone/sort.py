"""Sorts images into class directories with the model.onnx next to this file. `ds3l export` writes both."""

import argparse
import base64
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ds3l_fast.standalone.decode import DecodeOptions
from ds3l_fast.standalone.errors import Ds3lError, InputError, summarize_error
from ds3l_fast.standalone.file_sorter import (
    FileAssignment,
    SortResult,
    exclude_output_directory,
    sort_files,
)
from ds3l_fast.standalone.listing import expand_input_paths, validate_input_paths
from ds3l_fast.standalone.manifest import check_manifest_replaceable
from ds3l_fast.standalone.onnx_runtime import open_session_with_confidence
from ds3l_fast.standalone.predict_loop import Predictor, predict_batches
from ds3l_fast.standalone.predictions import ModelOutput, Prediction, print_predictions

MODEL_PATH = Path(__file__).with_name("model.onnx")
BATCH_SIZE = 16


class ExportedSorter:
    """Predicts and sorts image files with the ONNX export at `model_path`."""

    def __init__(self, model_path: Path = MODEL_PATH) -> None:
        try:
            self._session = open_session_with_confidence(model_path)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise InputError(f"Cannot load {model_path}: {summarize_error(error)}") from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        classes, shape, white_levels = (json.loads(metadata[key]) for key in ("classes", "input_shape", "white_levels"))
        options = DecodeOptions(**json.loads(metadata["decode_options"]))
        self._predictor = Predictor(classes, tuple(shape), white_levels, BATCH_SIZE, self._predict_pixels, options)
        self._pool_outputs = base64.b64decode(metadata.get("pool_outputs", ""))

    def predict_files(self, files: Iterable[str], input_paths: list[str]) -> Iterator[Prediction]:
        """Yield a prediction for each readable image among `files`, which were found under `input_paths`."""
        print_message = partial(print, file=sys.stderr)
        for batch in predict_batches(self._predictor, files, input_paths, self._pool_outputs, print_message):
            yield from batch.predictions

    def sort_paths(
        self, input_paths: list[str], output_directory: Path, link: bool = False, overwrite: bool = False
    ) -> SortResult:
        """Copy the images under `input_paths` into `output_directory`. `sort_files` describes the other arguments."""
        if not overwrite:
            check_manifest_replaceable(output_directory)
        files = exclude_output_directory(output_directory, input_paths, expand_input_paths(input_paths, _print_notice))
        assignments = [
            FileAssignment(row.id, Path(row.id).absolute(), row.prediction, row.unseen, confidence=row.confidence)
            for row in self.predict_files(files, input_paths)
        ]
        return sort_files(assignments, self._predictor.classes, output_directory, link, overwrite=overwrite)

    def _predict_pixels(self, pixels: np.ndarray) -> ModelOutput:
        inputs = {"images": pixels.astype(np.float32) / 255}
        probabilities, seen_score, confidence = self._session.run(["probabilities", "seen_score", "confidence"], inputs)
        return ModelOutput(probabilities, seen_score, confidence, embedding=np.empty((len(pixels), 0)))  # not exported


def _print_notice(message: str) -> None:
    print(message, file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description="Sort images into one directory per class, and _unseen/.")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="image files and directories")
    parser.add_argument("--out", type=Path, metavar="DIR", help="output directory; by default, print CSV predictions")
    parser.add_argument("--link", action="store_true", help="make symbolic links instead of copies")
    parser.add_argument("--overwrite", action="store_true", help="replace a manifest.csv that was edited")
    options = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        input_paths = validate_input_paths(options.paths)
        sorter = ExportedSorter()
        if options.out:
            print(sorter.sort_paths(input_paths, options.out, options.link, options.overwrite))
        else:
            print_predictions(
                sorter.predict_files(expand_input_paths(input_paths, _print_notice), input_paths), sys.stdout
            )
    except BrokenPipeError:  # the reader closed the pipe, as `| head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Ds3lError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
