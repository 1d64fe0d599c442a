"""The default backbone as an ONNX model, built from its weights without torch or timm.

It computes what `FrozenBackbone.forward` does for one uint8 image. Tracing that with torch.export would take 30 times
as long as building the graph. A change to `extract_multilayer_features` must be repeated in `_add_feature_layers`.
"""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from ds3l_fast.models.onnx_graph import RUNTIME_DOMAIN, GraphBuilder

HEAD_WIDTH, LAYER_NORM_EPSILON = 64, 1e-6
MAX_INT8 = 127
# AVX2 adds the products of two adjacent weights in 16 bits, with saturation. A sum of up to 128 could never saturate,
# but the coarser rounding would cost more than the rare saturation does.
MAX_PAIR_SUM = 150
FLOAT32_LAYER = "blocks.0.mlp.fc1"  # its inputs have outliers that int8 cannot represent


def build_vit_model(tensors: Mapping[str, np.ndarray], image_size: int, use_int8: bool) -> bytes:
    """Return a serialized model from uint8 `images` [1, 3, image_size, image_size] to features [1, layers, width].

    Args:
        tensors: The float32 state dict of the `FrozenBackbone`.
        image_size: The side in pixels, which the position embeddings in `tensors` must fit.
        use_int8: Quantize the linear layers: weights per output channel, and activations dynamically per image.
    """
    return _VitBuilder(tensors, image_size, use_int8).build_model()


def _quantize_rows(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `weight` [outputs, inputs] in int8, and the scale of each row."""
    pair_sums = weight[:, ::2] + weight[:, 1::2]
    scales = np.maximum(np.abs(weight).max(1) / MAX_INT8, np.abs(pair_sums).max(1) / MAX_PAIR_SUM)
    scales[scales == 0] = 1
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


class _VitBuilder(GraphBuilder):
    """Tokens are [1, tokens, width], with the class token first."""

    def __init__(self, tensors: Mapping[str, np.ndarray], image_size: int, use_int8: bool) -> None:
        super().__init__("images", (1, 3, image_size, image_size))
        self._tensors = {name.removeprefix("timm."): tensor for name, tensor in tensors.items()}
        self._use_int8 = use_int8
        _, self._token_count, self._width = self._tensors["pos_embed"].shape

    def build_model(self) -> bytes:
        depth = sum(name.endswith(".attn.qkv.weight") for name in self._tensors)
        tokens, layers = self._add_embedding(), []
        for quarter in range(1, 5):
            for block_index in range((quarter - 1) * depth // 4, quarter * depth // 4):
                tokens = self._add_block(tokens, f"blocks.{block_index}")
            layers += self._add_feature_layers(tokens, quarter)
        return self.serialize_model(self.add_node("Concat", *layers, axis=1))

    def _add_embedding(self) -> str:
        tensors = self._tensors
        kernel, bias = tensors["patch_embed.proj.weight"], tensors["patch_embed.proj.bias"]
        pixels = self.add_node("Cast", "images", to=TensorProto.FLOAT)
        pixels = self.add_node("Div", self.add_node("Sub", pixels, 255 * tensors["mean"]), 255 * tensors["std"])
        patches = self.add_node("Conv", pixels, kernel, bias, strides=kernel.shape[2:])
        patches = self.add_node("Transpose", self.add_node("Reshape", patches, [1, self._width, -1]), perm=[0, 2, 1])
        return self.add_node(
            "Add", self.add_node("Concat", tensors["cls_token"], patches, axis=1), tensors["pos_embed"]
        )

    def _add_block(self, tokens: str, block: str) -> str:
        projections = self._add_linear(self._add_layer_norm(tokens, f"{block}.norm1"), f"{block}.attn.qkv")
        attended = self.add_node(
            "MultiHeadAttention",
            *self.add_split(projections, [self._width] * 3, axis=2),
            domain=RUNTIME_DOMAIN,
            num_heads=self._width // HEAD_WIDTH,
        )
        tokens = self.add_node("Add", tokens, self._add_linear(attended, f"{block}.attn.proj", f"{block}.ls1"))
        hidden = self._add_linear(self._add_layer_norm(tokens, f"{block}.norm2"), f"{block}.mlp.fc1")
        # FastGelu is the tanh approximation. Its error, below 5e-4, is much smaller than that of int8.
        hidden = self.add_node("FastGelu" if self._use_int8 else "Gelu", hidden, domain=RUNTIME_DOMAIN)
        return self.add_node("Add", tokens, self._add_linear(hidden, f"{block}.mlp.fc2", f"{block}.ls2"))

    def _add_layer_norm(self, tokens: str, layer: str) -> str:
        weight, bias = self._tensors[f"{layer}.weight"], self._tensors[f"{layer}.bias"]
        return self.add_node("LayerNormalization", tokens, weight, bias, epsilon=LAYER_NORM_EPSILON)

    def _add_linear(self, inputs: str, layer: str, layer_scale: str | None = None) -> str:
        """Append the linear `layer`, with the factors of the following `layer_scale` folded into it."""
        weight, bias = self._tensors[f"{layer}.weight"], self._tensors[f"{layer}.bias"]
        if layer_scale:
            factors = self._tensors[f"{layer_scale}.gamma"]
            weight, bias = weight * factors[:, None], bias * factors
        if not self._use_int8 or layer == FLOAT32_LAYER:
            outputs = self.add_node("Gemm", self.add_node("Flatten", inputs, axis=2), weight, bias, transB=1)
            return self.add_node("Unsqueeze", outputs, [0])
        quantized, scales = _quantize_rows(weight)
        return self.add_node("DynamicQuantizeMatMul", inputs, quantized.T, scales, "", bias, domain=RUNTIME_DOMAIN)

    def _add_feature_layers(self, tokens: str, quarter: int) -> list[str]:
        """Return the [1, 1, width] layers that `extract_multilayer_features` takes after `quarter`, from 1 to 4."""
        patch_count = self._token_count - 1
        class_token, patches = self.add_split(self._add_layer_norm(tokens, "norm"), [1, patch_count], axis=1)
        mean_weights = np.full((1, patch_count), 1 / patch_count, np.float32)  # ReduceMean takes five times as long
        mean = self.add_node("MatMul", mean_weights, patches)
        if quarter == 4:
            return [class_token, mean, self.add_node("ReduceMax", patches, [1])]
        centered = self.add_node("Sub", patches, mean)
        variance = self.add_node("MatMul", mean_weights, self.add_node("Mul", centered, centered))
        return [mean, self.add_node("Sqrt", variance), *([class_token] if quarter == 3 else [])]
