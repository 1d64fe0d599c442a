"""An independent meta-step: the optimizers' documented updates in plain autograd, differentiated twice."""

import copy

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def compute_updated_parameter(parameter, gradient, group, state):
    gradient = -gradient if group["maximize"] else gradient
    lr, decay = group["lr"], group["weight_decay"]
    if group.get("decoupled_weight_decay"):
        parameter = parameter * (1 - lr * decay)
    else:
        gradient = gradient + decay * parameter
    if "betas" in group:
        (beta1, beta2), step = group["betas"], float(state.get("step", 0)) + 1
        first = beta1 * state.get("exp_avg", 0) + (1 - beta1) * gradient
        second = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * gradient.detach() ** 2
        if "max_exp_avg_sq" in state:
            second = second.maximum(state["max_exp_avg_sq"])
        return parameter - lr * first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + group["eps"])
    momentum = gradient
    if state.get("momentum_buffer") is not None:
        momentum = group["momentum"] * state["momentum_buffer"] + (1 - group["dampening"]) * gradient
    return parameter - lr * (gradient + group["momentum"] * momentum if group["nesterov"] else momentum)


def compute_expected_step(model, optimizer, compute_losses, inner_batch, outer_batch, weights):
    """Return the updated state dict and the weight gradient. Neither `model` nor `optimizer` is modified."""
    model_copy, weights = copy.deepcopy(model), weights.detach().clone().requires_grad_()
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = {name: tensor for name, tensor in model_copy.named_parameters() if tensor.requires_grad}
    with sdpa_kernel(SDPBackend.MATH):
        loss = (weights * compute_losses(model_copy(inner_batch[0]), *inner_batch[1:])).mean()
    gradients = torch.autograd.grad(loss, list(parameters.values()), create_graph=True, allow_unused=True)
    gradients, updated = dict(zip(parameters, gradients, strict=True)), {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := gradients.get(names[parameter])) is not None:
                gradient = gradient if parameter.grad is None else gradient + parameter.grad
                state = optimizer.state.get(parameter, {})
                updated[names[parameter]] = compute_updated_parameter(parameter.detach(), gradient, group, state)
    buffers = {name: buffer.clone() for name, buffer in model_copy.named_buffers()}
    outputs = torch.func.functional_call(model_copy, updated | buffers, (outer_batch[0],))
    (weight_gradient,) = torch.autograd.grad(compute_losses(outputs, *outer_batch[1:]).mean(), weights)
    return model_copy.state_dict() | updated, weight_gradient
