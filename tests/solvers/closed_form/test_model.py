"""Inference with the closed-form solver's fitted parameters."""

import numpy as np
import onnxruntime
import torch

from ds3l_fast.solvers.closed_form.model import ClosedFormParameters, predict
from tests.support.features import (
    fit_default_dataset,
)


def test_saved_tensors_reproduce_fitted_outputs():
    features, _, _, result = fit_default_dataset()
    probabilities, seen_score = predict(ClosedFormParameters.from_tensors(result.model.to_tensors()), features[7:90])
    torch.testing.assert_close(probabilities, result.probabilities[7:90], atol=1e-3, rtol=0)
    torch.testing.assert_close(seen_score, result.seen_score[7:90], atol=1e-2, rtol=0)


def test_tensor_keys_match_run_format():
    expected = """mean deviation basis center metric node_principal node_points node_smoothed node_radius neighbor_slots
    pool_head kernel_centers kernel_head kernel_scale bias max_novelty max_magnitude label_principal
    label_radius label_columns node_clusters cluster_logits node_state image_weight hidden_weight hidden_bias
    output_weight output_bias"""
    assert set(fit_default_dataset()[3].model.to_tensors()) == set(expected.split())


def test_model_exports_with_dynamic_batch_size():
    features, _, _, result = fit_default_dataset()

    class Wrapper(torch.nn.Module):
        def forward(self, features):
            return predict(result.model, features)

    program = torch.export.export(Wrapper(), (features[:4],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    session = onnxruntime.InferenceSession(torch.onnx.export(program, verbose=False).model_proto.SerializeToString())
    for rows in slice(0, 1), slice(0, None):
        outputs = program.module()(features[rows]), session.run(None, {"features": features[rows].numpy()})
        for probabilities, seen_score in outputs:
            np.testing.assert_allclose(probabilities, result.probabilities[rows], atol=1e-3)
            np.testing.assert_allclose(seen_score, result.seen_score[rows], atol=1e-2)
