"""ExecuTorch with its portable kernels."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from flatbuffers import Table, encode, packer
from torch.export import ExportedProgram

from pt2kit._judge.backends.adapters import Leftovers, Names, Runnable
from pt2kit._judge.backends.interface import Interface
from pt2kit._judge.backends.sessions.portable import (
    QUANTIZED_OPERATORS,
    ExecuTorchSession,
    declared_inputs,
    import_quantized_kernels,
)
from pt2kit._report.analysis.precision import Precision, joined, precision_of
from pt2kit._runtime.artefact import SIGNATURE

import_quantized_kernels()

_XNNPACK_FLOATS = {2: "float16", 14: "bfloat16"}
_XNNPACK_HEADER = re.compile(rb"\0\0\0\0XH00")


def convert(exported: ExportedProgram, names: Names, path: Path) -> Leftovers:
    with whole_ranges():
        write(to_edge_transform_and_lower(exported, constant_methods=names.metadata), path)
    return Leftovers()  # Its kernels dequantise a weight, and compute in float.


@contextmanager
def whole_ranges() -> Iterator[None]:
    """Picking a convolution's kernel asks if the batch is under 16, which would then bound it."""
    with torch.backends.mkldnn.flags(enabled=False), torch.backends.nnpack.flags(enabled=False):
        yield


def write(edge: Any, path: Path) -> None:
    # Without this pass, a buffer that the program writes to starts out as garbage.
    signature = edge.exported_program().graph_signature
    written = set(signature.buffers_to_mutate.values())
    inputs = [name for name, buffer in signature.inputs_to_buffers.items() if buffer in written]
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(inputs)])
    with path.open("wb") as file:
        edge.to_executorch(config).write_to_file(file)


def load(path: Path, device: str) -> Runnable:
    return ExecuTorchSession(path, torch.get_num_threads())


def interface(path: Path) -> Interface:
    """The file keeps no dead value, so all that it holds counts for every output."""
    data = path.read_bytes()
    program = Runtime.get().load_program(data)
    inputs, is_ours = declared_inputs(program), SIGNATURE in program.method_names
    found = [precision_of(spec.dtype) for spec in inputs.values()]
    found += [Precision(quantizers=int(QUANTIZED_OPERATORS in data)), *_delegated(data)]
    return Interface(inputs=inputs, outputs={"": joined(found)}, is_ours=is_ours)


def _delegated(data: bytes) -> Iterator[Precision]:
    """That of each value in the XNNPACK delegates, which ExecuTorch has no function to read."""
    for header in _XNNPACK_HEADER.finditer(data):
        start = header.start() + encode.Get(packer.uint32, data, header.end() + 2)
        if data[start + 4 : start + 7] != b"XN0":
            continue  # Some weights happen to look like a header.
        graph = Table(data, start + encode.Get(packer.uoffset, data, start))
        values = graph.Offset(8)  # A table's fields are at 4, 6, 8 and so on.
        for number in range(graph.VectorLen(values) if values else 0):
            value = Table(data, graph.Indirect(graph.Vector(values) + 4 * number))
            if data[value.Pos + value.Offset(4)] == 2:
                yield Precision(quantizers=1)
                continue
            tensor = Table(data, value.Indirect(value.Pos + value.Offset(6)))
            code = data[tensor.Pos + tensor.Offset(4)] if tensor.Offset(4) else 0
            yield precision_of(_XNNPACK_FLOATS.get(code, ""))
