"""The GPU check's timing of the training loop, on a CPU."""

from contextlib import nullcontext

import torch

from ds3l_fast.bench.gpu import steps


def test_training_loop_reports_step_time(tmp_path, monkeypatch):
    result = {}
    monkeypatch.setattr(steps, "request_exclusive_use", nullcontext)
    monkeypatch.setattr(steps, "report_result", result.update)
    options = {"source": "mnist", "preset": "paper", "compile": "off", "labeled_batch": 2, "unlabeled_batch": 2}
    steps.time_training_loop(torch.device("cpu"), tmp_path, options | {"steps": 30})
    assert result["ms_per_step"] > 0
