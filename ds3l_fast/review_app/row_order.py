"""Keeps each image's row while the source changes, although fits use the order of `train`."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ds3l_fast.data.sampling import OutOfFoldPredictions
from ds3l_fast.review_app.dataset import ReviewDataset
from ds3l_fast.solvers.closed_form.fitting import ClosedFormResult


class DatasetChanges(NamedTuple):
    """The image ids by which a dataset differs from the previous one."""

    added: list[str]
    moved: dict[str, str]  # from the previous id to the current one
    removed: list[str]
    modified: list[str]

    @property
    def invalidates_rows(self) -> bool:
        """Whether a previous row index now refers to other pixels, or to none."""
        return bool(self.removed or self.modified)


def compare_datasets(previous: Mapping[str, bytes], current: Mapping[str, bytes]) -> DatasetChanges:
    """Compare two mappings from image id to digest.

    A digest that has changed its id is a move, even if another image now has its previous id.
    """
    changed_ids = [image_id for image_id, digest in current.items() if previous.get(image_id) != digest]
    targets_by_digest: dict[bytes, list[str]] = {}
    for image_id in reversed(changed_ids):
        targets_by_digest.setdefault(current[image_id], []).append(image_id)
    moved, unmatched_ids = {}, []
    for image_id, digest in previous.items():
        if current.get(image_id) == digest:
            continue
        if targets_by_digest.get(digest):
            moved[image_id] = targets_by_digest[digest].pop()
        else:
            unmatched_ids.append(image_id)
    new_content_ids = set(changed_ids) - set(moved.values())
    return DatasetChanges(
        added=sorted(new_content_ids - set(unmatched_ids)),
        moved=moved,
        removed=[image_id for image_id in unmatched_ids if image_id not in new_content_ids],
        modified=[image_id for image_id in unmatched_ids if image_id in new_content_ids],
    )


def preserve_rows(dataset: ReviewDataset, previous_ids: list[str], changes: DatasetChanges) -> ReviewDataset:
    """Reorder the rows of the newly loaded `dataset`: the remaining `previous_ids` come first, then added images."""
    index_by_id = {image_id: index for index, image_id in enumerate(dataset.ids)}
    removed_ids = set(changes.removed)
    ids = [changes.moved.get(image_id, image_id) for image_id in previous_ids if image_id not in removed_ids]
    ids += changes.added
    indices = [index_by_id[image_id] for image_id in ids]
    return dataset._replace(ids=ids, in_pool=dataset.in_pool[indices], feature_indices=torch.tensor(indices))


def reorder_result(result: ClosedFormResult, feature_indices: Tensor) -> ClosedFormResult:
    """Return `result` with its per-image outputs in the order `feature_indices`. It can no longer be refitted."""
    rows, index = feature_indices.argsort(), result.embedding_index
    duplicate_of = index.duplicate_of[feature_indices]
    return result._replace(
        probabilities=result.probabilities[feature_indices],
        seen_score=result.seen_score[feature_indices],
        confidence=result.confidence[feature_indices],
        weight=result.weight[feature_indices],
        subjects=result.subjects[feature_indices],
        out_of_fold=OutOfFoldPredictions(rows[result.out_of_fold.rows], result.out_of_fold.probabilities),
        embedding_index=index._replace(
            images=index.images.select_rows(feature_indices),
            duplicate_of=rows[duplicate_of].where(duplicate_of >= 0, -1),
        ),
    )
