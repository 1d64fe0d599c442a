import torch

from ds3l_fast.ood import label_propagation
from ds3l_fast.ood.graph_score import GraphOptions, fit_graph


def test_result_is_independent_of_block_sizes(monkeypatch):
    torch.manual_seed(0)
    features, labels, options = torch.randn(200, 16), torch.arange(42) % 7, GraphOptions(10, 0.9, 0.25, 1.0)
    expected = fit_graph(features, labels, 7, options)
    monkeypatch.setattr(label_propagation, "CLASS_BLOCK_SIZE", 3)
    monkeypatch.setattr(label_propagation, "MAX_TABLE_CELLS", 500)
    torch.testing.assert_close(fit_graph(features, labels, 7, options), expected)
