"""OpenVINO's .xml, with its weights in a .bin beside it, on the CPU."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from pt2kit._ir.spec import Spec
from pt2kit._judge.backends.interface import input_spec
from pt2kit._judge.backends.sessions import Feed, RuntimeSession, dense_array, fed_by_name
from pt2kit._runtime.arrays import numpy_dtype

_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


@cache
def core() -> openvino.Core:
    """The only one that we make.

    Each gives the thread a new stack for signal handlers, and puts the former one back when it is
    freed. If two are freed out of order, the next signal lands on freed memory and kills Python.
    """
    return openvino.Core()


class OpenVinoSession(RuntimeSession):
    def __init__(self, path: Path, threads: int) -> None:
        self._model = core().read_model(path)
        # By default it computes in bfloat16 or float16 wherever the processor can.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        self._compiled = core().compile_model(self._model, "CPU", settings)
        self.inputs = input_specs(self._model)
        self.outputs = [name for name, _ in named(self._model.outputs)]

    def __call__(self, feed: Feed) -> list[Any]:
        results = self._compiled([_input(value) for value in fed_by_name(feed, list(self.inputs))])
        return [_output(results[port], port) for port in self._compiled.outputs]

    def metadata(self, key: str) -> str:
        return str(self._model.get_rt_info(key).astype(str)) if self._model.has_rt_info(key) else ""


def named(ports: Iterable[Any]) -> list[tuple[str, Any]]:
    return [(min(port.get_names(), default=str(n)), port) for n, port in enumerate(ports)]


def input_specs(model: Any) -> dict[str, Spec]:
    specs = {}
    for name, port in named(model.inputs):
        sizes = [size.get_length() if size.is_static else None for size in port.partial_shape]
        specs[name] = input_spec(name, dtype_name(port.get_element_type()), sizes)
    return specs


def dtype_name(element_type: Any) -> str:
    """Torch's name for one such as `f32`."""
    name = str(element_type.get_type_name())
    kind = name.rstrip("0123456789")
    return "bool" if name == "boolean" else _KINDS.get(kind, kind) + name.removeprefix(kind)


def _input(value: object) -> object:
    """OpenVINO passes bfloat16 as the bits of a float16 array."""
    array = dense_array(value)
    if array.dtype.name != "bfloat16":
        return array
    return openvino.Tensor(array.view(np.float16), array.shape, openvino.Type.bf16)


def _output(array: Any, port: Any) -> object:
    is_bits = port.get_element_type() == openvino.Type.bf16
    return array.view(numpy_dtype("bfloat16")) if is_bits else array
