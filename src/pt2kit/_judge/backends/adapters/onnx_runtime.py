"""ONNX by torch's own exporter, run on ONNX Runtime's CPU provider."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx_ir.passes.common import NameFixPass
from torch.export import ExportedProgram

from pt2kit._judge.backends.adapters import Leftovers, Names, Runnable
from pt2kit._judge.backends.adapters.onnx_fusions import allow_cache_in_place, fuse
from pt2kit._judge.backends.adapters.onnx_integers import add_integer_weights, fused_convolutions
from pt2kit._judge.backends.interface import Interface, input_spec, propagated
from pt2kit._judge.backends.sessions.onnx_runtime import CACHE, DTYPES, OnnxSession
from pt2kit._report.analysis.precision import Precision, precision_of

_QUANTIZED = re.compile(r"uantize|Integer|QLinear|NBits|^Q[A-Z]")


@torch.no_grad()  # With a mask that wants a gradient, attention is traced in two layouts.
def convert(exported: ExportedProgram, names: Names, path: Path) -> Leftovers:
    fuse(exported)
    program = torch.onnx.export(
        exported,
        dynamo=True,
        verbose=False,
        input_names=names.inputs,
        output_names=names.outputs,
    )
    assert program is not None
    if cache := allow_cache_in_place(program.model.graph):
        program.model.metadata_props[CACHE] = json.dumps(dict(cache))
    products = add_integer_weights(program.model, names.layers)
    NameFixPass()(program.model)  # An output may have been given the name of another value.
    program.model.metadata_props.update(names.metadata)
    program.save(path)  # Past protobuf's limit of 2 GB, the weights go to a file beside it.
    return Leftovers(integer_layers=frozenset(products | fused_convolutions(path, names.layers)))


def load(path: Path, device: str) -> Runnable:
    return OnnxSession(path, torch.get_num_threads())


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
    return DTYPES.get(name, name)
