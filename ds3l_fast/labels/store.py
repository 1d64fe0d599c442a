"""The current label of each image, backed by a label table, with validation and revertible edits."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from ds3l_fast.labels.path_matching import PathResolver
from ds3l_fast.labels.table_editor import UNWRITABLE_CHARACTERS, LabelTableEditor
from ds3l_fast.labels.tracked_table import TrackedTable
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.listing import UNSEEN_LABEL, check_label_spellings, normalize_class_name

RowLabels = dict[int, str]  # row index -> a class name or UNSEEN_LABEL


class LabelEdit(NamedTuple):
    """The table's labels of the affected images before and after one user action."""

    before: dict[Path, str]
    after: dict[Path, str]
    includes_lost_labels: bool = False  # whether the values of lost labels in the history are edited too


def list_classes(labels: Mapping[int, str] | Mapping[Path, str]) -> list[str]:
    """Return the class names in `labels`, in the order in which `train` indexes them."""
    return sorted(set(labels.values()) - {UNSEEN_LABEL})


class LabelStore:
    """Overlays an editable label table on read-only base labels. Not thread-safe.

    Args:
        editor: The table that edits are written to.
        resolver: Resolves image paths in the source directory.
        ids: The image id of each row.
        base_labels: Labels by file that apply where the table has none.
        is_read_by_run: Whether the run's settings read this table. If not, `base_labels` are written to it too, so
            that the table alone suffices for training.
        held_out_classes: The class names of the validation and test sets, whose spelling new labels must match.
        validate_classes: Raises InputError if `train` would refuse a list of class names.
    """

    def __init__(
        self,
        editor: LabelTableEditor,
        resolver: PathResolver,
        ids: list[str],
        *,
        base_labels: Mapping[Path, str],
        is_read_by_run: bool,
        held_out_classes: set[str],
        validate_classes: Callable[[list[str]], None],
    ) -> None:
        self._labels: RowLabels
        self._labels_version: int
        self.editor, self.is_read_by_run = editor, is_read_by_run
        self._resolver, self._held_out_classes, self._validate_classes = resolver, held_out_classes, validate_classes
        self._set_images(ids, base_labels)
        self.table = TrackedTable(editor, resolver, self._base_labels)
        self._validate_table()

    def replace_images(self, ids: list[str], base_labels: Mapping[Path, str]) -> None:
        """Replace the arguments `ids` and `base_labels` of the constructor."""
        self._set_images(ids, base_labels)
        self.table.base_labels = self._base_labels
        self.table.compare_history()  # the label of a file that has returned is now lost

    def relocate_labels(self, missing_ids: list[str], labels: Mapping[str, str]) -> None:
        """Remove the labels of the files `missing_ids`, and write `labels`, by id, in the same edit.

        The history records only `labels`, so any other removed label can be restored if its file returns.
        """
        self.table.reload()
        removals = dict.fromkeys(map(self._resolve_id, missing_ids), "")
        changes = {self._resolve_id(image_id): label for image_id, label in labels.items()}
        self.table.base_labels = {image: label for image, label in self._base_labels.items() if image not in removals}
        self.editor.write_labels(removals | changes)
        self.table.write_labels(changes)

    def remove_obsolete_rows(self) -> None:
        """Remove the labels that an older copy of the table has for paths that no longer exist."""
        images = [image for image in self.editor.labels if image not in self._rows_by_image and not image.exists()]
        self.editor.write_labels(dict.fromkeys(images, ""))
        self.table.reload()

    def get_table_labels(self, ids: list[str]) -> dict[str, str]:
        """Return the table's label of each of `ids` that has one. The images need not be rows."""
        labels = self.editor.labels
        return {image_id: label for image_id in ids if (label := labels.get(self._resolve_id(image_id)))}

    def get_rows(self, image: Path) -> list[int]:
        """Return the rows of the image with the canonical path `image`."""
        return self._rows_by_image.get(image, [])

    def get_labels(self) -> RowLabels:
        """Return the current labels, from the least to the most recently changed. The result must not be mutated."""
        if self._labels_version != self.table.version:
            labels, rows_by_image = self.editor.labels, self._rows_by_image
            self._labels = {row: self._base_labels[image] for image, row in self._base_rows if image not in labels}
            for image in self.table.history.labels:
                if label := labels.get(image):
                    for row in rows_by_image.get(image, ()):
                        self._labels[row] = label
            self._labels_version = self.table.version
        return self._labels

    def reload(self) -> None:
        """Load and validate the edits that other programs have made to the table."""
        self.table.reload()
        self._validate_table()

    def set_labels(self, labels: RowLabels) -> LabelEdit:
        """Write `labels`, and return the edit. An empty string removes a label."""
        self.reload()
        changes = {self._get_image_path(row): normalize_class_name(label) for row, label in labels.items()}
        for image, label in changes.items():
            if UNWRITABLE_CHARACTERS.search(label):
                raise InputError(f"The label {label!r} contains a control character. Type it again.")
            base_label = self._base_labels.get(image)
            if not label and base_label and self.editor.labels.get(image, base_label) == base_label:
                raise InputError(
                    f"{image.name} has its label from its directory or the run. It can be replaced, but not removed."
                )
        return self._apply_edit(changes)

    def revert_edit(self, edit: LabelEdit) -> LabelEdit:
        """Revert the labels of `edit` that have not changed since, and return the edit that did so."""
        self.reload()
        labels = self.editor.labels
        inverse = self._apply_edit(
            {image: edit.before[image] for image, label in edit.after.items() if labels.get(image, "") == label}
        )
        if not edit.includes_lost_labels:
            return inverse
        lost_labels = self.table.lost_labels.items()
        return self._edit_lost_labels(
            inverse,
            {image: edit.before[image] for image, lost in lost_labels if lost.expected == edit.after.get(image)},
        )

    def rename_lost_labels(self, edit: LabelEdit, old_name: str, new_name: str) -> LabelEdit:
        """Rename the class `old_name` in the lost labels, which stay lost. Return `edit` extended by that change."""
        images = [image for image, lost in self.table.lost_labels.items() if lost.expected == old_name]
        return self._edit_lost_labels(edit, dict.fromkeys(images, new_name))

    def restore_lost_labels(self) -> None:
        """Write back the labels that the table has dropped or reverted."""
        self.reload()
        self._validate_changes({image: lost.expected for image, lost in self.table.lost_labels.items()})
        self.table.restore_lost_labels()
        self.remove_obsolete_rows()

    def flush_base_labels(self) -> None:
        """Make the table sufficient for training, even if no label has been set."""
        self.reload()
        self.remove_obsolete_rows()
        if not self.is_read_by_run:
            self.table.copy_base_labels()

    def _apply_edit(self, changes: dict[Path, str]) -> LabelEdit:
        before = {image: self.editor.labels.get(image, "") for image in changes}
        if before == changes and not any(image in self.table.lost_labels for image in changes):
            return LabelEdit({}, {})
        self._validate_changes(changes)
        if not self.is_read_by_run:
            self.table.copy_base_labels()
            changes = {image: label or self._base_labels.get(image, "") for image, label in changes.items()}
        expected_version = self.table.version + 1
        self.table.write_labels(changes)
        if self.table.version == expected_version:  # no other program has changed the table since the validation
            self._validated_version = expected_version
        changed_images = [image for image, label in changes.items() if label != before[image]]
        before, after = ({image: labels[image] for image in changed_images} for labels in (before, changes))
        return LabelEdit(before, after)

    def _edit_lost_labels(self, edit: LabelEdit, changes: dict[Path, str]) -> LabelEdit:
        before = {image: self.table.lost_labels[image].expected for image in changes}
        self.table.replace_lost_labels(changes)
        return LabelEdit(edit.before | before, edit.after | changes, includes_lost_labels=True)

    def _validate_table(self) -> None:
        if self._validated_version != self.table.version:
            self._validate_changes({})
            self._validated_version = self.table.version

    def _validate_changes(self, changes: dict[Path, str]) -> None:
        """Raise InputError if `train` would refuse the labels that result from `changes`."""
        labels = self._base_labels | self.editor.labels
        labels |= {image: label or self._base_labels.get(image, "") for image, label in changes.items()}
        check_label_spellings({*labels.values(), *self._held_out_classes}, "this dataset")
        classes = {"", UNSEEN_LABEL}
        for image, label in labels.items():
            if label not in classes and image in self._rows_by_image:
                classes.add(label)
        self._validate_classes(sorted(classes - {"", UNSEEN_LABEL}))

    def _set_images(self, ids: list[str], base_labels: Mapping[Path, str]) -> None:
        self._ids = ids
        self._base_labels = {self._resolver.get_canonical_path(file): label for file, label in base_labels.items()}
        self._rows_by_image: dict[Path, list[int]] = {}
        for row in range(len(ids)):
            self._rows_by_image.setdefault(self._get_image_path(row), []).append(row)
        self._base_rows = [(image, row) for image in self._base_labels for row in self.get_rows(image)]
        self._labels = {}
        self._labels_version = self._validated_version = -1  # the `table.version` that was cached, and validated

    def _get_image_path(self, row: int) -> Path:
        return self._resolve_id(self._ids[row])

    def _resolve_id(self, image_id: str) -> Path:
        return self._resolver.get_canonical_path(Path(os.path.normpath(self._resolver.root / image_id)))
