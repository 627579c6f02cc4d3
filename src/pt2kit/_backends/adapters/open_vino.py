"""OpenVINO on the CPU. Its model is an .xml file, with the weights in a .bin beside it."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import openvino
import torch
from torch.export import ExportedProgram

from pt2kit._backends.adapters import Feed, Names, Runnable, fed_by_name
from pt2kit._backends.adapters.arrays import to_array
from pt2kit._backends.reporting import require_silent_openvino

require_silent_openvino()


def convert(exported: ExportedProgram, names: Names, path: Path) -> None:
    model = openvino.convert_model(exported)
    # OpenVINO drops the inputs that nothing reads, and makes the others' sizes dynamic.
    given = exported.graph_signature.user_inputs
    own_names = dict(zip(given, names.inputs, strict=True))
    values = {node.name: node.meta["val"] for node in exported.graph.nodes if node.name in given}
    shapes = {}
    for port in model.inputs:
        name = next(name for name in given if name in port.get_names())
        port.get_tensor().set_names({own_names[name]})
        sizes = getattr(values[name], "shape", ())
        shapes[port] = openvino.PartialShape([n if isinstance(n, int) else -1 for n in sizes])
    model.reshape(shapes)
    for port, name in zip(model.outputs, names.outputs, strict=False):
        if not set(names.inputs) & port.get_names():  # It may be an input, handed back.
            port.get_tensor().set_names({name})
    openvino.save_model(model, path, compress_to_fp16=False)


def load(path: Path) -> Runnable:
    # By default it computes in bfloat16 or float16 wherever the processor can.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = openvino.Core().compile_model(path, "CPU", settings)
    names = [min(port.get_names(), default="") for port in model.inputs]

    def run(feed: Feed) -> Any:
        results = model([_input(value) for value in fed_by_name(feed, names)])
        return [_output(results[port], port) for port in model.outputs]

    return run


def _input(value: Any) -> Any:
    """OpenVINO passes bfloat16 as the bits of a float16 array."""
    array = to_array(value)
    if array.dtype != ml_dtypes.bfloat16:
        return array
    return openvino.Tensor(array.view(np.float16), array.shape, openvino.Type.bf16)


def _output(array: Any, port: Any) -> Any:
    return (
        array.view(ml_dtypes.bfloat16) if port.get_element_type() == openvino.Type.bf16 else array
    )
