"""Class-mismatch benchmarks with other classes, sizes and protocols, on built-in datasets and on directories."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast import InputError
from ds3l_fast.runs.config import merge_options, normalize_options
from ds3l_fast.solvers.presets import resolve_settings
from ds3l_fast.solvers.split_loading import load_split
from tests.support.images import make_class_directories


def load_benchmark(source, **options):
    return load_split(resolve_settings(normalize_options({"source": source, **options})))


def load_directory(source, **options):
    defaults = {"seen_classes": ["red", "a, b"], "labels_per_class": 2, "model": "small", "image_size": 16}
    return load_benchmark(source, **defaults | options)


def get_class_names(images):
    return [image_id.split("/")[-2] for image_id in images.ids]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_class_directories(tmp_path_factory.mktemp("classes"))


@given(st.sets(st.integers(0, 9), min_size=1, max_size=9), st.integers(1, 20), st.floats(0, 0.6), st.integers(0, 99))
def test_default_pool_fits_any_seen_classes(seen_classes, labels_per_class, ratio, seed):
    options = {"seen_classes": list(seen_classes), "labels_per_class": labels_per_class, "seed": seed}
    split = load_benchmark("digits", ratio=ratio, **options)
    assert split.classes == sorted(map(str, seen_classes))
    assert split.labeled.labels.bincount().tolist() == [labels_per_class] * len(seen_classes)
    assert len(split.pool) == len(load_benchmark("digits", ratio=0, **options).pool)
    assert (~split.seen).sum() == round(ratio * len(split.pool)) and not {*split.labeled.ids} & {*split.pool.ids}


@given(st.floats(0, 0.6), st.floats(0, 0.6), st.integers(0, 99))
def test_fixed_seen_protocol_only_adds_unseen_images(first_ratio, second_ratio, seed):
    ratios = sorted([first_ratio, second_ratio])
    small, large = (load_benchmark("digits", protocol="fixed-seen", ratio=ratio, seed=seed) for ratio in ratios)
    assert small.pool[small.seen].rows.equal(large.pool[large.seen].rows) and small.seen.sum() == 200
    assert {*small.pool.ids} <= {*large.pool.ids} and small.labeled.rows.equal(large.labeled.rows)
    assert (~large.seen).float().mean() == pytest.approx(ratios[1], abs=0.003)


def test_protocols_agree_at_default_ratio():
    assert load_benchmark("digits", protocol="fixed-seen").pool.rows.equal(load_benchmark("digits").pool.rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seen_classes": "1,cat"}, "'cat', which is not a class of digits"),
        ({"seen_classes": "5-10"}, "within 0-9"),
        ({"seen_classes": ","}, "at least one class"),
        ({"seen_classes": "0-9"}, "needs an unseen class"),
        ({"labels_per_class": 200}, "labels_per_class=200 exceeds"),
        ({"pool_size": 900, "ratio": 0}, "needs 900 unlabeled images of seen classes"),
        ({"protocol": "fixed-seen", "ratio": 1}, "ratio must be below 1"),
    ],
)
def test_infeasible_benchmark_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        load_benchmark("digits", **options)


def test_directory_subsets_are_disjoint_and_true_classes_are_known(source):
    split = load_directory(source, pool_size=20, ratio=0.4)
    assert split.classes == ["a, b", "red"] and split.pool.labels is None
    assert len({*split.labeled.ids, *split.pool.ids, *split.test.ids}) == 4 + 20 + 8
    for images in split.labeled, split.test:
        assert get_class_names(images) == [split.classes[label] for label in images.labels]
    assert split.seen.tolist() == [name in split.classes for name in get_class_names(split.pool)]
    assert split.seen.sum() == 12 and split.seen.diff().sum() > 3  # not ordered by class


def test_seed_changes_labels_but_not_test_images(source):
    first, second = (load_directory(source, seed=seed) for seed in (0, 1))
    assert [*first.test.ids] == [*second.test.ids] and [*first.labeled.ids] != [*second.labeled.ids]


def test_test_directory_is_used_and_its_copies_leave_pool(source, tmp_path):
    shutil.copytree(source, tmp_path / "train")
    for name in "red", "a, b", "blue":
        (tmp_path / "test" / name).mkdir(parents=True)
        shutil.copy(source / name / "0.png", tmp_path / "test" / name)
    split = load_directory(tmp_path, ratio=0.5, pool_size=72)
    assert [*split.test.ids] == ["test/a, b/0.png", "test/red/0.png"]
    assert {"train/a, b/0.png", "train/red/0.png"} <= dict(split.skipped).keys()
    assert split.seen.tolist() == [name in split.classes for name in get_class_names(split.pool)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seen_classes": "red,pink"}, "'pink'.*are: a, b, blue, red, yellow"),
        ({"seen_classes": None}, "labels_per_class applies to"),
        ({"unlabeled": "/pool"}, "omit unlabeled"),
    ],
)
def test_invalid_directory_options_are_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        load_directory(source, **options)


def test_new_source_keeps_only_options_that_apply_to_it():
    options = {"seen_classes": "0,1", "pool_size": 9, "ratio": 0.3}
    assert merge_options({"source": "/a"} | options, {"source": "/b"}) == {"source": "/b"} | options
    assert merge_options({"source": "mnist"} | options, {"source": "/b"}) == {"source": "/b"}
    assert merge_options({"source": "mnist"} | options, {"source": "svhn"}).keys() == {"source", "pool_size", "ratio"}
