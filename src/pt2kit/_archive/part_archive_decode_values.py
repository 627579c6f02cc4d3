"""Wire specs and metadata to the IR's. Both are decoded only when something asks for them."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from msgspec import Raw

from pt2kit._archive import wire
from pt2kit._errors import damaged
from pt2kit._ir.sizes import expressions
from pt2kit._ir.spec import Spec
from pt2kit._ir.sizes.symbolic import InputProperty
from pt2kit._ir.sizes.symbolic import Number
from pt2kit._ir.sizes.symbolic import Term
from pt2kit._ir.sizes.symbolic import leaves

_NON_FINITE = ("Infinity", "-Infinity", "NaN")
_DEVICE_TYPE = re.compile(r"[a-z][a-z0-9_]{0,31}")


class Metadata(Mapping[str, str]):
    __slots__ = ("_fields", "raw")

    def __init__(self, raw: Raw) -> None:
        self.raw = raw
        self._fields: dict[str, Raw] | None = None

    def _decoded(self) -> dict[str, Raw]:
        if self._fields is None:
            self._fields = wire.decode(self.raw, dict[str, Raw], "a node's metadata")
        return self._fields

    def __getitem__(self, key: str) -> str:
        return wire.decode(self._decoded()[key], str, "a node's metadata")

    def __iter__(self) -> Iterator[str]:
        return iter(self._decoded())

    def __len__(self) -> int:
        return len(self._decoded())


class Specs(Mapping[str, Spec]):
    def __init__(self, graph: wire.Graph) -> None:
        self._tables = {
            "tensor": graph.tensor_values,
            "int": graph.sym_int_values,
            "bool": graph.sym_bool_values,
            "float": graph.sym_float_values,
            "object": graph.custom_obj_values,
        }

    def __getitem__(self, name: str) -> Spec:
        for kind, table in self._tables.items():
            if name in table:
                return decode_spec(kind, bytes(table[name]))
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (name for table in self._tables.values() for name in table)

    def __len__(self) -> int:
        return sum(map(len, self._tables.values()))


@lru_cache(maxsize=4096)
def decode_spec(kind: str, data: bytes) -> Spec:
    """The spec of one value of this kind, with the sizes that export saw as its `example`."""
    if kind == "object":
        return Spec(kind=kind, value=wire.decode(data, wire.CustomObject).class_fqn)
    if kind != "tensor":
        number = wire.decode(data, wire.Sym)
        return Spec(kind=kind, value=_term(number), example=(_hint(number),))
    meta = wire.decode(data, wire.TensorMeta, "a tensor's description")
    shape = tuple(map(_size, meta.sizes))
    layout = enum_name(wire.LAYOUTS, meta.layout, "layout")
    if layout == "strided" and len(meta.strides) != len(shape):
        raise damaged("a tensor's sizes and strides differ in number")
    return Spec(
        shape=shape,
        dtype=enum_name(wire.DTYPES, meta.dtype, "dtype"),
        stride=tuple(map(_size, meta.strides)),
        storage_offset=_size(meta.storage_offset),
        device=device_name(meta.device),
        requires_grad=meta.requires_grad,
        layout=layout,
        example=tuple(map(_hint, meta.sizes)),
    )


def enum_name(names: dict[int, str], number: int, what: str) -> str:
    if number not in names:
        raise wire.too_new(f"the {what} number {number}")
    return names[number]


def device_name(device: wire.Device) -> str:
    if not _DEVICE_TYPE.fullmatch(device.type):
        raise damaged(f"{device.type!r} is not a device")
    return device.type if device.index is None else f"{device.type}:{device.index}"


def decode_float(number: float | str) -> float:
    if isinstance(number, str) and number not in _NON_FINITE:
        raise damaged(f"{number!r} is not a number")
    return float(number)


def literal_number(number: wire.Sym | wire.SymArgument) -> Number:
    if number.as_int is not None:
        return number.as_int
    if number.as_float is not None:
        return decode_float(number.as_float)
    if number.as_bool is not None:
        return number.as_bool
    raise damaged("a number has no value")


def _term(number: wire.Sym) -> Term:
    if number.as_expr is None:
        return literal_number(number)
    term = expressions.parse(number.as_expr.expr_str)
    if any(isinstance(leaf, InputProperty) for leaf in leaves(term)):
        raise damaged(f"{number.as_expr.expr_str[:100]!r} is not a size")
    return term


def _size(number: wire.Sym) -> Term:
    term = _term(number)
    if isinstance(term, float | bool) or (isinstance(term, int) and not 0 <= term < 2**63):
        raise damaged(f"{term} is not a size")
    return term


def _hint(number: wire.Sym) -> Number | None:
    if number.as_expr is None:
        return literal_number(number)
    hint = next(iter((number.as_expr.hint or {}).values()), None)
    return decode_float(hint) if isinstance(hint, str) else hint
