"""Tracing trained models with torch.export, and serializing them as .pt2 or ONNX."""

import io
import json
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ds3l_fast.core.device import configure_cuda_math
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.core.torch_compat import is_device_assertion
from ds3l_fast.models.classifier import OpenSetClassifier
from ds3l_fast.models.onnx_export import convert_to_onnx
from ds3l_fast.solvers.closed_form.fitting import fit
from ds3l_fast.solvers.closed_form.model import predict_with_embeddings
from ds3l_fast.standalone.errors import Ds3lError, InputError, summarize_error
from ds3l_fast.standalone.predictions import ModelOutput

OUTPUT_NAMES = ["probabilities", "seen_score", "unseen", "confidence"]
MAX_ONNX_BYTES = 2**31 - 2**24  # protobuf's limit, less a margin for the graph


class _ClassifierWithConfidence(nn.Module):
    """Returns all of OUTPUT_NAMES, where `OpenSetClassifier.forward` returns the first three."""

    def __init__(self, model: OpenSetClassifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        probabilities, seen_score, confidence = self.model.predict(images)
        return probabilities, seen_score, seen_score < 0, confidence


class _StatelessClosedFormClassifier(nn.Module):
    def forward(self, features: Tensor, tensors: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return predict_with_embeddings(tensors, features)


def serialize_as_pt2(model: OpenSetClassifier, include_confidence: bool) -> bytes:
    """Return `model` as a torch.export archive. `include_confidence` adds `confidence` as a fourth output."""
    program = _trace_module(_ClassifierWithConfidence(model).eval() if include_confidence else model, model.shape)
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=_build_metadata(model))
    return buffer.getvalue()


def serialize_as_onnx(model: OpenSetClassifier, include_confidence: bool, extra_metadata: dict[str, str]) -> bytes:
    """Return `model` as an ONNX model whose properties include `extra_metadata`.

    If `include_confidence` is false, that tensor remains in the graph for `open_session_with_confidence`.

    Raises:
        InputError: The tensors of `model` exceed MAX_ONNX_BYTES.
    """
    metadata = _build_metadata(model) | extra_metadata
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) + sum(map(len, metadata.values()))
    if size > MAX_ONNX_BYTES:
        raise InputError(
            f"This model takes {size / 1e9:.1f} GB, and an ONNX file holds at most {MAX_ONNX_BYTES / 1e9:.1f} GB. "
            "Export it as a .pt2 file, or train with a smaller --model."
        )
    program = _trace_module(_ClassifierWithConfidence(model).eval(), model.shape)
    return convert_to_onnx(program, ["images"], OUTPUT_NAMES, metadata, None if include_confidence else 3)


def convert_classifier(feature_shape: Sequence[int]) -> bytes:
    """Return the ONNX model for `OnnxClassifier`, for features of `feature_shape` [layers, width].

    It is traced on the solution for a synthetic dataset, and all dimensions of the solution's tensors are dynamic.
    """
    features = torch.randn(48, *feature_shape, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(len(features))
    tensors = fit(features, torch.where(rows < 9, rows % 3, UNLABELED), 3).model.to_tensors()
    dynamic_shapes = None, {name: [torch.export.Dim.AUTO] * tensor.ndim for name, tensor in tensors.items()}
    with configure_cuda_math():  # as in `_trace_module`
        program = torch.export.export(
            _StatelessClosedFormClassifier(), (features[:1], tensors), dynamic_shapes=dynamic_shapes, strict=False
        )
    return convert_to_onnx(program, ["features", *tensors], ModelOutput._fields, {})


def _build_metadata(model: OpenSetClassifier) -> dict[str, str]:
    metadata = {
        "classes": model.classes,
        "input_shape": model.shape,
        "white_levels": model.white_levels,
        "decode_options": model.decode_options,
    }
    return {name: json.dumps(value) for name, value in metadata.items()}


def _trace_module(module: nn.Module, input_shape: Sequence[int]) -> torch.export.ExportedProgram:
    """Trace `module` with a dynamic batch size."""
    example_inputs, dynamic_shapes = (torch.zeros(3, *input_shape),), ({0: torch.export.Dim.DYNAMIC},)
    try:
        with configure_cuda_math():  # torch.export rejects some TF32 flags that the caller may have set
            program = torch.export.export(module, example_inputs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:  # a custom module can raise anything
        raise Ds3lError(f"torch.export cannot trace this model: {summarize_error(error)}") from error
    _strip_machine_details(program)
    return program


def _strip_machine_details(program: torch.export.ExportedProgram) -> None:
    """Remove stack traces, which contain local paths, and the assertions that every tensor is on the CPU."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in list(module.graph.nodes):
                node.meta.pop("stack_trace", None)
                if is_device_assertion(node):
                    module.graph.erase_node(node)
            module.recompile()
