"""The kernels of the nearest-neighbor search, against plain torch."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast.ood.knn_search import compute_similarities, select_top_k


@given(st.integers(1, 3000), st.integers(1, 12))
def test_select_top_k_equals_topk(extra_column_count, k):
    values = torch.randn(5, extra_column_count + k, generator=torch.Generator().manual_seed(extra_column_count))
    top_values, indices = select_top_k(values, k)
    assert top_values.equal(values.topk(k).values) and values.gather(1, indices).equal(top_values)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 20))
def test_similarities_equal_matrix_product(query_count, node_count, dimensions):
    points = torch.randn(query_count + node_count, dimensions, generator=torch.Generator().manual_seed(0))
    queries, nodes = points.split([query_count, node_count])
    torch.testing.assert_close(compute_similarities(queries, nodes), queries @ nodes.T)
