"""The lookup of a pool image's stored outputs."""

import numpy as np

from ds3l_fast.standalone.files import compute_digest
from ds3l_fast.standalone.predict_loop import PoolOutputs, pack_pool_outputs


def test_pool_outputs_are_found_by_pixels_alone():
    images = [np.array([index], np.int32) for index in range(2000)]  # some digests end in a zero byte
    digests = np.array([np.frombuffer(compute_digest(image.data), np.uint8) for image in images[:1000]])
    table = PoolOutputs(pack_pool_outputs(digests, np.zeros(1000), np.ones(1000), np.arange(1000.0)), ["cat"])
    assert (digests[:, -1] == 0).any()
    assert [table.find_prediction("", image).seen_score for image in images[:1000]] == list(range(1000))
    assert not any(table.find_prediction("", image) for image in images[1000:])
