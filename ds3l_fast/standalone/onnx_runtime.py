"""Creates ONNX Runtime sessions. Import this module before `onnxruntime`, because it disables telemetry."""

import os
from pathlib import Path

from ds3l_fast.standalone.resource_limits import get_cpu_limit

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this on import

from onnxruntime import InferenceSession, SessionOptions  # noqa: E402

LOG_SEVERITY_ERROR = 3
# A serialized ModelProto{graph{output{name: "confidence"}}}. Protobuf merges concatenated messages, so appending it to
# a model adds that output without the onnx package.
CONFIDENCE_OUTPUT = b"\x3a\x0e\x62\x0c\x0a\x0aconfidence"


def open_session(graph: str | Path | bytes, threads: int = 0) -> InferenceSession:
    """Open the ONNX model `graph`, a path or serialized bytes, on the CPU.

    `threads=0` uses all allowed cores. For throughput, use `threads=1` and call the session from one thread per core.
    """
    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or get_cpu_limit() or 0, LOG_SEVERITY_ERROR
    return InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def open_session_with_confidence(model_path: str | Path) -> InferenceSession:
    """Open the three-output ONNX export at `model_path` with its internal `confidence` tensor as a fourth output."""
    return open_session(Path(model_path).read_bytes() + CONFIDENCE_OUTPUT)
