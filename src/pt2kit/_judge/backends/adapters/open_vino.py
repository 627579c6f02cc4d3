"""OpenVINO on the CPU. Its model is an .xml file, with the weights in a .bin beside it."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import openvino
import torch
from torch.export import ExportedProgram

from pt2kit._judge.backends.adapters import Feed, Names, Runnable, fed_by_name, to_array
from pt2kit._judge.backends.interface import Interface, input_spec, propagated
from pt2kit._judge.backends.telemetry import require_silent_openvino
from pt2kit._report.analysis.precision import Precision, precision_of

require_silent_openvino()

_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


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


def load(path: Path, device: str) -> Runnable:
    # By default it computes in bfloat16 or float16 wherever the processor can.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = openvino.Core().compile_model(path, "CPU", settings)
    names = [min(port.get_names(), default="") for port in model.inputs]

    def run(feed: Feed) -> Any:
        results = model([_input(value) for value in fed_by_name(feed, names)])
        return [_output(results[port], port) for port in model.outputs]

    return run


def interface(path: Path) -> Interface:
    model = openvino.Core().read_model(path)
    inputs = {}
    for position, port in enumerate(model.inputs):
        name = min(port.get_names(), default=str(position))
        sizes = [size.get_length() if size.is_static else None for size in port.partial_shape]
        inputs[name] = input_spec(name, _dtype(port.get_element_type()), sizes)
    found = propagated(map(_node, model.get_ordered_ops()))
    outputs = {
        min(port.get_names(), default=str(position)): found[port.get_node().get_name()]
        for position, port in enumerate(model.outputs)
    }
    return Interface(inputs=inputs, outputs=outputs, is_named=True)


def _node(node: Any) -> tuple[list[str], list[str], Precision]:
    """It holds quantised weights as narrow integers, which a `Convert` widens."""
    kind, dtype = node.get_type_name(), _dtype(node.get_output_element_type(0))
    is_packed = kind == "Constant" and dtype in ("int8", "uint8", "int4", "uint4", "nf4")
    is_quantized = kind == "FakeQuantize" or (is_packed and len(node.get_output_shape(0)) > 1)
    reads = [] if kind == "ShapeOf" else [v.get_node().get_name() for v in node.input_values()]
    return reads, [node.get_name()], precision_of(dtype) | Precision(quantizers=int(is_quantized))


def _dtype(element_type: Any) -> str:
    """Torch's name for one such as `f32`."""
    name = str(element_type.get_type_name())
    kind = name.rstrip("0123456789")
    return "bool" if name == "boolean" else _KINDS.get(kind, kind) + name.removeprefix(kind)


def _input(value: object) -> object:
    """OpenVINO passes bfloat16 as the bits of a float16 array."""
    array = to_array(value)
    if array.dtype != ml_dtypes.bfloat16:
        return array
    return openvino.Tensor(array.view(np.float16), array.shape, openvino.Type.bf16)


def _output(array: Any, port: Any) -> object:
    return (
        array.view(ml_dtypes.bfloat16) if port.get_element_type() == openvino.Type.bf16 else array
    )
