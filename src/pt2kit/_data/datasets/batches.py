"""Any source of samples as a feed of rows, and as batches that a program can take."""

import copy
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import IterableDataset

from pt2kit._data.datasets.files import Dataset, DatasetLike, Table, open_dataset
from pt2kit._data.datasets.raw_columns import Preparation, input_names
from pt2kit._data.datasets.rows import Bad, Batching, Rows, call_user
from pt2kit._data.loose_inputs import Note, as_tensor, fitted
from pt2kit._errors import InputError, listing
from pt2kit._ir.spec import shape_text
from pt2kit._notices import advance
from pt2kit._runtime.containers import Inputs, flatten_arguments

Items = Iterator[Rows | Bad]


class Parser(Protocol):
    def batch_length(self, item: object) -> int | None:
        """How many samples a batch has, or None for a lone sample."""

    def parse(self, item: object, first: int, length: int | None) -> Rows:
        """The item as rows that are numbered from `first`."""


class Feed:
    """Samples that can be indexed are read only where needed. Anything else is read through."""

    def __init__(self, source: Any, parser: Parser, *, indexed: bool) -> None:
        self._source = source
        self._parser = parser
        self._length = len(source) if indexed else None
        self._stream = self._read_through()
        self._head: list[Rows | Bad] = []
        self._saw_batch: bool | None = None  # The first good item decides.
        self._stated = self._length or operator.length_hint(source) or None

    @property
    def size(self) -> int | None:
        """The number of samples, if each can be read by its index."""
        return None if self._saw_batch else self._length

    @property
    def gives_batches(self) -> bool:
        return bool(self._saw_batch)

    def expected(self, rows_per_item: int) -> int | None:
        """About how many samples there are, if the source tells."""
        return self._stated and self._stated * rows_per_item

    def head(self) -> Items:
        """The first items, which `shards` will give again."""
        for position in itertools.count():
            if position == len(self._head):
                if (item := next(self._stream, None)) is None:
                    return
                self._head.append(item)
            yield self._head[position]

    def head_only(self) -> "Feed":
        """A feed that can be pickled: it starts as this one did, but has no more than was read."""
        head = copy.copy(self)
        head._head = list(self._head)
        head._source, head._stream = (), iter(())
        del head._parser  # It holds the program, and nothing is left to parse.
        return head

    def shards(self, items_per_shard: int) -> Iterator[tuple[int, Items]]:
        """Each shard's index and its items, which are read on demand."""
        if self.size is not None:
            self._head.clear()
            for index in range(-(-self.size // items_per_shard)):
                yield index, self.shard(index, items_per_shard)
            return
        head, self._head = self._head[::-1], []
        items = enumerate(itertools.chain((head.pop() for _ in range(len(head))), self._stream))
        for index, group in itertools.groupby(items, lambda pair: pair[0] // items_per_shard):
            yield index, (item for _, item in group)

    def shard(self, index: int, items_per_shard: int) -> Items:
        for position in range(self.size or 0)[index * items_per_shard :][:items_per_shard]:
            item = self._read(position, position)
            if isinstance(item, Rows) and len(item.samples) != 1:
                item = Bad([position], InputError("it is a batch, but the first item is not"))
            yield item

    def _read_through(self) -> Items:
        """Every item in order, with its samples numbered. Empty batches are dropped."""
        first = 0
        if self._length is not None:
            for position in range(self._length):
                item = self._read(position, first)
                first += len(item.samples)
                if item.samples:
                    yield item
            return
        iterator = call_user("the dataset", iter, self._source)
        while True:
            try:
                raw = call_user("the dataset", next, iterator)
            except StopIteration:
                return
            except InputError as error:
                raise InputError(
                    f"can't read sample {first}: {error.message}",
                    "An iterator can't go on after an error, so this can't be skipped. "
                    "Fix it and resume, or give a dataset that can be indexed.",
                ) from error
            item = self._parsed(raw, first)
            first += len(item.samples)
            if item.samples:
                yield item

    def _read(self, position: int, first: int) -> Rows | Bad:
        try:
            raw = call_user("the dataset", operator.getitem, self._source, position)
        except InputError as error:
            return Bad([first], error)
        return self._parsed(raw, first)

    def _parsed(self, raw: object, first: int) -> Rows | Bad:
        length = None
        try:
            length = self._parser.batch_length(raw)
            rows = self._parser.parse(raw, first, length)
        except InputError as error:
            return Bad(list(range(first, first + (length or 1))), error)
        if self._saw_batch is None:
            self._saw_batch = length is not None
        return rows


class ItemParser:
    """An item is a batch if it has the rank of the program's input, and a sample if one less."""

    def __init__(
        self,
        batching: Batching,
        note: Note,
        prepare: Callable[[Mapping[object, object]], Mapping[object, object]] | None = None,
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

    def _taken_apart(self, item: object) -> tuple[list[object], Mapping[object, object], str]:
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


BATCH_SIZE = 16


def open_feed(
    batching: Batching,
    source: DatasetLike,
    note: Note = lambda _: None,
    preparation: Preparation | None = None,
) -> Feed:
    """`source` is a path, a dict of columns, something indexed, an iterable, or a `Dataset`."""
    dataset = source if isinstance(source, Dataset) else Dataset(source)
    source = dataset.source
    prepare = functools.partial(preparation, dataset) if preparation else None
    if isinstance(source, str | os.PathLike):
        source = open_dataset(Path(source), input_names(batching.program), dataset.columns)
    if isinstance(source, Mapping):
        source = Table(source)
    kind = type(source)
    is_scalar = getattr(source, "ndim", None) == 0
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    is_indexed = is_indexed and not (is_scalar or isinstance(source, IterableDataset))
    if not is_indexed and (is_scalar or not isinstance(source, Iterable)):
        raise InputError(
            f"a {kind.__name__} is not a dataset",
            "Give an iterable of samples or batches, something with a length and items, or a path.",
        )
    return Feed(source, ItemParser(batching, note, prepare), indexed=is_indexed)


def batches_of(feed: Feed, batching: Batching, size: int | None = None) -> Iterator[Rows]:
    """Every sample in order, neighbours of one shape together. The last batch may be short.

    A source's own batches stay as they are unless `size` is given. A bad sample is an error.
    """
    first = next(feed.head(), None)
    if first is None:
        return
    if size is None and not feed.gives_batches:
        size = batching.fixed or min(BATCH_SIZE, batching.most)
    done, total = 0, feed.expected(len(first.samples))
    for _, items in feed.shards(max(1, (size or 1) // len(first.samples))):
        for _, alike in itertools.groupby(map(_good, items), batching.kind):
            for rows in batching.split(batching.join(list(alike)), size):
                yield rows
                done += len(rows.samples)
                advance(done, total and max(done, total), "reading the dataset")


def _good(item: Rows | Bad) -> Rows:
    if isinstance(item, Bad):
        raise InputError(f"{item} is bad: {item.error.message}", item.error.hint) from item.error
    return item
