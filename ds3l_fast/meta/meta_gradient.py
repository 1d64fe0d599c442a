"""The meta-gradient: the derivative of the outer loss with respect to each example's weight.

One step minimizes `inner_loss = coefficient * mean(weight_i * loss_i)` plus terms that contain no weight, and then
evaluates the outer loss at the updated parameters. With v the outer loss's gradient there, and J the Jacobian of the
updated parameters with respect to the inner gradient,

    d outer_loss / d weight_i = coefficient / batch_size * <d loss_i / d logits_i, tangent_i>

where `tangent` is the Jacobian-vector product (JVP) of the logits along the parameter direction J^T v. The paper
obtains the left side by double backward. The right side is our reformulation, and needs one forward-mode pass.
"""

from functools import partial

import torch
from torch import Tensor

from ds3l_fast.core.distributed import SINGLE_PROCESS, DistributedContext
from ds3l_fast.kernels import ops, reference
from ds3l_fast.meta import optimizers
from ds3l_fast.meta.functional_module import FlatParameterLayout
from ds3l_fast.meta.optimizers import OptimizerJacobian
from ds3l_fast.meta.passes import TracedPasses
from ds3l_fast.meta.torch_internals.tracing import Compiler, TracedFunction


def compute_reference_meta_gradient(updated_theta: Tensor, weights: Tensor, outer_gradient: Tensor) -> Tensor:
    """Return the meta-gradient [N] by double backward.

    Args:
        updated_theta: [P], computed from an inner gradient that was taken with `create_graph=True`.
        weights: [N], the leaf tensor that multiplied the per-example losses.
        outer_gradient: [P], the outer loss's gradient at `updated_theta`.
    """
    return torch.autograd.grad(updated_theta, weights, outer_gradient)[0]


class FusedMetaGradient:
    """Computes the meta-gradient with one JVP on the saved activations of the inner forward pass.

    Args:
        layout: The order of the flat parameter vector.
        compiler: Compiles the operations before and after the JVP.
        use_kernels: Use the Triton kernel on devices that support it.
        distributed: The ranks over whose examples the inner loss is averaged.
    """

    def __init__(
        self,
        layout: FlatParameterLayout,
        compiler: Compiler,
        use_kernels: bool,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self._kernels, self._world_size = ops if use_kernels else reference, distributed.world_size
        self._compute_direction = TracedFunction(partial(optimizers.compute_optimizer_vjp, layout=layout), compiler)
        self._traced_inner_products = TracedFunction(self._compute_inner_products, compiler)

    def __call__(
        self,
        passes: TracedPasses,
        saved: list[Tensor],
        logit_grad: Tensor,
        coefficient: Tensor,
        jacobian: OptimizerJacobian,
        outer_gradient: Tensor,
    ) -> Tensor:
        """Return the meta-gradient [N] of this rank's examples.

        Args:
            passes: The passes that ran the inner batch.
            saved: The activations that `passes.forward` returned.
            logit_grad: [N, C], the gradient of each unweighted loss with respect to the first C logits.
            coefficient: [], the factor of the mean weighted loss.
            jacobian: The Jacobian of the optimizer step.
            outer_gradient: [P], the outer loss's gradient at the updated parameters.
        """
        tangent = passes.jvp(saved, self._compute_direction(jacobian, outer_gradient))
        return self._traced_inner_products(logit_grad, tangent, coefficient)

    def _compute_inner_products(self, logit_grad: Tensor, tangent: Tensor, coefficient: Tensor) -> Tensor:
        scale = coefficient / (len(tangent) * self._world_size)
        return self._kernels.weight_backward(logit_grad, tangent[:, : logit_grad.shape[1]], scale)
