"""Near-duplicates, bursts and subjects in the closed-form solver."""

import pytest
import torch

from ds3l_fast.solvers.closed_form import duplicates
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions, fit
from ds3l_fast.solvers.closed_form.labeled_set import build_labeled_set, make_folds
from ds3l_fast.solvers.closed_form.model import predict
from tests.support.features import (
    CENTERS,
    LAYER_COUNT,
    NUM_SEEN,
    WIDTH,
    append_unlabeled,
    compute_fraction,
    compute_open_set_accuracy,
    fit_default_dataset,
    make_dataset,
    repeat_classes,
    sample_features,
)


def make_frames(features, frame_count, noise=0.3):
    frames = features.repeat_interleave(frame_count, 0)
    return frames + noise * torch.randn(frames.shape, generator=torch.manual_seed(7))


def test_distinct_images_are_not_duplicates():
    assert (fit_default_dataset()[3].duplicate_of < 0).all()


@pytest.mark.parametrize("duplicated_rows", [slice(None), slice(15)], ids=["all", "labeled"])
def test_duplicates_do_not_change_rejection_of_new_images(duplicated_rows):
    features, labels, _, baseline = fit_default_dataset()
    result = fit(*append_unlabeled(features, labels, features[duplicated_rows]), NUM_SEEN)
    assert torch.equal(result.duplicate_of[len(labels) :], torch.arange(len(labels))[duplicated_rows])
    new_features = sample_features(repeat_classes(50, 50, 50), seed=1)
    rate, baseline_rate = (compute_fraction(predict(each.model, new_features)[1] < 0) for each in (result, baseline))
    assert rate <= baseline_rate + 0.01 < 0.05


def test_duplicates_are_found_across_cells(monkeypatch):
    monkeypatch.setattr(duplicates, "CELL_SIZE", 100)
    features = sample_features(repeat_classes(200, 200, 200))
    duplicate_of, _ = duplicates.find_duplicates_and_bursts(torch.cat([features, features]), 3, torch.manual_seed(0))
    assert duplicate_of.tolist() == [-1] * 600 + list(range(600))


def test_frames_of_labeled_image_are_one_accepted_node():
    features, labels, _ = make_dataset(pool=(160,) * 5)
    frames = features[7] + 0.1 * torch.randn(60, LAYER_COUNT, WIDTH, generator=torch.manual_seed(1))
    result = fit(*append_unlabeled(features, labels, frames), NUM_SEEN)
    assert (result.subjects[-60:] == result.subjects[7]).all() and len(result.embedding_index.node_rows) == len(labels)
    assert not result.unseen[-60:].any() and (result.probabilities[-60:].argmax(1) == labels[7]).all()


def test_bursts_match_accuracy_of_single_frames():
    features, labels, truth = make_dataset(pool=(40,) * 5)
    single_frame_accuracy = compute_open_set_accuracy(fit(features, labels, NUM_SEEN), truth)
    result = fit(*append_unlabeled(features[:15], labels[:15], make_frames(features[15:], 4)), NUM_SEEN)
    burst_truth = torch.cat([truth[:15], truth[15:].repeat_interleave(4)])
    assert compute_open_set_accuracy(result, burst_truth) > single_frame_accuracy - 0.03 > 0.9
    assert len(result.subjects.unique()) == len(labels)


def test_fixed_camera_frames_are_not_duplicates():
    features, labels, _ = make_dataset((5,), (180,))
    has_object = torch.arange(50) % 2
    frames = make_frames(CENTERS[20:21] + 5, 50, noise=0.15) + 0.15 * has_object[:, None, None] * CENTERS[21]
    features, labels = append_unlabeled(features, labels, frames)
    labels[-50:-40] = 1 + has_object[:10]
    result = fit(features, labels, NUM_SEEN)
    assert (result.duplicate_of[-50:] < 0).all() and not result.unseen[-50:].any()
    assert torch.equal(result.probabilities[-50:].argmax(1), 1 + has_object)


def test_labeled_duplicates_do_not_leak_across_folds():
    features, random_labels = sample_features(repeat_classes(30)), torch.arange(30) % NUM_SEEN
    result = fit(features.repeat(4, 1, 1), random_labels.repeat(4), NUM_SEEN)
    assert result.model_selection.image_count == 30 and result.model_selection.selected_accuracy < 0.7
    assert result.out_of_fold.rows.tolist() == list(range(120))


def test_labeled_frames_do_not_leak_across_folds():
    features, random_labels = sample_features(repeat_classes(45)), torch.arange(45) % NUM_SEEN
    result = fit(make_frames(features, 3, noise=0.5), random_labels.repeat_interleave(3), NUM_SEEN)
    assert result.model_selection.image_count > 100 and result.model_selection.selected_accuracy < 0.6


def test_user_subjects_share_fold():
    features, labels, _ = make_dataset((12, 12, 12), (10,) * 3)
    subjects = torch.where(labels >= 0, torch.arange(len(labels)) // 3, -1)
    result = fit(features, labels, NUM_SEEN, ClosedFormOptions(subjects=subjects))
    labeled, _ = build_labeled_set(result.embedding_index, labels, NUM_SEEN)
    masks = make_folds(labeled, result.subjects, torch.manual_seed(0))
    assert len(masks) == 5 and len(result.subjects.unique()) == 12 + 30
    assert not any(torch.isin(subjects[labeled.rows[mask]], subjects[labeled.rows[~mask]]).any() for mask in masks)
