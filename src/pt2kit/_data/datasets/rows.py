"""Samples on their way to a program, and the batches that the program can take."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from msgspec import Struct

from pt2kit._errors import Error, InputError, first_line, listing
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._runtime.containers import unflatten


class Rows(Struct):
    """Some samples, batched. `extras` are their other columns, each a tensor or a list.

    `form` is how the dataset gave them: `tensor`, `tuple` or `dict`.
    """

    samples: list[int]
    inputs: list[Any]
    extras: dict[str, Any]
    form: str


class Bad(Struct):
    """Samples that couldn't be read or run."""

    samples: list[int]
    error: Error

    def __str__(self) -> str:
        first, last = self.samples[0], self.samples[-1]
        return f"sample {first}" if first == last else f"the batch of samples {first} to {last}"


class Batching:
    """Inputs have their batch on axis 0. One whose first size is something else is shared."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.names = list(program.user_inputs)
        shapes = [port.spec.shape for port in program.inputs]
        if not any(shapes):
            raise InputError("the program has no input with a batch axis")
        self.lead = next(position for position, shape in enumerate(shapes) if shape)
        size = shapes[self.lead][0]
        self.fixed = size if isinstance(size, int) else None
        firsts = [str(shape[0]) if shape else "" for shape in shapes]
        # Export may give each input a symbol of its own, and tie them by guards.
        others = {str(term) for shape in shapes for term in shape[1:]}
        free = {t for t in firsts if t and not t.isdecimal() and t not in others}
        self.terms = {str(size)} | (free if self.fixed is None else set())
        self.batched = [first in self.terms for first in firsts]
        ranges = [r for r in Constraints.of(program).ranges if str(r[0]) in self.terms]
        self.least = self.fixed or max([1, *(low for _, low, _ in ranges if low and low > 2)])
        self.most = self.fixed or min([2**62, *(high for _, _, high in ranges if high)])

    def take(self, rows: Rows, picks: Sequence[int]) -> Rows:
        def part(value: Any) -> Any:
            return [value[i] for i in picks] if isinstance(value, list) else value[list(picks)]

        inputs = [part(v) if own else v for v, own in zip(rows.inputs, self.batched, strict=True)]
        extras = {name: part(value) for name, value in rows.extras.items()}
        return Rows(part(rows.samples), inputs, extras, rows.form)

    def filled(self, rows: Rows, least: int = 1) -> Rows:
        """The rows, repeated until the program takes them."""
        count, wanted = len(rows.samples), min(max(self.least, least), self.most)
        return rows if count >= wanted else self.take(rows, [i % count for i in range(wanted)])

    def split(self, rows: Rows, most: int | None) -> list[Rows]:
        count, step = len(rows.samples), self.fixed or min(self.most, most or self.most)
        if count <= step:
            return [rows]
        return [self.take(rows, range(i, min(i + step, count))) for i in range(0, count, step)]

    def kind(self, rows: Rows) -> Hashable:
        """Equal for rows that can be joined without padding."""

        def of(value: object, is_batched: bool = True) -> Hashable:
            if isinstance(value, torch.Tensor):
                shared = None if is_batched else (value.shape, bytes(raw_bytes(value)))
                return value.shape[1:], value.dtype, value.device, shared
            return None if is_batched else repr(value)

        extras = tuple((name, of(rows.extras[name])) for name in sorted(rows.extras))
        return tuple(map(of, rows.inputs, self.batched)), extras, rows.form

    def join(self, parts: list[Rows]) -> Rows:
        def whole(values: list[Any]) -> Any:
            is_list = isinstance(values[0], list)
            return [item for value in values for item in value] if is_list else torch.cat(values)

        first = parts[0]
        if len(parts) == 1:
            return first
        inputs = [
            whole([part.inputs[i] for part in parts]) if own else first.inputs[i]
            for i, own in enumerate(self.batched)
        ]
        extras = {name: whole([part.extras[name] for part in parts]) for name in first.extras}
        return Rows(whole([part.samples for part in parts]), inputs, extras, first.form)

    def columns(self, rows: Rows) -> dict[str, Any]:
        inputs = zip(self.names, rows.inputs, self.batched, strict=True)
        return {name: value for name, value, own in inputs if own} | rows.extras

    def as_given(self, rows: Rows, device: torch.device) -> object:
        """The batch for the user's functions: in the dataset's own form, and on the device."""

        def moved(value: object) -> object:
            return value.to(device) if isinstance(value, torch.Tensor) else value

        args, kwargs = unflatten(self.program.in_tree, map(moved, rows.inputs))
        arguments = dict(zip(self.program.arguments, (*args, *kwargs.values()), strict=True))
        whole = arguments | {name: moved(value) for name, value in rows.extras.items()}
        if rows.form == "dict":
            return whole
        return tuple(whole.values()) if rows.form == "tuple" else next(iter(whole.values()))


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


class SettingError(InputError):
    """An option that doesn't suit the program. No sample is to blame, so none is skipped for it."""


def column_named(name: str, columns: Collection[object]) -> str | None:
    """The column of that name, or else the one that differs from it only in letter case."""
    if name in columns:
        return name
    alike = [own for own in columns if isinstance(own, str) and own.strip().lower() == name.lower()]
    if len(alike) > 1:
        raise SettingError(f"{name!r} may mean the column {listing(alike)}", "Rename one.")
    return alike[0] if alike else None


def call_user(what: str, function: Callable[..., object], *args: object) -> object:
    """Whatever the user's code raises counts against the samples that it was given."""
    try:
        return function(*args)
    except (Error, MemoryError, StopIteration):
        raise
    except Exception as error:
        raise InputError(f"{what} raised {type(error).__name__}: {first_line(error)}") from error
