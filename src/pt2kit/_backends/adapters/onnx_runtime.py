"""ONNX by torch's own exporter, run on ONNX Runtime's CPU provider."""

from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch.export import ExportedProgram

from pt2kit._backends.adapters import Feed, Names, Runnable, fed_by_name
from pt2kit._backends.adapters.arrays import to_array


def convert(exported: ExportedProgram, names: Names, path: Path) -> None:
    program = torch.onnx.export(
        exported,
        dynamo=True,
        verbose=False,
        input_names=names.inputs,
        output_names=names.outputs,
    )
    assert program is not None
    program.save(path)  # Past protobuf's limit of 2 GB, the weights go to a file beside it.


def load(path: Path) -> Runnable:
    session = onnxruntime.InferenceSession(path, _options(), ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]

    def run(feed: Feed) -> Any:
        arrays = map(to_array, fed_by_name(feed, names))
        return session.run(None, dict(zip(names, arrays, strict=True)))

    return run


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Spinning threads would take the cores from the reference, which runs in between.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
