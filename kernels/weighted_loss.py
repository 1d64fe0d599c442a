"""The weighted unsupervised loss and its logit gradient in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ds3l_fast.kernels.reference import LOSS_KINDS
from ds3l_fast.kernels.tiles import LAUNCH_OPTIONS, get_tile_shape

SQUARED, KL, MASKED = (tl.constexpr(index) for index in range(len(LOSS_KINDS)))


# `threshold_ptr` has an arbitrary alignment during warm-up, and no variant may be compiled during a graph capture.
@triton.jit(do_not_specialize_on_alignment=["threshold_ptr"])
def weighted_loss_kernel(
    logits_ptr: tl.tensor,  # [batch_size, CLASSES]
    target_ptr: tl.tensor,  # [batch_size, CLASSES]
    weights_ptr: tl.tensor,  # [batch_size]
    threshold_ptr: tl.tensor,  # []
    loss_ptr: tl.tensor,  # out: [batch_size]
    grad_ptr: tl.tensor,  # out: [batch_size, CLASSES]
    weighted_grad_ptr: tl.tensor,  # out: [batch_size, CLASSES]
    batch_size: tl.tensor,
    KIND: tl.constexpr,
    SMOOTHING: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    dtype = weights_ptr.dtype.element_ty
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row_offsets = rows.to(tl.int64)[:, None] * CLASSES
    row_mask = rows < batch_size
    weight = tl.load(weights_ptr + rows, row_mask, 0.0)

    # First pass: the softmax's running sums, and the target's most likely class.
    row_max = tl.full([ROWS], float("-inf"), dtype)
    exp_sum = tl.zeros([ROWS], dtype)  # sum of e = exp(logit - row_max)
    square_sum = tl.zeros([ROWS], dtype)  # sum of e * e
    target_sum = tl.zeros([ROWS], dtype)  # sum of e * target
    confidence = tl.full([ROWS], -1.0, dtype)
    label = tl.zeros([ROWS], tl.int32)
    for block_start in range(0, CLASSES, BLOCK):
        columns = block_start + tl.arange(0, BLOCK)[None, :]
        mask = row_mask[:, None] & (columns < CLASSES)
        logits = tl.load(logits_ptr + row_offsets + columns, mask, 0.0).to(dtype)
        logits = tl.where(columns < CLASSES, logits, float("-inf"))
        target = tl.load(target_ptr + row_offsets + columns, mask, 0.0).to(dtype)
        new_row_max = tl.maximum(row_max, tl.max(logits, 1))
        rescale = tl.exp(row_max - new_row_max)
        e = tl.exp(logits - new_row_max[:, None])
        row_max = new_row_max
        exp_sum = exp_sum * rescale + tl.sum(e, 1)
        if KIND == SQUARED:
            square_sum = square_sum * rescale * rescale + tl.sum(e * e, 1)
            target_sum = target_sum * rescale + tl.sum(e * target, 1)
        if KIND == MASKED:
            block_max = tl.max(target, 1)
            block_argmax = tl.min(tl.where(target == block_max[:, None], columns, CLASSES), 1)
            label = tl.where(block_max > confidence, block_argmax, label)
            confidence = tl.maximum(confidence, block_max)

    if KIND == MASKED:
        label = tl.where(confidence >= tl.load(threshold_ptr).to(dtype), label, -1)

    # Second pass: the loss and the gradients.
    loss = tl.zeros([ROWS], dtype)
    for block_start in range(0, CLASSES, BLOCK):
        columns = block_start + tl.arange(0, BLOCK)[None, :]
        mask = row_mask[:, None] & (columns < CLASSES)
        logits = tl.load(logits_ptr + row_offsets + columns, mask, 0.0).to(dtype)
        target = tl.load(target_ptr + row_offsets + columns, mask, 0.0).to(dtype)
        log_p = tl.where(mask, logits - row_max[:, None] - tl.log(exp_sum)[:, None], 0.0)
        p = tl.exp(log_p)
        if KIND == SQUARED:
            error = p - target
            terms = error * error / CLASSES
            grad = 2 * p * (error - ((square_sum / exp_sum - target_sum) / exp_sum)[:, None]) / CLASSES
        elif KIND == KL:
            terms = target * (tl.log(tl.where(target > 0, target, 1.0)) - log_p)
            grad = p - target
        else:
            smoothing = tl.full([1, 1], SMOOTHING, dtype)
            is_confident = (label >= 0).to(dtype)[:, None]
            smoothed_target = is_confident * (
                (columns == label[:, None]).to(dtype) * (1 - smoothing) + smoothing / CLASSES
            )
            terms = -smoothed_target * log_p
            grad = is_confident * p - smoothed_target
        loss += tl.sum(tl.where(mask, terms, 0.0), 1)
        tl.store(grad_ptr + row_offsets + columns, grad, mask)
        tl.store(weighted_grad_ptr + row_offsets + columns, weight[:, None] * grad, mask)
    tl.store(loss_ptr + rows, weight * loss, row_mask)


def launch_kernel(
    logits: Tensor,
    target: Tensor,
    weights: Tensor,
    outputs: tuple[Tensor, Tensor, Tensor],
    kind: str,
    threshold: Tensor,
    smoothing: float,
) -> None:
    batch_size, num_classes = logits.shape
    tile_shape = get_tile_shape(num_classes)
    weighted_loss_kernel[(triton.cdiv(batch_size, tile_shape["ROWS"]),)](
        logits,
        target,
        weights,
        threshold,
        *outputs,
        batch_size,
        LOSS_KINDS.index(kind),
        smoothing,
        **tile_shape,
        **LAUNCH_OPTIONS,
    )
