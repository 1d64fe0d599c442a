"""Keeps the label table valid while image files are moved and removed."""

from collections.abc import Mapping
from typing import NamedTuple

from ds3l_fast.labels.store import LabelStore
from ds3l_fast.review_app.loader import SourceLoader
from ds3l_fast.review_app.row_order import compare_datasets


class OrphanedLabel(NamedTuple):
    """The table's label of an image that is no longer at `image_id`."""

    image_id: str
    label: str
    digest: bytes  # of the image's pixels


class LabelRelocator:
    """Moves the label of each moved image to the file with its pixels, at once or when `loader` finds one.

    The row of a missing file is removed from the table in either case, since `train` refuses a table that has one.
    A file that is modified in place keeps its label.
    """

    def __init__(self, loader: SourceLoader, digests: Mapping[str, bytes]) -> None:
        self._loader = loader
        self._digests = dict(digests)  # by id: the pixels that the table's label refers to
        self._orphans: list[OrphanedLabel] = []

    def relocate_labels(self, store: LabelStore) -> None:
        """Update `store` to the loader's last scan. A second call for the same scan changes nothing."""
        loader, previous = self._loader, self._digests
        store.table.reload()
        moves = compare_datasets(previous, loader.digests).moved
        missing_ids = {image_id for image_id in previous if not loader.has_file(image_id)}
        vacated_ids = previous.keys() & {*missing_ids, *moves, *moves.values()}
        labels = store.get_table_labels([image_id for image_id in previous if image_id in vacated_ids])
        orphans = self._orphans + [
            OrphanedLabel(image_id, label, previous[image_id])
            for image_id, label in labels.items()
            if image_id not in moves
        ]
        matches = [(image_id, moves[image_id], label) for image_id, label in labels.items() if image_id in moves]
        ids_by_digest: dict[bytes, list[str]] = {orphan.digest: [] for orphan in orphans}
        for image_id, digest in loader.digests.items():  # in the order of reading, so `pop` prefers a new file
            if digest in ids_by_digest:
                ids_by_digest[digest].append(image_id)
        remaining_orphans = []
        for orphan in orphans:
            if ids_by_digest[orphan.digest]:
                matches.append((orphan.image_id, ids_by_digest[orphan.digest].pop(), orphan.label))
            else:
                remaining_orphans.append(orphan)

        def is_unlabeled(image_id: str) -> bool:
            return image_id in vacated_ids or not store.get_table_labels([image_id])

        # The history must not offer a label for a path whose image has moved, or that now has another image.
        obsolete_ids = [image_id for image_id, _, _ in matches]
        obsolete_ids += [orphan.image_id for orphan in remaining_orphans if orphan.image_id in loader.digests]
        changes = dict.fromkeys(filter(is_unlabeled, obsolete_ids), "") | {
            new_id: label
            for _, new_id, label in matches
            if is_unlabeled(new_id) and not loader.is_in_labeled_subset(new_id)  # a class directory is itself a label
        }
        if missing_ids or changes:
            store.relocate_labels(list(missing_ids), changes)
        self._orphans = remaining_orphans
        self._digests = {key: digest for key, digest in previous.items() if key not in vacated_ids} | loader.digests
        store.remove_obsolete_rows()
