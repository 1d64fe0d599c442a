"""Virtual adversarial training (Miyato et al., 2018): be invariant to the most adversarial small perturbation.

The power iteration takes an exact Hessian-vector product. The paper's finite difference is
rounding noise below float64.
"""

import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.core.settings import SettingOverrides
from ds3l_fast.solvers.iterative.methods.protocol import MethodContext, get_default_graph_targets

LOSS = "kl"


def defaults(recipe: SettingOverrides) -> SettingOverrides:
    if recipe["preset"] == "paper":
        return {"coefficient": 0.3}
    # The usual vat_epsilon=6 suits MNIST. It destroys the detail of a 32 px photo, and most of an 8 px digit.
    overrides = {"vat_epsilon": 1.0} if recipe["source"] == "digits" else {}
    overrides["graph_targets"] = get_default_graph_targets(recipe)
    # Unsharpened VAT assigns no class, so unseen-class photos do not harm it, and down-weighting only discards data.
    if recipe["source"] == "cifar10" and recipe.get("model") == "small":
        # A VAT step costs 1.4 FixMatch steps. The whitening layer amplifies the perturbation, so vat_epsilon is small.
        return overrides | {"vat_epsilon": 0.1, "vat_sharpening": 4.0, "steps": 5000}
    is_photo_model = recipe.get("model", "").startswith(("small", "deep"))
    return overrides | ({"vat_epsilon": 1.0, "vat_sharpening": 2.0} if is_photo_model else {})


def pair(batch: MethodContext) -> tuple[Tensor, Tensor]:
    sharpening = batch.settings.vat_sharpening
    x = batch.make_view(batch.settings.student_strength if sharpening else 0)
    target, direction = batch.compute_kl_hvp(x)
    if sharpening:
        target = F.normalize(batch.predict_student(batch.make_view(0)) ** sharpening, p=1)
    flat_direction = direction.flatten(1)
    # For a confident prediction the squares of the product underflow, so it is rescaled before normalization.
    flat_direction = flat_direction / flat_direction.abs().amax(1, keepdim=True).clamp(min=1e-30)
    return x + batch.settings.vat_epsilon * F.normalize(flat_direction).view(x.shape), target
