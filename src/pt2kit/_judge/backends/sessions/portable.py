"""A .pte on ExecuTorch, with any delegate. Its metadata are methods that return a string."""

import importlib
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

from pt2kit._ir.spec import Spec, contiguous_strides
from pt2kit._judge.backends.sessions import Feed, RuntimeSession, fed_by_position
from pt2kit._notices import quiet_logs
from pt2kit._runtime.arrays import to_array
from pt2kit._runtime.artefact import SIGNATURE
from pt2kit._runtime.tensors import from_numpy
from pt2kit._torch.provenance import our_imports

QUANTIZED_OPERATORS = b"quantized_decomposed::"
_FLOATS = {5: "float16", 6: "float32", 7: "float64", 15: "bfloat16"}  # by torch's own numbers


class ExecuTorchSession(RuntimeSession):
    def __init__(self, path: Path, threads: int) -> None:
        _start_threads()
        data = path.read_bytes()
        if QUANTIZED_OPERATORS in data:
            import_quantized_kernels()
        self._program = Runtime.get().load_program(data)
        self._method = self._program.load_method(_main_method(self._program))
        self.inputs = declared_inputs(self._program)
        self.outputs = [f"output_{n}" for n in range(self._method.metadata.num_outputs())]
        # The runtime reads any input as laid out like the example, which for ours is contiguous.
        self._is_ours = SIGNATURE in self._program.method_names

    def __call__(self, feed: Feed) -> list[Any]:
        count, values = len(self.inputs), []
        for value in fed_by_position(feed, count, f"{count} input(s)"):
            if isinstance(value, np.ndarray | np.generic):
                value = from_numpy(value) if self._is_ours else _in_its_layout(value)
            if isinstance(value, torch.Tensor) and not value.numel():
                # Any strides suit an empty tensor, but the runtime aborts on most.
                value = value.as_strided(value.shape, contiguous_strides(tuple(value.shape)))
            values.append(value)
        results = self._method.execute(values)
        return [to_array(own) if isinstance(own, torch.Tensor) else own for own in results]

    def metadata(self, key: str) -> str:
        if key not in self._program.method_names:
            return ""
        return "".join(map(str, self._program.load_method(key).execute([])))


def import_quantized_kernels() -> None:
    """Registers the portable kernels for quantised tensors, which takes seconds."""
    with quiet_logs(), our_imports():
        importlib.import_module("executorch.kernels.quantized")


@cache
def _start_threads() -> None:
    """Its thread pool prints what it finds out about the processor, straight to standard error."""
    errors, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        portable_lib._threadpool_get_thread_count()
    finally:
        os.dup2(errors, 2)
        os.close(errors)
        os.close(nowhere)


def _in_its_layout(array: Any) -> Any:
    order = np.argsort([-stride for stride in array.strides], kind="stable")
    return from_numpy(array.transpose(order)).permute(np.argsort(order).tolist())


def _main_method(program: Any) -> str:
    names = program.method_names
    return str(next(iter(names))) if len(names) == 1 else "forward"


def declared_inputs(program: Any) -> dict[str, Spec]:
    """By position, with the dtypes of the floats. `example` has the largest sizes that it takes."""
    method, inputs = program.metadata(_main_method(program)), {}
    for position in range(method.num_inputs()):
        try:
            tensor = method.input_tensor_meta(position)
            spec = Spec(dtype=_FLOATS.get(tensor.dtype(), ""), example=tuple(tensor.sizes()))
        except RuntimeError:  # It is a number, and no tensor.
            spec = Spec()
        inputs[str(position)] = spec
    return inputs
