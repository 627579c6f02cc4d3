"""OpenVINO on the CPU. Its model is an .xml file, with the weights in a .bin beside it."""

from pathlib import Path
from typing import Any

import openvino
import torch
from torch.export import ExportedProgram

from pt2kit._judge.backends.adapters import Leftovers, Names, Runnable
from pt2kit._judge.backends.adapters.open_vino_integers import add_integer_weights, integer_kernels
from pt2kit._judge.backends.interface import Interface, propagated
from pt2kit._judge.backends.sessions.open_vino import (
    OpenVinoSession,
    core,
    dtype_name,
    input_specs,
    named,
)
from pt2kit._judge.backends.telemetry import require_silent_openvino
from pt2kit._report.analysis.precision import Precision, precision_of

require_silent_openvino()


def convert(exported: ExportedProgram, names: Names, path: Path) -> Leftovers:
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
    add_integer_weights(model, names.layers)
    for node in model.get_ops():
        for value in node.outputs() if node.get_type_name() not in ("Parameter", "Result") else ():
            if value.get_names() & {*names.inputs, *names.outputs}:
                value.get_tensor().set_names(set())  # A port is found by its name.
    for port, name in zip(model.outputs, names.outputs, strict=False):
        if not set(names.inputs) & port.get_names():  # It may be an input, handed back.
            port.get_tensor().set_names({name})
    for key, text in names.metadata.items():
        model.set_rt_info(text, key)
    openvino.save_model(model, path, compress_to_fp16=False)
    return Leftovers(integer_layers=integer_kernels(model, names.layers))


def load(path: Path, device: str) -> Runnable:
    return OpenVinoSession(path, torch.get_num_threads())


def interface(path: Path) -> Interface:
    model = core().read_model(path)
    found = propagated(map(_node, model.get_ordered_ops()))
    outputs = {name: found[port.get_node().get_name()] for name, port in named(model.outputs)}
    return Interface(inputs=input_specs(model), outputs=outputs, is_named=True)


def _node(node: Any) -> tuple[list[str], list[str], Precision]:
    """It holds quantised weights as narrow integers, which a `Convert` widens."""
    kind, dtype = node.get_type_name(), dtype_name(node.get_output_element_type(0))
    is_packed = kind == "Constant" and dtype in ("int8", "uint8", "int4", "uint4", "nf4")
    is_quantized = kind == "FakeQuantize" or (is_packed and len(node.get_output_shape(0)) > 1)
    reads = [] if kind == "ShapeOf" else [v.get_node().get_name() for v in node.input_values()]
    return reads, [node.get_name()], precision_of(dtype) | Precision(quantizers=int(is_quantized))
