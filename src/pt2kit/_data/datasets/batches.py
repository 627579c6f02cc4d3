"""Any source of samples as a feed of rows, and as batches that a program can take."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from pt2kit._data.datasets.part_dataset_feed import Feed
from pt2kit._data.datasets.files import Table
from pt2kit._data.datasets.files import open_dataset
from pt2kit._data.datasets.items import ItemParser
from pt2kit._data.datasets.raw_columns import Preparation
from pt2kit._data.datasets.raw_columns import ReadAs
from pt2kit._data.datasets.rows import Bad
from pt2kit._data.datasets.rows import Batching
from pt2kit._data.datasets.rows import Rows
from pt2kit._errors import InputError
from pt2kit._data.loose_inputs import Note

BATCH_SIZE = 16
Progress = Callable[[int, int | None], None]


def open_feed(
    batching: Batching,
    source: Any,
    note: Note = lambda _: None,
    preparation: Preparation | None = None,
) -> Feed:
    """`source` is a path, a dict of columns, something with a length and items, or an iterable.

    It may come in a `ReadAs`.
    """
    dataset = source if isinstance(source, ReadAs) else ReadAs(source)
    source = dataset.source
    prepare = functools.partial(preparation, dataset) if preparation else None
    if isinstance(source, str | os.PathLike):
        source = open_dataset(Path(source))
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


def batches_of(
    feed: Feed, batching: Batching, size: int | None = None, progress: Progress | None = None
) -> Iterator[Rows]:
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
                if progress:
                    progress(done, total and max(done, total))


def _good(item: Rows | Bad) -> Rows:
    if isinstance(item, Bad):
        raise InputError(f"{item} is bad: {item.error.message}", item.error.hint) from item.error
    return item
