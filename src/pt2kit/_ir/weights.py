"""Tensors that a program holds, and the bytes behind them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from enum import Enum
from functools import lru_cache
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from pt2kit._errors import InputError, RunError, listing
from pt2kit._ir.spec import ITEM_SIZES, Spec

if TYPE_CHECKING:
    import numpy as np
    import torch


class Role(str, Enum):
    """What an input or output of the graph is."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"
    CUSTOM_OBJECT = "custom_object"
    TOKEN = "token"
    USER_INPUT = "user_input"
    USER_OUTPUT = "user_output"
    LOSS = "loss"
    PARAMETER_MUTATION = "parameter_mutation"
    BUFFER_MUTATION = "buffer_mutation"
    USER_INPUT_MUTATION = "user_input_mutation"
    GRADIENT_TO_PARAMETER = "gradient_to_parameter"
    GRADIENT_TO_USER_INPUT = "gradient_to_user_input"

    def __str__(self) -> str:
        return self.value


WEIGHT_ROLES = (Role.PARAMETER, Role.BUFFER, Role.CONSTANT, Role.CUSTOM_OBJECT)
RESULT_ROLES = (Role.USER_OUTPUT, Role.LOSS)
GRADIENT_ROLES = (Role.GRADIENT_TO_PARAMETER, Role.GRADIENT_TO_USER_INPUT)
MUTATION_ROLES = (Role.PARAMETER_MUTATION, Role.BUFFER_MUTATION, Role.USER_INPUT_MUTATION)


class Storage(Protocol):
    """A block of bytes, in a file or in a live tensor. Equal storages are the same memory."""

    @property
    def nbytes(self) -> int: ...

    def __hash__(self) -> int: ...

    def view(self) -> memoryview:
        """The bytes, without a copy where that is possible. They must not be written to."""


class BytesStorage:
    """Bytes in this process."""

    __slots__ = ("_data", "nbytes")

    def __init__(self, data: bytes | bytearray | memoryview = b"") -> None:
        self._data = memoryview(data)
        self.nbytes = self._data.nbytes

    def view(self) -> memoryview:
        return self._data

    def __reduce__(self) -> tuple[type[BytesStorage], tuple[bytes]]:
        return BytesStorage, (bytes(self._data),)


class Pickled(Struct, frozen=True):
    """An object that only real unpickling can rebuild: the whole of `storage`, or its `key`."""

    class_name: str
    storage: Storage
    format: str = "torch"  # or "script" for TorchBind, or "pickle"
    key: str | None = None


class Weight(Struct, frozen=True):
    """A parameter, buffer or constant. `parts` has the inner tensors of a tensor subclass."""

    spec: Spec
    storage: Storage  # equal for ties and views
    role: Role = Role.USER_INPUT  # Sample inputs are held as weights too.
    persistent: bool = True
    pickled: Pickled | None = None
    parts: Mapping[str, Weight] = {}  # the inner tensors of a subclass
    conjugate: bool = False
    negative: bool = False
    live: object = None  # the object itself, for a subclass that was never in a file

    @property
    def is_plain(self) -> bool:
        return self.pickled is None and self.live is None and not self.parts

    @property
    def has_data(self) -> bool:
        """False for meta and fake tensors, which are saved without their values."""
        if self.parts:
            return all(part.has_data for part in self.parts.values())
        return not self.is_plain or self.storage.nbytes > 0 or 0 in self.spec.shape

    @property
    def identity(self) -> Hashable:
        """Equal for tied weights: the same elements of the same storage."""
        spec = self.spec
        geometry = (spec.shape, spec.stride, spec.storage_offset, spec.dtype)
        return (self.storage, geometry, self.conjugate, self.negative)

    def leaves(self) -> list[Weight]:
        """The plain tensors that hold this weight's data."""
        inner = [leaf for part in self.parts.values() for leaf in part.leaves()]
        return inner or ([self] if self.spec.kind == "tensor" else [])

    def tensor(self) -> torch.Tensor:
        """A copy of the values, on the CPU. Writing to it changes neither program nor file."""
        self._require_values(is_live_enough=True)
        from pt2kit._runtime.tensors import copied_tensor

        return copied_tensor(self)

    def numpy(self) -> np.ndarray:
        """A copy of the values, without torch. NumPy has no bfloat16, so that comes as float32."""
        import numpy as np

        self._require_values(is_live_enough=False)
        spec, is_bfloat = self.spec, self.spec.dtype == "bfloat16"
        if spec.dtype.startswith(("float8", "complex32")):
            raise InputError(f"NumPy has no {spec.dtype}", "Use .tensor().")
        dtype = np.dtype("uint16" if is_bfloat else spec.dtype)
        start = spec.offset * dtype.itemsize if spec.extent else 0
        strides = [step * dtype.itemsize for step in spec.strides]
        values = np.ndarray(spec.sizes, dtype, self.storage.view(), start, strides).copy()
        if is_bfloat:  # It is the upper half of a float32.
            wide = values.astype(np.uint32)
            wide <<= 16
            values = wide.view(np.float32)
        if self.conjugate:
            np.conjugate(values, out=values)
        if self.negative:
            np.negative(values, out=values)
        return values

    def _require_values(self, *, is_live_enough: bool) -> None:
        if self.spec.kind != "tensor":
            raise RunError("this weight is a custom object, not a tensor")
        if self.live is not None and not is_live_enough:
            raise InputError("NumPy can't hold this kind of tensor", "Use .tensor().")
        if self.live is None and not self.is_plain:
            hint = "If you trust the file's author, read it from to_module(program, trust=True)."
            if self.parts:
                hint = f"Its inner tensors are in .parts: {listing(self.parts)}. {hint}"
            raise RunError("this weight is pickled, and rebuilding it runs code", hint)
        if not self.has_data:
            raise RunError(
                "this weight's data is missing from the file",
                "It was a meta or fake tensor when it was saved. with_weights can fill it in.",
            )

    def __repr__(self) -> str:
        return f"Weight({self.role}, {self.spec})"


def used_spans(specs: Iterable[Spec]) -> list[tuple[int, int]]:
    """The byte ranges of one storage that its tensors reach over, merged and in order."""
    spans: list[tuple[int, int]] = []
    for start, end in sorted((s.offset * ITEM_SIZES[s.dtype], s.extent) for s in specs if s.extent):
        if spans and start < spans[-1][1]:
            start, before = spans.pop()
            end = max(end, before)
        spans.append((start, end))
    return spans


def bytes_in_use(weights: Iterable[Weight]) -> int:
    """How much memory the weights read. What they share is counted once."""
    groups: dict[Storage, dict[Hashable, Spec]] = {}
    for weight in weights:
        for leaf in weight.leaves():
            groups.setdefault(leaf.storage, {})[leaf.identity] = leaf.spec
    return sum(_bytes_read(tuple(group.values())) for group in groups.values())


@lru_cache(maxsize=1024)  # Each module above a weight asks again, and layers repeat.
def _bytes_read(specs: tuple[Spec, ...]) -> int:
    spanned = sum(end - start for start, end in used_spans(specs))
    return min(spanned, sum(spec.nbytes for spec in specs))
