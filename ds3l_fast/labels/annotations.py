"""`<table>.review.json`: what the review page records about a dataset besides its training labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import read_json, write_json

# Each section maps an image id to a value, except the last two.
Section = Literal[
    "confirmed_labels",
    "excluded_classes",
    "audit_guesses",
    "audit_labels",
    "audit_population",
    "shortcuts",
    "preferences",
]
VALUE_TYPES: dict[Section, Any] = {
    "confirmed_labels": str,  # a label that is not reported as a label issue
    "excluded_classes": list,  # the classes that the image does not belong to
    "audit_guesses": str,  # the outcome when the image was drawn for the audit sample
    "audit_labels": str,  # the true label of a sampled image, which is not trained on
    "audit_population": bool,  # true for each image that existed when the audit sample was first drawn
    "shortcuts": int,  # by class name: its digit key
    "preferences": str | float,  # by name
}
AnnotationChanges = dict[tuple[Section, str], Any]  # by section and key; None removes the key


class ReviewAnnotations:
    """The annotations beside the label table `table`. An update replaces the sections, so reading needs no lock.

    Raises:
        InputError: The file exists and is malformed.
    """

    def __init__(self, table: Path) -> None:
        self.path = table.with_name(f"{table.stem}.review.json")
        content = read_json(self.path) if self.path.is_file() else {}
        self._sections: dict[Section, dict[str, Any]] = {name: content.get(name, {}) for name in VALUE_TYPES}
        for name, section in self._sections.items():
            if not (isinstance(section, dict) and all(isinstance(v, VALUE_TYPES[name]) for v in section.values())):
                raise InputError(f"The key {name!r} of {self.path} is malformed. Fix or remove it.")

    def __getitem__(self, section: Section) -> Mapping[str, Any]:
        return self._sections[section]

    def update_values(self, changes: AnnotationChanges) -> AnnotationChanges:
        """Write `changes` atomically, and return the previous values of the keys that changed."""
        previous = {(name, key): self._sections[name].get(key) for name, key in changes}
        previous = {item: value for item, value in previous.items() if value != changes[item]}
        if previous:
            sections = {name: dict(section) for name, section in self._sections.items()}
            for name, key in previous:
                if changes[name, key] is None:
                    del sections[name][key]
                else:
                    sections[name][key] = changes[name, key]
            write_json(self.path, {name: section for name, section in sections.items() if section})
            self._sections = sections
        return previous

    def encode_exclusions(self, ids: Sequence[str], classes: Sequence[str]) -> dict[int, list[int]]:
        """Return the section `excluded_classes` as indices into `ids` and `classes`. Unknown names are omitted."""
        exclusions, class_indices = self["excluded_classes"], {name: index for index, name in enumerate(classes)}
        return {
            row: [class_indices[name] for name in exclusions[image_id] if name in class_indices]
            for row, image_id in enumerate(ids if exclusions else ())
            if image_id in exclusions
        }

    def plan_image_moves(self, new_ids: Mapping[str, str]) -> AnnotationChanges:
        """Return the changes that move the annotations of each key of `new_ids` to its value."""
        changes: AnnotationChanges = {}
        for name in list(VALUE_TYPES)[:-2]:
            section = self[name]
            changes |= {(name, image_id): None for image_id in section.keys() & {*new_ids, *new_ids.values()}}
            changes |= {(name, new_ids[image_id]): section[image_id] for image_id in new_ids.keys() & section.keys()}
        return changes

    def plan_class_rename(self, old_name: str, new_name: str) -> AnnotationChanges:
        """Return the changes that replace the class `old_name` by `new_name` in the annotations of all images."""
        label_sections: tuple[Section, ...] = "confirmed_labels", "audit_guesses", "audit_labels"
        changes: AnnotationChanges = {
            (name, image_id): new_name
            for name in label_sections
            for image_id, label in self[name].items()
            if label == old_name
        }
        for image_id, names in self["excluded_classes"].items():
            if old_name in names:
                changes["excluded_classes", image_id] = sorted({*names, new_name} - {old_name})
        return changes

    def plan_class_merge(self, old_name: str, new_name: str) -> AnnotationChanges:
        """Like `plan_class_rename`, but only an image that both classes exclude is excluded from their union."""
        changes = self.plan_class_rename(old_name, new_name)
        for image_id, names in self["excluded_classes"].items():
            if (old_name in names) != (new_name in names):
                changes["excluded_classes", image_id] = sorted(set(names) - {old_name, new_name}) or None
        return changes
