"""`Run`: read access to a run directory. docs/reference/files.md describes the files."""

import csv
import json
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds3l_fast.core.formatting import quote_path
from ds3l_fast.core.settings import Settings, validate_setting
from ds3l_fast.runs import migrations
from ds3l_fast.runs.embedding_table import EMBEDDING_TABLE_FILE, EmbeddingTable, read_embedding_table
from ds3l_fast.runs.score_rows import normalize_scores, read_rows, restore_pool_order
from ds3l_fast.standalone.errors import InputError, summarize_error
from ds3l_fast.standalone.files import read_json

if TYPE_CHECKING:
    from torch import nn

    from ds3l_fast.models.classifier import OpenSetClassifier

# The keys of config.json that are not settings.
REQUIRED_CONFIG_KEYS = ("format_version", "data", "classes")
METADATA_KEYS = (
    *REQUIRED_CONFIG_KEYS,
    *("frozen_weights", "initial_weights", "objects", "dropped", "versions", "hardware"),
)


def read_config(path: Path) -> dict[str, Any]:
    """Read `path`: a run's config.json, which is migrated, or a settings file that a user wrote."""
    config = read_json(path)
    return migrations.migrate_config(config, path) if "format_version" in config else config


def extract_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in `config`, which comes from `read_config`."""
    return {name: value for name, value in config.items() if name not in METADATA_KEYS}


class Run:
    """A run directory, finished or not, of any format. Opening it executes no code from it and changes no file.

    Args:
        path: The run directory.
        result: The content of result.json, if that file is not written yet. The run then counts as finished.

    Attributes:
        path: The run directory.
        config: The content of config.json: the settings, `classes`, data fingerprints, versions and hardware.
        settings: The run's settings.

    Raises:
        InputError: `path` is not a run directory, or a later release wrote it.
    """

    def __init__(self, path: str | Path, result: dict[str, Any] | None = None) -> None:
        self.path, self._pending_result = Path(path), result
        if not (self.path / "config.json").is_file():
            raise InputError(f"{path} is not a run directory: it has no config.json. `ds3l train` creates one.")
        self.config = read_config(self.path / "config.json")
        if missing_keys := [name for name in REQUIRED_CONFIG_KEYS if name not in self.config]:
            raise InputError(f"{path} is not a run directory: its config.json has no {missing_keys[0]!r}.")
        values = extract_settings(self.config)
        self.settings = Settings(**{name: validate_setting(name, value) for name, value in values.items()})

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def is_finished(self) -> bool:
        """Whether training has finished and all result files are written."""
        return self._pending_result is not None or (self.path / "result.json").exists()

    @property
    def dropped(self) -> dict[str, str]:
        """The reason for each optimization that was disabled by a fallback, keyed by the name of its setting."""
        return self.config["dropped"]

    @cached_property
    def result(self) -> dict[str, Any]:
        """The content of result.json: metrics, clusters, warnings and timings. A metric may be None."""
        return self._pending_result or migrations.migrate_result(read_json(self.get_result_path("result.json")))

    @cached_property
    def embedding_table(self) -> EmbeddingTable:
        """The content of pile.safetensors: each image's id, label and embedding."""
        path = self.get_result_path(EMBEDDING_TABLE_FILE)
        if migrations.predates_embedding_table(self.config):
            raise migrations.make_retrain_error(self.path, "embeddings")
        return read_embedding_table(path)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the records of metrics.jsonl, one for each logging step. The closed-form solver logs none."""
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    def scores(self, name: str = "scores.csv") -> list[dict[str, Any]]:
        """Read one of the run's CSV files.

        Args:
            name: "scores.csv", "label_issues.csv", "baseline.csv" or "skipped.csv".

        Returns:
            One dict for each row. `confidence`, `weight`, `seen_score` and `score` are floats, `unseen` is 0 or 1,
            and all other columns are strings. The rows of scores.csv are in the order in which the run wrote them, even
            if the file was sorted since.

        Raises:
            InputError: The run is unfinished, or the file is missing or damaged.
        """
        path = self.get_result_path(name)
        try:
            rows = read_rows(path)
        except (OSError, ValueError, TypeError, AttributeError, KeyError, csv.Error) as error:
            raise InputError(f"{path} is missing or damaged ({summarize_error(error)}).") from error
        if name != "scores.csv":
            return rows
        normalize_scores(path, migrations.migrate_scores(rows), self.config["classes"])
        if not migrations.predates_embedding_table(self.config):
            restore_pool_order(path, rows, list(compress(self.embedding_table.ids, self.embedding_table.in_pool)))
        return rows

    def load(self, model: "nn.Module | None" = None, device: str = "cpu") -> "OpenSetClassifier":
        """Load the trained model.

        Args:
            model: For a run that trained a custom module, a module of the same architecture. It is copied.
            device: "auto", "cpu", "cuda", "cuda:N" or "mps".

        Returns:
            A module in eval mode. It takes images [N, *module.shape], as uint8 or as floats in [0, 1]. Calling it
            returns `probabilities` [N, classes], `seen_score` [N] and `unseen` [N]. Its method `predict` returns
            `probabilities`, `seen_score` and `confidence` [N].

        Raises:
            InputError: The run is unfinished, its model file is damaged, or `model` is missing or does not match.
        """
        from ds3l_fast.runs.model_file import read_model  # imports torch

        return read_model(self, model, device)

    def get_result_path(self, name: str) -> Path:
        """Return the path of a file that only a finished run has.

        Args:
            name: The file's name in the run directory.

        Raises:
            InputError: The run is unfinished.
        """
        if not self.is_finished:
            command = f"ds3l train --out {quote_path(self.path)} --resume"
            raise InputError(f"{self.path} is unfinished. Finish it with: {command}")
        return self.path / name
