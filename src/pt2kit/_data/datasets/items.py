"""Fits what a dataset gives to a program: a sample or a batch, as a tensor, a tuple or a dict."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from pt2kit._data.datasets.rows import Batching, Rows
from pt2kit._data.loose_inputs import Note, as_tensor, fitted
from pt2kit._errors import InputError, listing
from pt2kit._ir.spec import shape_text
from pt2kit._runtime.containers import Inputs, flatten_arguments


class ItemParser:
    """An item is a batch if it has the rank of the program's input, and a sample if one less."""

    def __init__(
        self, batching: Batching, note: Note, prepare: Callable[[Any], Any] | None = None
    ) -> None:
        """`prepare` turns an item's raw columns, such as text, into tensors."""
        self._prepare = prepare
        self._batching = batching
        self._program = batching.program
        self._ports = batching.program.inputs
        self._note = note
        self._noted: set[str] = set()
        self._parts: tuple[list[Any], Mapping[Any, Any], str] = ([], {}, "")

    def batch_length(self, item: object) -> int | None:
        """It comes before `parse`, and keeps the item's parts for that: an image is read once."""
        port = self._ports[self._batching.lead]
        self._parts = self._taken_apart(item)
        lead = self._parts[0][self._batching.lead]
        shape = (lead if isinstance(lead, np.ndarray) else as_tensor(port.name, lead)).shape
        if len(shape) not in (len(port.spec.shape), len(port.spec.shape) - 1):
            raise InputError(
                f"input {port.name!r} has shape {shape_text(shape)}",
                f"A sample must be {shape_text(port.spec.shape[1:])}, and a batch one axis more.",
            )
        return shape[0] if len(shape) == len(port.spec.shape) else None

    def parse(self, item: object, first: int, length: int | None) -> Rows:
        leaves, extras, form = self._parts
        inputs = []
        for port, leaf, is_batched in zip(self._ports, leaves, self._batching.batched, strict=True):
            value = fitted(port.name, leaf, port.spec, self._note_once)
            if isinstance(value, torch.Tensor):
                # A copy, as a stream may fill the same buffer again before this one has run.
                value = value.detach().clone()
            if is_batched and length is None:
                value = value[None]
            elif is_batched and value.shape[:1] != (length,):
                raise InputError(
                    f"input {port.name!r} is {shape_text(value.shape)} in a batch of {length}"
                )
            inputs.append(value)
        columns = {str(name): _column(value, length) for name, value in extras.items()}
        samples = list(range(first, first + (1 if length is None else length)))
        return Rows(samples, inputs, columns, form)

    def _taken_apart(self, item: object) -> tuple[list[Any], Mapping[Any, Any], str]:
        """The flat inputs, the other columns, and the item's form."""
        program, arguments = self._program, self._program.arguments
        if isinstance(item, Mapping):
            item = self._prepare(item) if self._prepare else item
            given = {key: item[key] for key in item if key in arguments}
            if given:
                extras = {key: item[key] for key in item if key not in given}
                return flatten_arguments(program, Inputs((), given)), extras, "dict"
            keys = next(iter(arguments.values())).keys or ()
            if keys and all(key in item for key in keys):
                extras = {key: item[key] for key in item if key not in keys}
                inner = {key: item[key] for key in keys}
                return flatten_arguments(program, Inputs((inner,), {})), extras, "dict"
            if len(item) != 1:
                raise InputError(
                    f"it has {listing(item)}, but the program takes {listing(arguments)}",
                    "Name the columns after the inputs.",
                )
            return flatten_arguments(program, Inputs(tuple(item.values()), {})), {}, "dict"
        is_numbers = isinstance(item, list) and (
            not item or isinstance(item[0], int | float | list)
        )
        if not isinstance(item, tuple | list) or is_numbers:
            return flatten_arguments(program, Inputs((item,), {})), {}, "tensor"
        if item and isinstance(item[0], Mapping) and item[0].keys() & arguments.keys():
            leaves, named, form = self._taken_apart(item[0])
            return leaves, {**named, **dict(list(enumerate(item))[1:])}, form
        extras = dict(list(enumerate(item))[len(arguments) :])
        return (
            flatten_arguments(program, Inputs(tuple(item[: len(arguments)]), {})),
            extras,
            "tuple",
        )

    def _note_once(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            self._note(message)


def _column(value: object, length: int | None) -> object:
    """A tensor or a list, with one item for each row. What a batch has once, each row gets."""
    try:
        tensor = as_tensor("", value).detach().clone()
    except InputError:
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if length is not None and isinstance(value, list | tuple) and len(value) == length:
            return list(value)
        return [value] * (length or 1)
    if length is not None and tensor.shape[:1] == (length,):
        return tensor
    return tensor.expand(length or 1, *tensor.shape)
