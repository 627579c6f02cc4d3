"""Records one eager run, for a trace or another run to be held against."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from pt2kit._export.eager.values import fingerprint, is_dense, keep
from pt2kit._export.eager.walker import SeenCall, SeenStep, StepKey, Walker
from pt2kit._runtime.bridge.frames import Place, frames_of
from pt2kit._torch.containers import Args, Kwargs, flatten

_SMALL = 1 << 16  # elements
_TO_PYTHON = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
_FIRST_OPERAND_ONLY = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class Recorder(Walker):
    """`failure` is the deepest place at which the run raised, if it did.

    `from_data` has the tensors that the inputs' values flowed into, and `data_reads` the places at
    which Python read one.
    """

    def __init__(self, model: torch.nn.Module, origin: Place) -> None:
        super().__init__(model, origin)
        self.failure: Place | None = None
        self.from_data = WeakIdKeyDictionary()
        self.data_reads: dict[Place, None] = {}
        self._error: BaseException | None = None
        self._known = WeakIdKeyDictionary()
        self._made([*model.parameters(), *model.buffers()])

    def module_call(
        self, call: SeenCall, run: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        with self.aside():
            call.inputs = keep((args, kwargs))
            if call.parent is None:
                self._made((args, kwargs), is_data=True)
        try:
            output = run(*args, **kwargs)
        except Exception as error:
            if error is not self._error:
                self._error, self.failure = error, self.here(frames_of(error))
            raise
        with self.aside():
            call.output = keep(output)
        return output

    def operator(
        self,
        step: SeenStep,
        key: StepKey,
        function: Callable[..., object],
        args: Any,
        kwargs: Kwargs,
    ) -> Any:
        operands = flatten((args, kwargs))[0]
        outside = [_content(v) for v in operands if self._is_from_outside(v)]
        step.has_generator = any(isinstance(v, torch.Generator) for v in operands)
        step.given = (fingerprint((args, kwargs), 5), outside)
        is_idle = step.name == ".data =" and _is_equal(*args)
        step.failed = True
        result = function(*args, **kwargs)
        step.failed = False
        if step.name == "data_ptr":  # The address will be stale, so keep the memory behind it.
            step.result = keep(StorageCopy(args[0]))
        else:
            step.result = keep(is_idle if step.name == ".data =" else result)
        is_data = any(is_dense(v) and v in self.from_data for v in _read(step.name, operands))
        if is_data and step.name in _TO_PYTHON:
            self.data_reads[step.place] = None
        self._made(result, is_data=is_data)
        return result

    def _made(self, value: object, *, is_data: bool = False) -> None:
        for leaf in filter(is_dense, flatten(value)[0]):
            self._known[leaf] = True
            if is_data:
                self.from_data[leaf] = True

    def _is_from_outside(self, value: object) -> bool:
        return is_dense(value) and value not in self._known


class StorageCopy:
    """A copy of a tensor's storage, for foreign code to work on."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = copy.deepcopy(tensor.detach())
        self.address = self._tensor.data_ptr()


def _read(name: str, operands: list[object]) -> list[object]:
    """The operands whose values a function reads, and not just their shape or dtype."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    return operands[:1] if name in _FIRST_OPERAND_ONLY else operands


def _content(tensor: torch.Tensor) -> object:
    if tensor.is_meta:
        return None
    return fingerprint(tensor.detach().flatten()[:_SMALL].cpu().to(torch.complex128).numpy())


def _is_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
