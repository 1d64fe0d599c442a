"""Conversion of torch programs to ONNX."""

import logging
import warnings
from collections.abc import Mapping, Sequence

import torch


def convert_to_onnx(
    program: torch.export.ExportedProgram,
    input_names: Sequence[str],
    output_names: Sequence[str],
    metadata: Mapping[str, str],
    output_count: int | None = None,
) -> bytes:
    """Return `program` as a serialized ONNX model with the properties `metadata`.

    If `output_count` is set, only that many of `output_names` are graph outputs. The rest remain named tensors.
    """
    from onnxscript import optimizer  # slow to import

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        onnx_program = torch.onnx.export(
            program, input_names=input_names, output_names=output_names, verbose=False, optimize=False
        )
    assert onnx_program is not None
    # Only fold constants: the full optimizer rewrites `x + 1e-14` to `x`, which gives OOD images a score of NaN.
    optimizer.fold_constants(onnx_program.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(onnx_program.model)
    while output_count is not None and len(onnx_program.model.graph.outputs) > output_count:
        onnx_program.model.graph.outputs.pop()
    onnx_program.model.metadata_props.update(metadata)
    return onnx_program.model_proto.SerializeToString()
