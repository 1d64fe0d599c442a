"""Reads Label Studio's JSON exports, and writes its tasks with predictions as pre-annotations."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO
from urllib.parse import quote
from xml.etree import ElementTree

from ds3l_fast.labels.label_values import extract_single_label
from ds3l_fast.standalone.errors import InputError, summarize_error
from ds3l_fast.standalone.listing import UNSEEN_LABEL, is_image_name

# The names in Label Studio's template for image classification.
IMAGE_FIELD, CHOICE_FIELD = "image", "choice"
REASON_FIELD = "reason"  # imported with the tasks of `write_tasks`
# Columns of its CSV and JSON-MIN exports that describe the annotation.
METADATA_FIELDS = ("annotation_id", "annotator", "lead_time", "created_at", "updated_at", "agreement", "history", "id")
CLASS_RESULT_TYPES = ("choices", "taxonomy")
IGNORED_RESULT_TYPES = ("textarea", "rating", "number", "datetime")  # remarks next to the class
DOCUMENT_ROOT_VARIABLE = "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT"
MODEL_VERSION = "ds3l"


class Task(NamedTuple):
    """An image to annotate, with the model's prediction."""

    file: Path
    outcome: str  # a class or UNSEEN_LABEL
    confidence: float
    reason: str = ""


def is_json_table(table: Path) -> bool:
    return table.suffix.lower() == ".json"


def read_annotations(export: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the position from 1, the image reference and the label of each task in a JSON or JSON-MIN `export`.

    Predictions, drafts and skipped annotations are not labels: a task with nothing else has an empty label.

    Raises:
        InputError: `export` is not such a file, or a task has a region or several classes.
    """
    try:
        tasks = json.loads(export.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {export} as JSON: {summarize_error(error)}") from error
    tasks = tasks if isinstance(tasks, list) else [tasks]
    field = _find_annotation_field(export, [task for task in tasks if isinstance(task, dict) and "data" not in task])
    for position, task in enumerate(tasks, 1):
        location = f"{export}, task {position}"
        try:
            data, value = (task["data"], _list_classes(task, location)) if "data" in task else (task, task.get(field))
            image = _find_image_reference(data)
        except (KeyError, TypeError, AttributeError, StopIteration) as error:
            raise InputError(
                f"{location}: expected an image and its choice. Export from Label Studio as JSON, or use a CSV."
            ) from error
        yield position, image, extract_single_label(value, location)


def _list_classes(task: dict[str, Any], location: str) -> list[Any]:
    """Return the values of the classification results of `task`. A ground-truth annotation overrides the others."""
    annotations = task.get("annotations") or task.get("completions") or []  # the second is the name before 1.0
    annotations = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    annotations = [annotation for annotation in annotations if annotation.get("ground_truth")] or annotations
    results = [result for annotation in annotations for result in annotation.get("result") or []]
    results = [result for result in results if result.get("from_name") == CHOICE_FIELD] or results
    for result in results:
        if result["type"] not in CLASS_RESULT_TYPES + IGNORED_RESULT_TYPES:
            raise InputError(f"{location}: the annotation is {result['type']}. Export one class for each whole image.")
    return [{kind: result["value"][kind]} for result in results if (kind := result["type"]) in CLASS_RESULT_TYPES]


def _find_annotation_field(export: Path, tasks: list[dict[str, Any]]) -> str:
    """Return the field that has the class in all JSON-MIN `tasks`, which mix it with imported fields."""
    if any(CHOICE_FIELD in task for task in tasks):
        return CHOICE_FIELD
    candidates: set[str] = set()
    excluded = {REASON_FIELD, *METADATA_FIELDS}
    has_annotation_ids = any("annotation_id" in task for task in tasks)
    for task in tasks:
        with suppress(StopIteration):  # a task with no image is reported with its position
            image = _find_image_reference(task)
            names = {name for name, value in task.items() if value != image}
            if has_annotation_ids and task.get("annotation_id") in (None, ""):  # so its values were imported
                excluded |= {name for name in names if task[name] not in (None, "")}
            else:
                candidates |= names
    if len(fields := sorted(candidates - excluded)) > 1:
        raise InputError(
            f"Cannot tell which field of {export} is the annotation: {', '.join(fields)}. "
            "Export from Label Studio as JSON instead of JSON-MIN."
        )
    return fields[0] if fields else CHOICE_FIELD


def _find_image_reference(data: dict[str, Any]) -> str:
    if isinstance(image := data.get(IMAGE_FIELD), str):
        return image
    texts = [value for value in data.values() if isinstance(value, str)]
    return next(text for text in texts if is_image_name(text) or is_image_name(text.partition("?")[0]))


def find_document_root(directory: Path) -> Path:
    """Return the directory that image URLs are relative to, for images under the absolute `directory`.

    It is the one in Label Studio's environment variable if that contains `directory`, and otherwise the parent of
    `directory`, because Label Studio requires a storage to lie below its root.
    """
    root = Path(os.environ.get(DOCUMENT_ROOT_VARIABLE) or directory.parent)
    return root if directory.is_relative_to(root) else directory.parent


def write_tasks(file: TextIO, tasks: Iterable[Task], document_root: Path) -> int:
    """Stream `tasks` to `file` as a JSON array, and return their number. URLs are relative to `document_root`."""
    task_count = 0
    for task in tasks:
        path = Path(os.path.relpath(task.file, document_root)).as_posix()
        data = {IMAGE_FIELD: f"/data/local-files/?d={quote(path, errors='surrogateescape')}"}
        result = {"from_name": CHOICE_FIELD, "to_name": IMAGE_FIELD, "type": "choices"}
        prediction = {
            "model_version": MODEL_VERSION,
            "score": task.confidence,
            "result": [result | {"value": {"choices": [task.outcome]}}],
        }
        record = {"data": data | ({REASON_FIELD: task.reason} if task.reason else {}), "predictions": [prediction]}
        file.write((",\n" if task_count else "[\n") + json.dumps(record))
        task_count += 1
    file.write("\n]\n" if task_count else "[]\n")
    return task_count


def format_labeling_config(classes: Sequence[str]) -> str:
    """Return the XML of a labeling interface for the tasks of `write_tasks`, which offers `classes` and `_unseen`."""
    view = ElementTree.Element("View")
    view.append(ElementTree.Comment(f" {MODEL_VERSION} "))
    ElementTree.SubElement(view, "Image", name=IMAGE_FIELD, value=f"${IMAGE_FIELD}")
    choices = ElementTree.SubElement(view, "Choices", name=CHOICE_FIELD, toName=IMAGE_FIELD, choice="single")
    for name in (*classes, UNSEEN_LABEL):
        ElementTree.SubElement(choices, "Choice", value=name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"
