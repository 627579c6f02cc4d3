"""ONNX by torch's own exporter, run on ONNX Runtime's CPU provider."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch.export import ExportedProgram

from pt2kit._judge.backends.adapters import Feed, Names, Runnable, fed_by_name, to_array
from pt2kit._judge.backends.interface import Interface, input_spec, propagated
from pt2kit._report.analysis.precision import Precision, precision_of

_DTYPES = {"float": "float32", "double": "float64"}
_QUANTIZED = re.compile(r"uantize|Integer|QLinear|NBits|^Q[A-Z]")


def convert(exported: ExportedProgram, names: Names, path: Path) -> None:
    # Under autograd, the exporter traces each branch again, and fails on sizes that come from data.
    with torch.no_grad():
        program = torch.onnx.export(
            exported,
            dynamo=True,
            verbose=False,
            input_names=names.inputs,
            output_names=names.outputs,
        )
    assert program is not None
    program.save(path)  # Past protobuf's limit of 2 GB, the weights go to a file beside it.


def load(path: Path, device: str) -> Runnable:
    session = onnxruntime.InferenceSession(path, _options(), ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]

    def run(feed: Feed) -> Any:
        arrays = map(to_array, fed_by_name(feed, names))
        return session.run(None, dict(zip(names, arrays, strict=True)))

    return run


def interface(path: Path) -> Interface:
    graph = onnx.load(path, load_external_data=False).graph
    weights = {weight.name for weight in graph.initializer}
    inputs = {}
    for port in (port for port in graph.input if port.name not in weights):
        kind = port.type.tensor_type
        sizes = [d.dim_value if d.HasField("dim_value") else d.dim_param for d in kind.shape.dim]
        inputs[port.name] = input_spec(port.name, _dtype(kind.elem_type), sizes)
    given = [((), [name], precision_of(spec.dtype)) for name, spec in inputs.items()]
    found = propagated([*given, *_nodes(graph)])
    outputs = {port.name: found.get(port.name, Precision()) for port in graph.output}
    return Interface(inputs=inputs, outputs=outputs, is_named=True)


def _nodes(graph: Any) -> Iterator[tuple[list[str], list[str], Precision]]:
    """The weights and nodes, also of subgraphs, as `propagated` takes them."""
    for weight in graph.initializer:
        yield [], [weight.name], precision_of(_dtype(weight.data_type))
    for node in graph.node:
        reads = [] if node.op_type in ("Shape", "Size") else list(node.input)
        own = Precision(quantizers=int(bool(_QUANTIZED.search(node.op_type))))
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g)
                reads += [port.name for port in attribute.g.output]
            elif attribute.HasField("t"):
                own |= precision_of(_dtype(attribute.t.data_type))
            elif node.op_type == "Cast" and attribute.name == "to":
                own |= precision_of(_dtype(attribute.i))
        yield reads, list(node.output), own


def _dtype(number: int) -> str:
    name = str(onnx.TensorProto.DataType.Name(number)).lower()
    return _DTYPES.get(name, name)


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Spinning threads would take the cores from the reference, which runs in between.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
