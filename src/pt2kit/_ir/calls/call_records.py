"""What each module call really took and returned, for a program that pt2kit exported.

The record names values of the flow. It lies among the origin's documents as JSON, so it follows the
program through every edit, and is decoded only when asked for. An edit that drops or redirects a
value need not know of it: `boundary` uses an entry only while the graph still bears it out.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Literal

import msgspec
from msgspec import Struct, structs

from pt2kit._errors import damaged
from pt2kit._ir.program import Program

DOCUMENT = "calls"
VERSION = 1


class Nesting(Struct, frozen=True, omit_defaults=True):
    """How tensors were nested. A `tensor` has its position among the side's values as `value`.

    A `constant` has itself. Of any `other` object, nothing is kept.
    """

    kind: Literal["tensor", "tuple", "list", "dict", "constant", "other"] = "tensor"
    items: "tuple[Nesting, ...]" = ()  # Python 3.10 resolves no string inside `tuple[]`.
    keys: tuple[str, ...] = ()
    value: bool | int | float | None = None


class RecordedSide(Struct, frozen=True, omit_defaults=True):
    """A call's inputs, as `(args, kwargs)`, or its result. A value is '' if the graph lacks it.

    `unread` has the positions of the inputs that the call had no node for.
    """

    values: tuple[str, ...]
    form: Nesting = Nesting()
    unread: tuple[int, ...] = ()


class CallRecord(Struct, frozen=True, omit_defaults=True):
    """`number` is the file's own number for this call. `aliases` are the module's other paths."""

    path: str
    inputs: RecordedSide
    outputs: RecordedSide
    number: int = 0
    aliases: tuple[str, ...] = ()


class _Versioned(Struct):
    version: int


class _Document(_Versioned):
    calls: list[CallRecord]


def call_records(program: Program) -> dict[tuple[str, int], CallRecord]:
    """By path and number. It is empty if there is no record, or one from a newer pt2kit."""

    def decode() -> dict[tuple[str, int], CallRecord]:
        data = program.origin.documents.get(DOCUMENT)
        try:
            if not data or msgspec.json.decode(data, type=_Versioned).version != VERSION:
                return {}
            calls = msgspec.json.decode(data, type=_Document).calls
        except (msgspec.DecodeError, RecursionError) as error:
            raise damaged(f"the record of module calls can't be read: {error}") from error
        return {(call.path, call.number): call for call in calls}

    return program.memo("call records", decode)


def with_records(program: Program, calls: Iterable[CallRecord]) -> Program:
    data = msgspec.json.encode(_Document(VERSION, list(calls)))
    documents = {**program.origin.documents, DOCUMENT: data}
    return dataclasses.replace(program, origin=structs.replace(program.origin, documents=documents))


def carry_records(old: Program, new: Program, renamed: Callable[[str], str]) -> Program:
    """`new` with the record of `old`. `renamed` gives a value's new name, or '' if it is gone."""

    def carried(side: RecordedSide) -> RecordedSide:
        return structs.replace(side, values=tuple(v and renamed(v) for v in side.values))

    calls = [
        structs.replace(call, inputs=carried(call.inputs), outputs=carried(call.outputs))
        for call in call_records(old).values()
    ]
    return with_records(new, calls) if calls else new
