"""ONNX Runtime sessions for in-memory graphs."""

import tempfile
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from peakbox.engine.session import create_session_options, open_session
from peakbox.system.cores import count_usable_cores


def create_model_session(model: ir.Model) -> ort.InferenceSession:
    options = create_session_options(count_usable_cores())
    # Export does other work between runs, and spinning threads would occupy the cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A session created from bytes would keep them in addition to its copy of the weights.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        ir.save(model, path)
        return open_session(path, options)
