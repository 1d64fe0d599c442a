"""Translates each of the page's editing actions into changes of labels and annotations, without applying them."""

from collections.abc import Collection
from typing import NamedTuple

from ds3l_fast.core.formatting import format_count
from ds3l_fast.labels.annotations import AnnotationChanges
from ds3l_fast.labels.store import RowLabels
from ds3l_fast.labels.table_editor import UNWRITABLE_CHARACTERS
from ds3l_fast.review_app.lists import ReviewContent
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.listing import UNSEEN_LABEL, check_label_spellings, normalize_class_name

MAX_LABELS_PER_EDIT = 1000


class EditPlan(NamedTuple):
    description: str  # a verb phrase in the past tense
    rows: list[int]  # the images that the page shows when the edit is undone
    labels: RowLabels
    annotations: AnnotationChanges
    class_rename: tuple[str, str] | None = None  # the old and the new name


def plan_labels(content: ReviewContent, labels: RowLabels, excluded_rows: Collection[int] = ()) -> EditPlan:
    """Set `labels`, where an empty string removes one. A suspect label that is set again is confirmed.

    `excluded_rows` are recorded as not belonging to the classes in `labels`.
    """
    labels = _normalize_labels(content, labels)
    annotations: AnnotationChanges = {
        ("confirmed_labels", content.ids[row]): label
        for row, label in labels.items()
        if row in content.label_issues and content.labels[row] == label
    }
    verb = "confirmed" if labels and len(annotations) == len(labels) else "labeled"
    classes = set(labels.values()) - {"", UNSEEN_LABEL}
    for row in excluded_rows if classes else ():
        content.check_row(row)
        previous_classes = content.annotations["excluded_classes"].get(content.ids[row], [])
        annotations["excluded_classes", content.ids[row]] = sorted({*previous_classes, *classes})
    return EditPlan(_describe_labels(content, labels, verb), list(labels), labels, annotations)


def plan_class_rename(content: ReviewContent, old_name: str, new_name: str) -> EditPlan:
    """Relabel every image of the class `old_name`. If `new_name` is a class too, this merges the two."""
    if not (new_name := normalize_class_name(new_name)) or new_name == old_name:
        raise InputError(f"Enter another name for the class {old_name!r}.")
    labels = {row: new_name for row, label in content.labels.items() if label == old_name}
    if not labels or old_name == UNSEEN_LABEL:
        raise InputError(f"There is no class {old_name!r}.")
    if new_name in (UNSEEN_LABEL, *content.labels.values()):
        annotations = content.annotations.plan_class_merge(old_name, new_name)
        return EditPlan(f"merged {old_name} into {new_name}", list(labels), labels, annotations, (old_name, new_name))
    annotations = content.annotations.plan_class_rename(old_name, new_name)
    annotations["shortcuts", new_name] = content.annotations["shortcuts"].get(old_name)
    annotations["shortcuts", old_name] = None
    return EditPlan(f"renamed {old_name} to {new_name}", list(labels), labels, annotations, (old_name, new_name))


def plan_audit_draw(content: ReviewContent, count: int) -> EditPlan:
    annotations = content.audit.plan_draw(count, content.labels)
    drawn_count = sum(section == "audit_guesses" and guess is not None for (section, _), guess in annotations.items())
    return EditPlan(f"drew {format_count(drawn_count, 'image')} for the audit", [], {}, annotations)


def plan_audit_labels(content: ReviewContent, labels: RowLabels) -> EditPlan:
    """Set the true `labels` of images in the audit sample. They are not trained on."""
    labels = _normalize_labels(content, labels)
    if not labels.keys() <= content.audit.guesses.keys():
        raise InputError("That image is not in the audit sample. Press R to refresh the list.")
    if invalid_labels := [label for label in labels.values() if UNWRITABLE_CHARACTERS.search(label)]:
        raise InputError(f"The label {invalid_labels[0]!r} contains a control character. Type it again.")
    check_label_spellings({*content.labels.values(), *(content.audit.labels | labels).values()}, "this dataset")
    annotations: AnnotationChanges = {("audit_labels", content.ids[row]): name or None for row, name in labels.items()}
    return EditPlan(_describe_labels(content, labels, "audited"), list(labels), {}, annotations)


def plan_audit_finish(content: ReviewContent) -> EditPlan:
    """Remove the audit sample, and turn its labels into training labels, except where an image has one."""
    labels = {row: label for row, label in content.audit.labels.items() if row not in content.labels}
    description = f"finished the audit and added its {format_count(len(labels), 'label')} to the training labels"
    return EditPlan(description, list(labels), labels, content.audit.plan_removal())


def _normalize_labels(content: ReviewContent, labels: RowLabels) -> RowLabels:
    if len(labels) > MAX_LABELS_PER_EDIT:
        raise InputError(f"Label at most {MAX_LABELS_PER_EDIT:,} images at once, not {len(labels):,}.")
    for row in labels:
        content.check_row(row)
    return {row: normalize_class_name(label) for row, label in labels.items()}


def _describe_labels(content: ReviewContent, labels: RowLabels, verb: str) -> str:
    images = format_count(len(labels), "image")
    if len(labels) == 1:
        images = content.ids[next(iter(labels))].rpartition("/")[2]
    names = set(labels.values())
    if names == {""}:
        return f"removed the label of {images}"
    name = names.pop() if len(names) == 1 else format_count(len(names), "class")
    return f"{verb} {images} as {'no class' if name == UNSEEN_LABEL else name}"
