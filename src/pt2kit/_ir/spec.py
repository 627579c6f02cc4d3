"""What is known of a value without computing it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, cast

from msgspec import Struct, structs

from pt2kit._ir.sizes.symbolic import Expr, Number, Term, evaluate


class Quantization(Struct, frozen=True):
    """How integers map to reals. Scale and zero point are None where the file can't tell."""

    scheme: str
    scale: float | tuple[float, ...] | None
    zero_point: float | tuple[float, ...] | None
    axis: int | None = None


class Spec(Struct, frozen=True):
    """A tensor's geometry and type. Sizes are ints, or symbolic terms that print as formulas.

    For anything but a tensor, `kind` is `int`, `float`, `bool`, `str`, `none` or `object`, and
    `value` is the literal or its formula.
    """

    shape: tuple[Term, ...] = ()
    dtype: str = ""
    stride: tuple[Term, ...] = ()
    storage_offset: Term = 0
    device: str = "cpu"
    requires_grad: bool = False
    layout: str = "strided"
    quantization: Quantization | None = None
    kind: str = "tensor"
    value: Any = None
    example: tuple[Number | None, ...] = ()  # the shape, or the scalar, seen at export

    @classmethod
    def of_literal(cls, value: object) -> Spec:
        return cls(kind="none" if value is None else type(value).__name__, value=value)

    @property
    def is_static(self) -> bool:
        return all(type(size) is int for size in (*self.shape, *self.stride, self.storage_offset))

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of a spec that is known to be static."""
        return cast("tuple[int, ...]", self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return cast("tuple[int, ...]", self.stride)

    @property
    def offset(self) -> int:
        return cast(int, self.storage_offset)

    @property
    def numel(self) -> int | None:
        """The number of elements, or None while a size is unknown."""
        return math.prod(self.sizes) if all(type(size) is int for size in self.shape) else None

    @property
    def nbytes(self) -> int:
        return (self.numel or 0) * ITEM_SIZES.get(self.dtype, 0)

    @property
    def extent(self) -> int:
        """How many bytes of its storage a static tensor needs, counted from the start."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.sizes, self.strides, strict=True))
        return (self.offset + last + 1) * ITEM_SIZES[self.dtype]

    @property
    def memory_format(self) -> str | None:
        """The first that fits of `contiguous`, `channels_last` and `channels_last_3d`, or None."""
        if self.kind != "tensor" or self.layout != "strided" or not self.is_static:
            return None
        rank = len(self.shape)
        orders = {"contiguous": list(range(rank))}
        if rank in (4, 5):
            name = "channels_last" if rank == 4 else "channels_last_3d"
            orders[name] = [0, *range(2, rank), 1]
        return next((name for name, order in orders.items() if self._is_dense_in(order)), None)

    def _is_dense_in(self, order: list[int]) -> bool:
        expected = 1
        for axis in reversed(order):
            if self.shape[axis] != 1 and self.stride[axis] != expected:
                return 0 in self.shape
            expected *= self.sizes[axis]
        return True

    def at(self, sizes: Mapping[str, Number]) -> Spec:
        """The spec with these values for its symbols."""
        if self.kind != "tensor":
            return structs.replace(self, value=evaluate(self.value, sizes))
        if self.is_static:
            return self
        return structs.replace(
            self,
            shape=tuple(evaluate(size, sizes) for size in self.shape),
            stride=tuple(evaluate(step, sizes) for step in self.stride),
            storage_offset=evaluate(self.storage_offset, sizes),
        )

    def __str__(self) -> str:
        if self.kind == "tensor":
            return f"{self.dtype}{shape_text(self.shape)}"
        return self.kind if self.value is None else f"{self.kind} {self.value}"

    def __repr__(self) -> str:
        return f"Spec({self})"


def shape_text(shape: tuple[object, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(
        math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))
    )


def contiguous_spec(
    shape: tuple[Term, ...], dtype: str, device: str, example: tuple[Number | None, ...]
) -> Spec:
    strides = tuple(_product(shape[axis + 1 :]) for axis in range(len(shape)))
    return Spec(shape=shape, dtype=dtype, stride=strides, device=device, example=example)


def _product(sizes: tuple[Term, ...]) -> Term:
    known = math.prod(max(size, 1) for size in sizes if isinstance(size, int))
    unknown = [size for size in sizes if not isinstance(size, int)]
    return Expr("Mul", (known, *unknown)) if unknown else known


ITEM_SIZES = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "uint16": 2,
    "int16": 2,
    "uint32": 4,
    "int32": 4,
    "uint64": 8,
    "int64": 8,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex32": 4,
    "complex64": 8,
    "complex128": 16,
}


def is_inexact(dtype: str) -> bool:
    """Whether the dtype is floating or complex, and so can have a gradient."""
    return dtype.startswith(("float", "bfloat", "complex"))
