"""An .onnx on ONNX Runtime's CPU provider."""

import ctypes
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime

from pt2kit._judge.backends.interface import input_spec
from pt2kit._judge.backends.sessions import Feed, Session, dense_array, fed_by_name
from pt2kit._runtime.arrays import Array

DTYPES = {"float": "float32", "double": "float64"}
_BFLOAT16 = 16  # its number in ONNX


class OnnxSession(Session):
    def __init__(self, path: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3  # Its warnings are about the graph, which no user wrote.
        # Spinning threads would take the cores from whatever runs in between.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._metadata = self._session.get_modelmeta().custom_metadata_map
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self.inputs = {p.name: input_spec(p.name, _dtype(p.type), p.shape) for p in inputs}
        self.outputs = [port.name for port in outputs]
        self._has_bfloat16 = any("bfloat16" in port.type for port in (*inputs, *outputs))

    def __call__(self, feed: Feed) -> list[Any]:
        arrays = map(dense_array, fed_by_name(feed, list(self.inputs)))
        named = dict(zip(self.inputs, arrays, strict=True))
        if not self._has_bfloat16:
            return list(self._session.run(None, named))
        values = {name: _ort_value(array) for name, array in named.items()}
        return [_array(value) for value in self._session.run_with_ort_values(None, values)]

    def metadata(self, key: str) -> str:
        return str(self._metadata.get(key, ""))


def _dtype(declared: str) -> str:
    name = declared.removeprefix("tensor(").removesuffix(")")
    return DTYPES.get(name, name)


def _ort_value(array: Array) -> Any:
    """Its Python interface knows no bfloat16, so that goes in and out as bits."""
    if array.dtype != ml_dtypes.bfloat16:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(np.uint16)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _BFLOAT16)


def _array(value: Any) -> Array:
    if value.element_type() != _BFLOAT16:
        return np.array(value.numpy())
    bits = bytearray(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
    return np.frombuffer(bits, ml_dtypes.bfloat16).reshape(value.shape())
