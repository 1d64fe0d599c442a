"""ZCA whitening."""

import torch

from ds3l_fast.data.builtin import load_builtin_split
from ds3l_fast.data.preprocess import Preprocessor


def fit_zca(images):
    preprocessor = Preprocessor(images.shape, zca=True)
    preprocessor.fit(images)
    return preprocessor


def test_zca_decorrelates_pixels():
    images = load_builtin_split("digits", 0.5, 0).pool
    preprocessor = fit_zca(images)
    eigenvalues = torch.linalg.eigvalsh(preprocessor(preprocessor.scale_pixels(images.read_batch())).flatten(1).T.cov())
    assert eigenvalues[-10] > 0.8 and eigenvalues[-1] < 1.01


def test_zca_is_cached(monkeypatch):
    images = load_builtin_split("digits", 0.5, 0).pool
    expected = fit_zca(images)
    monkeypatch.delattr(Preprocessor, "compute_zca")
    actual = fit_zca(images)
    assert actual.zca.equal(expected.zca) and actual.mean.equal(expected.mean)
