"""The last operation of the meta-gradient: row-wise inner products of logit gradients and logit tangents."""

import triton
import triton.language as tl
from torch import Tensor

from ds3l_fast.kernels.tiles import LAUNCH_OPTIONS, get_tile_shape


@triton.jit
def weight_backward_kernel(
    grad_ptr: tl.tensor,  # [batch_size, CLASSES]
    tangent_ptr: tl.tensor,  # [batch_size, CLASSES]
    scale_ptr: tl.tensor,  # []
    out_ptr: tl.tensor,  # out: [batch_size]
    batch_size: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    dtype = scale_ptr.dtype.element_ty
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row_offsets = rows.to(tl.int64)[:, None] * CLASSES
    row_mask = rows < batch_size
    products = tl.zeros([ROWS, BLOCK], dtype)
    for block_start in range(0, CLASSES, BLOCK):
        columns = block_start + tl.arange(0, BLOCK)[None, :]
        mask = row_mask[:, None] & (columns < CLASSES)
        grad = tl.load(grad_ptr + row_offsets + columns, mask, 0.0).to(dtype)
        products += grad * tl.load(tangent_ptr + row_offsets + columns, mask, 0.0).to(dtype)
    tl.store(out_ptr + rows, tl.load(scale_ptr) * tl.sum(products, 1), row_mask)


def launch_kernel(logit_grad: Tensor, tangent: Tensor, scale: Tensor, output: Tensor) -> None:
    batch_size, num_classes = logit_grad.shape
    tile_shape = get_tile_shape(num_classes)
    weight_backward_kernel[(triton.cdiv(batch_size, tile_shape["ROWS"]),)](
        logit_grad, tangent, scale, output, batch_size, **tile_shape, **LAUNCH_OPTIONS
    )
