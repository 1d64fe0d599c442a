"""Builds an ONNX model from NumPy arrays, one operator at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

IR_VERSION = 9
RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's fused operators
OPSET_VERSIONS = {"": 20, RUNTIME_DOMAIN: 1}
Operand = str | np.ndarray | Sequence[int]  # a tensor's name, or a constant. "" omits an optional input


class GraphBuilder:
    """A model with one uint8 input, `input_name` of `input_shape`, and one float32 output."""

    def __init__(self, input_name: str, input_shape: Sequence[int]) -> None:
        opsets = [helper.make_opsetid(domain, version) for domain, version in OPSET_VERSIONS.items()]
        self._model = ModelProto(ir_version=IR_VERSION, opset_import=opsets)
        self._graph = self._model.graph  # it is filled in place, because `helper.make_model` would copy the weights
        self._graph.name = "main"
        self._graph.input.append(helper.make_tensor_value_info(input_name, TensorProto.UINT8, input_shape))

    def add_node(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Append `operator`, and return the name of its output. `attributes` may include its `domain`."""
        return self._append_node(operator, operands, 1, attributes)[0]

    def add_split(self, tensor: str, sizes: Sequence[int], axis: int) -> list[str]:
        """Return the names of the parts of `tensor` that have `sizes` along `axis`."""
        return self._append_node("Split", (tensor, sizes), len(sizes), {"axis": axis})

    def serialize_model(self, output: str) -> bytes:
        """Return the model whose output is the tensor `output`."""
        self._graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, None))
        return self._model.SerializeToString()

    def _append_node(
        self, operator: str, operands: Sequence[Operand], output_count: int, attributes: dict[str, Any]
    ) -> list[str]:
        name = f"{operator}_{len(self._graph.node)}"
        inputs = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        outputs = [f"{name}_{index}" for index in range(output_count)]
        self._graph.node.append(helper.make_node(operator, inputs, outputs, name, **attributes))
        return outputs

    def _add_constant(self, value: np.ndarray | Sequence[int]) -> str:
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        name, data_type = f"constant_{len(self._graph.initializer)}", helper.np_dtype_to_tensor_dtype(array.dtype)
        self._graph.initializer.add(name=name, data_type=data_type, dims=array.shape, raw_data=array.tobytes())
        return name
