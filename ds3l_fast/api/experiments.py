"""Finds finished runs, and groups those that are repeats of one experiment."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ds3l_fast.core.logging import logger
from ds3l_fast.core.settings import CUSTOM_MODULE, INCIDENTAL_SETTINGS
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import compute_digest

Configuration = dict[str, Any]  # the settings without INCIDENTAL_SETTINGS, and whatever else identifies an experiment
MODEL_KEYS = ("model", "init", "finetune", "frozen_norm", "initial_norm")


def find_finished_runs(locations: list[Run | str | Path]) -> list[Run]:
    """Return the finished runs in or under `locations`, each once. Raise InputError for a location with none."""
    runs_by_path = {}
    for location in locations:
        directory = location.path if isinstance(location, Run) else Path(location)
        runs = [run for file in sorted(directory.rglob("config.json")) if (run := _open_run(file.parent))]
        if not any(run.is_finished for run in runs):
            raise InputError(
                f"There is no finished run in {directory}. Create some with: ds3l sweep mnist (or ds3l train mnist)"
            )
        for run in runs:
            if run.is_finished:
                runs_by_path[run.path.resolve()] = run
            else:
                logger.info(f"Skipping {run.path}, which is unfinished.")
    return list(runs_by_path.values())


def _open_run(directory: Path) -> Run | None:
    try:
        return Run(directory)
    except InputError as error:
        if (directory / "scores.csv").exists():  # probably a damaged run, or one from a later release
            logger.warning(f"Skipping {directory}: {error}")
        else:
            logger.info(f"Skipping {directory}, whose config.json is not that of a run.")
        return None


def group_repeats(runs: list[Run]) -> list[tuple[Configuration, list[Run]]]:
    """Return each experiment's configuration and runs. Two configurations differ in at least one key."""
    runs_by_key = defaultdict(list)
    for run in runs:
        runs_by_key[tuple(get_configuration(run).items())].append(run)
    return [
        (dict(key) | {"data": data, "initial_weights": weights}, repeats)
        for key, group in runs_by_key.items()
        for data, same_data in _partition_runs(group, get_data_digest).items()
        for weights, repeats in _partition_runs(same_data, get_weights_digest).items()
    ]


def get_configuration(run: Run) -> Configuration:
    """Return the settings that define the experiment of `run`, with the signatures of its Python objects."""
    configuration = {name: value for name, value in asdict(run.settings).items() if name not in INCIDENTAL_SETTINGS}
    if run.settings.model == CUSTOM_MODULE:  # an older run did not record its module, so it matches no other run
        configuration["model"] = f"{CUSTOM_MODULE}({run.path})"
    for name, key in ("frozen_norm", "frozen_weights"), ("initial_norm", "initial_weights"):
        is_from_file = run.settings.init not in ("pretrained", "random")  # whose content can change between runs
        configuration[name] = f"{run.config[key]:.6g}" if is_from_file and run.config[key] else None
    configuration["classes"] = ",".join(run.config["classes"])
    return configuration | {name: value["signature"] for name, value in run.config["objects"].items()}


def get_model_key(run: Run) -> tuple[Any, ...]:
    """Return a value that is equal for runs that trained the same architecture."""
    configuration = get_configuration(run)
    return tuple(configuration[name] for name in MODEL_KEYS)


def get_data_digest(run: Run) -> str:
    """Return a short digest of the labeled images and the pool of `run`."""
    return compute_digest(" ".join(run.config["data"][name]["fingerprint"] for name in ("labeled", "pool"))).hex()[:8]


def get_weights_digest(run: Run) -> str:
    """Return a short digest of the initial weights of the module that `run` was given, or "" if there was none."""
    return run.config["objects"].get("model", {}).get("weights", "")


def _partition_runs(runs: list[Run], get_digest: Callable[[Run], str]) -> dict[str, list[Run]]:
    """Split `runs` by a digest that may be fixed (pretrained weights) or vary with the seed (random ones).

    A digest that occurs with several seeds is fixed, and is the key of its own group. The other runs share the key
    "per-seed", unless two of their digests have the same seed: then the seed does not explain their difference.
    """
    groups = defaultdict(list)
    for run in runs:
        groups[get_digest(run)].append(run)
    if len(groups) == 1:
        return {"": runs}
    varying = {digest: group for digest, group in groups.items() if len({run.settings.seed for run in group}) == 1}
    if not varying or len({group[0].settings.seed for group in varying.values()}) < len(varying):
        return groups
    fixed = {digest: group for digest, group in groups.items() if digest not in varying}
    return fixed | {"per-seed" if fixed else "": [run for group in varying.values() for run in group]}
