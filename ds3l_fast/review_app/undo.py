"""Applies edits to the labels and annotations, with an undo and a redo stack for each browser tab."""

from collections import defaultdict
from typing import Literal, NamedTuple

from ds3l_fast.labels.annotations import AnnotationChanges, ReviewAnnotations
from ds3l_fast.labels.store import LabelEdit, LabelStore
from ds3l_fast.review_app.edits import EditPlan

Direction = Literal["undo", "redo"]


class Edit(NamedTuple):
    """One user action."""

    description: str
    image_ids: list[str]  # the images that the page shows for it
    labels: LabelEdit
    annotations_before: AnnotationChanges
    annotations_after: AnnotationChanges

    @property
    def is_empty(self) -> bool:
        return not (self.labels.after or self.annotations_after)


class UndoManager:
    """Not thread-safe. A tab never reverts a value that another tab or program has changed since."""

    def __init__(self, annotations: ReviewAnnotations) -> None:
        self._annotations = annotations
        self._stacks: dict[tuple[str, Direction], list[Edit]] = defaultdict(list)

    def get_description(self, tab_id: str, direction: Direction) -> str:
        """Return the description of the edit that `revert_edit` would revert, or an empty string."""
        stack = self._stacks.get((tab_id, direction))
        return stack[-1].description if stack else ""

    def apply_edit(self, store: LabelStore, tab_id: str, plan: EditPlan, ids: list[str]) -> None:
        """Write `plan`, whose rows index `ids`, as one undoable edit of the tab `tab_id`."""
        label_edit = store.set_labels(plan.labels) if plan.labels else LabelEdit({}, {})
        if plan.class_rename:
            label_edit = store.rename_lost_labels(label_edit, *plan.class_rename)
        edit = Edit(plan.description, [ids[row] for row in plan.rows], label_edit, {}, {})
        edit = self._write_annotations(store, edit, plan.annotations)
        if not edit.is_empty:
            self._stacks[tab_id, "undo"].append(edit)
            self._stacks[tab_id, "redo"].clear()

    def revert_edit(self, store: LabelStore, tab_id: str, direction: Direction) -> Edit:
        """Undo or redo the latest edit of the tab `tab_id`, if any, and return the changes that this made."""
        if not (stack := self._stacks[tab_id, direction]):
            return Edit("", [], LabelEdit({}, {}), {}, {})
        edit = stack[-1]
        changes = {
            (section, key): edit.annotations_before[section, key]
            for (section, key), value in edit.annotations_after.items()
            if self._annotations[section].get(key) == value
        }
        inverse = self._write_annotations(store, edit._replace(labels=store.revert_edit(edit.labels)), changes)
        stack.pop()
        if not inverse.is_empty:
            self._stacks[tab_id, "redo" if direction == "undo" else "undo"].append(inverse)
        return inverse

    def _write_annotations(self, store: LabelStore, edit: Edit, changes: AnnotationChanges) -> Edit:
        """Return `edit` with `changes`. If they cannot be written, its labels are reverted."""
        try:
            before = self._annotations.update_values(changes)
        except Exception:
            store.revert_edit(edit.labels)
            raise
        return edit._replace(annotations_before=before, annotations_after={item: changes[item] for item in before})
