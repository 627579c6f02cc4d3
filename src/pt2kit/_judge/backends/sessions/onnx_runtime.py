"""An .onnx on ONNX Runtime's CPU provider."""

import ctypes
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnxruntime

from pt2kit._judge.backends.interface import input_spec
from pt2kit._judge.backends.sessions import Feed, RuntimeSession, dense_array, fed_by_name
from pt2kit._runtime.arrays import Array, numpy_dtype

DTYPES = {"float": "float32", "double": "float64"}
CACHE = "pt2kit_cache"  # In the metadata: each cache input with its output, if they can be one.
PAST_LENGTH = "past_length"
_LEAST_ROOM = 16  # tokens
_BFLOAT16 = 16  # its number in ONNX


class OnnxSession(RuntimeSession):
    def __init__(self, path: Path, threads: int) -> None:
        onnxruntime.disable_telemetry_events()  # It may have been imported before we could say so.
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3  # Its warnings are about the graph, which no user wrote.
        # Spinning threads would take the cores from whatever runs in between.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.runtime = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._metadata = self.runtime.get_modelmeta().custom_metadata_map
        inputs, outputs = self.runtime.get_inputs(), self.runtime.get_outputs()
        self.inputs = {p.name: input_spec(p.name, _dtype(p.type), p.shape) for p in inputs}
        self.outputs = [port.name for port in outputs]
        self._has_bfloat16 = any("bfloat16" in port.type for port in (*inputs, *outputs))

    def __call__(self, feed: Feed) -> list[Any]:
        arrays = map(dense_array, fed_by_name(feed, list(self.inputs)))
        named = dict(zip(self.inputs, arrays, strict=True))
        if not self._has_bfloat16:
            return list(self.runtime.run(None, named))
        values = {name: _ort_value(array) for name, array in named.items()}
        return [_array(value) for value in self.runtime.run_with_ort_values(None, values)]

    def metadata(self, key: str) -> str:
        return str(self._metadata.get(key, ""))

    def steps(self) -> Callable[[Feed], list[Any]]:
        try:
            pairs = msgspec.json.decode(self.metadata(CACHE), type=dict[str, str])
        except msgspec.DecodeError:
            return self
        fits = pairs.keys() <= self.inputs.keys() and set(pairs.values()) <= set(self.outputs)
        return _CacheInPlace(self, pairs) if pairs and fits and not self._has_bfloat16 else self


class _CacheInPlace:
    """Keeps a decoder's cache in buffers that the runtime appends to, and returns views of them.

    A view stays right, since what it shows is never written again. Only the latest views can be
    appended to, so any other cache, such as that of a second beam, takes a plain call.
    """

    def __init__(self, session: OnnxSession, pairs: dict[str, str]) -> None:
        self._plain = session
        self._pairs = pairs
        self._other_inputs = [name for name in session.inputs if name not in pairs]
        self._other_outputs = [name for name in session.outputs if name not in pairs.values()]
        self._ids = next(
            (n for n in ("decoder_input_ids", "input_ids") if n in session.inputs), None
        )
        self._binding: Any = None
        self._buffers: list[Array] = []
        self._latest: list[Array] = []
        self._room = 0

    def __call__(self, feed: Feed) -> list[Any]:
        past = [feed[name] for name in self._pairs]
        length = past[0].shape[2]
        is_latest = bool(self._latest) and all(map(operator.is_, past, self._latest))
        if (length and not is_latest) or self._ids is None:
            return self._plain(feed)
        total = length + feed[self._ids].shape[1]
        if not is_latest or total > self._room:
            self._move(past, max(2 * total, _LEAST_ROOM))
        binding = self._binding
        given = {name: dense_array(feed[name]) for name in self._other_inputs}
        given[PAST_LENGTH] = np.array([length], np.int64)
        for name, array in given.items():
            binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
        for name in self._other_outputs:
            binding.bind_output(name)
        self._plain.runtime.run_with_iobinding(binding)
        values = binding.get_outputs_as_ortvaluevector()
        self._latest = [buffer[:, :, :total] for buffer in self._buffers]
        results = dict(zip(self._pairs.values(), self._latest, strict=True))
        for place, name in enumerate(self._other_outputs, len(self._pairs)):
            results[name] = values[place].numpy()
        return [results[name] for name in self._plain.outputs]

    def _move(self, past: list[Array], room: int) -> None:
        """To new buffers for so many tokens, each of which is both an input and an output."""
        self._binding, self._room = self._plain.runtime.io_binding(), room
        self._buffers = [
            np.pad(own, ((0, 0), (0, 0), (0, room - own.shape[2]), (0, 0))) for own in past
        ]
        for (name, output), buffer in zip(self._pairs.items(), self._buffers, strict=True):
            value = onnxruntime.OrtValue.ortvalue_from_numpy(buffer)
            self._binding.bind_ortvalue_input(name, value)
            self._binding.bind_ortvalue_output(output, value)


def _dtype(declared: str) -> str:
    name = declared.removeprefix("tensor(").removesuffix(")")
    return DTYPES.get(name, name)


def _ort_value(array: Array) -> Any:
    """Its Python interface knows no bfloat16, so that goes in and out as bits."""
    if array.dtype.name != "bfloat16":
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(np.uint16)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _BFLOAT16)


def _array(value: Any) -> Array:
    if value.element_type() != _BFLOAT16:
        return np.array(value.numpy())
    bits = bytearray(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
    return np.frombuffer(bits, numpy_dtype("bfloat16")).reshape(value.shape())
