"""Reads a store lazily."""

import bisect
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pt2kit._errors import InputError, NotFoundError, did_you_mean, listing
from pt2kit._interpret.record.folder import (
    Entry,
    StoreManifest,
    damaged_shard,
    opened,
    read_manifest,
    read_note,
    with_shards,
)
from pt2kit._interpret.record.statistics import Statistics, Tally
from pt2kit._ir.select.addresses import ByAddress
from pt2kit._report.results.runs import RecordReport, StoredTensor


def open_store(path: str | os.PathLike[str], *, partial: bool = False) -> "Store":
    """Open what `record` wrote. Tensors are read only when they are indexed.

    Args:
        path: The store's folder.
        partial: Take an unfinished store, with its rows up to the first gap.

    Returns:
        A `Store`.

    Raises:
        InputError: The folder holds no store, or an unfinished one.

    Example:
        pt2kit.record("model.pt2", torch.ones(4, 3, dtype=torch.long), "acts", select="layers.1")
        first_rows = pt2kit.open_store("acts")["layers.1"][:2]
    """
    folder = Path(path)
    manifest = read_manifest(folder)
    if not manifest.complete:
        manifest = with_shards(folder, manifest)
        if not partial:
            raise InputError(
                f"the store {str(folder)!r} is unfinished: its job was stopped or is running",
                "Run the job again to resume it, or pass partial=True to read its first "
                f"{sum(shard.rows for shard in manifest.shards):,} rows.",
            )
    return Store(folder, manifest)


class Series:
    """One name's items: one for each row, or for each batch if `per` says so.

    Index it by an int, a slice, a list of ints or a boolean mask, and then by further axes.
    Items of different shapes, and text, come as a list.
    """

    def __init__(self, folder: Path, manifest: StoreManifest, name: str, entry: Entry) -> None:
        self.per = entry.per
        self._folder = folder
        self._shards = manifest.shards
        self._name = name
        self._entry = entry

    @cached_property
    def _starts(self) -> list[int]:
        counts = (shard.rows if self.per == "row" else shard.batches for shard in self._shards)
        return [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        for start, stop in itertools.pairwise(self._starts):
            yield from self[start:stop]

    def __getitem__(self, index: Any) -> Any:
        """The picks are grouped by shard, so that each is opened once, and put back in order."""
        index, *rest = index if isinstance(index, tuple) else (index,)
        picks = self._picks(index)
        wanted = defaultdict(list)
        for place, pick in enumerate(picks.reshape(-1).tolist()):
            shard = bisect.bisect_right(self._starts, pick) - 1
            wanted[shard].append((place, pick - self._starts[shard]))
        items: list[Any] = [None] * picks.size
        for shard, pairs in wanted.items():
            found = self._read(shard, [offset for _, offset in pairs], tuple(rest))
            for (place, _), item in zip(pairs, found, strict=True):
                items[place] = item
        if picks.ndim == 0:
            return items[0]
        if self._entry.dtype == "json" or len({item.shape for item in items}) > 1:
            return items
        if not items:
            dtype = getattr(torch, self._entry.dtype, None)
            return torch.empty(0, *self._entry.shape, dtype=dtype)[(slice(None), *rest)]
        if len({item.dtype for item in items}) > 1 and any(map(_is_long_integer, items)):
            return items  # A missing value is a float's NaN, and floats would round these.
        return torch.stack(items)

    def _picks(self, index: object) -> np.ndarray:
        count = len(self)
        if isinstance(index, slice):
            return np.arange(*index.indices(count))
        picks = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
        if picks.dtype == bool and picks.shape == (count,):
            return picks.nonzero()[0]
        if picks.ndim > 1 or (picks.size and picks.dtype.kind not in "iu"):
            raise InputError(
                f"can't pick rows by {index!r:.60}",
                f"Give an int, a slice, a list of ints, or {count} booleans.",
            )
        if (outside := picks[(picks < -count) | (picks >= count)]).size:
            raise _OutOfRange(f"there is no {self.per} {outside[0]}", f"The store has {count:,}.")
        return np.asarray(picks.astype(np.int64) % max(count, 1))

    def _read(self, shard: int, offsets: list[int], rest: tuple[object, ...]) -> list[object]:
        path = self._folder / self._shards[shard].file
        try:
            if self._entry.dtype == "json":
                values = read_note(path).columns[self._name]
                return [values[offset] for offset in offsets]
            with opened(path, "pt") as file:
                keys = (key.partition("/") for key in file.keys())  # noqa: SIM118
                starts = sorted(int(k[0]) for k in keys if k[2] == self._name and k[0].isdecimal())
                pieces = [file.get_slice(f"{start}/{self._name}") for start in starts]
                places = [bisect.bisect_right(starts, offset) - 1 for offset in offsets]
                items = [
                    pieces[piece][offset - starts[piece] : offset - starts[piece] + 1][0]
                    for piece, offset in zip(places, offsets, strict=True)
                ]
        except LookupError:
            raise damaged_shard(path, f"it lacks rows of {self._name!r}") from None
        return [item[rest].clone() for item in items]

    def __repr__(self) -> str:
        first = f"{self._entry.dtype}{list(self._entry.shape)}"
        return f"<{self._name}: {len(self):,} items, one per {self.per}, the first {first}>"


def _is_long_integer(item: torch.Tensor) -> bool:
    return item.dtype == torch.int64 and bool((item.abs() > 2**53).any())


class _OutOfRange(InputError, IndexError):
    pass


class Store(Mapping[str, Series]):
    """Activations by address, as in `store["encoder.layer.3"][1000:1010]`.

    `gradients`, `columns` and `losses` are read alike. `samples` has each row's index in the
    dataset, `batch_sizes` the rows of each batch, and `skipped` the reason for each sample that
    has no row. A store of statistics has `stats` and `gradient_stats` by address, and no tensors.
    """

    def __init__(self, folder: Path, manifest: StoreManifest) -> None:
        self.path = folder
        self.complete = manifest.complete
        self.rows = sum(shard.rows for shard in manifest.shards)
        self.skipped = {one.sample: one.reason for one in manifest.skipped}
        self._manifest = manifest
        self._folder = folder.absolute()
        self.samples = Series(self._folder, manifest, "sample", Entry("row", "int64", ()))
        self.batch_sizes = Series(self._folder, manifest, "batch_size", Entry("batch", "int64", ()))
        self.columns: Mapping[str, Series] = _Columns(self._series("column/"))
        if manifest.recipe.stats:
            hint = "This store has only statistics: see store.stats and store.gradient_stats."
            self._activations: Mapping[str, Series] = ByAddress({}, hint=hint)
            self.gradients = self._activations
        else:
            self._activations = ByAddress(self._series("act/"))
            gradients = self._series("grad/")
            hint = "" if gradients else "Record with grad_of, and without a pooling function."
            self.gradients = ByAddress(gradients, hint=hint)

    def _entries(self, prefix: str) -> dict[str, Entry]:
        entries = self._manifest.entries.items()
        return {name.removeprefix(prefix): e for name, e in entries if name.startswith(prefix)}

    def _series(self, prefix: str) -> dict[str, Series]:
        entries = self._entries(prefix).items()
        return {key: Series(self._folder, self._manifest, prefix + key, e) for key, e in entries}

    @property
    def losses(self) -> Series | None:
        return self._series("loss").get("")

    @cached_property
    def stats(self) -> Mapping[str, Statistics]:
        return self._statistics("act/")

    @cached_property
    def gradient_stats(self) -> Mapping[str, Statistics]:
        return self._statistics("grad/")

    def _statistics(self, prefix: str) -> Mapping[str, Statistics]:
        if not self._manifest.recipe.stats:
            return ByAddress({}, hint="Record with stats=True, or --stats.")
        tallies = {address: Tally() for address in self._entries(prefix)}
        for shard in (shard for shard in self._manifest.shards if shard.rows):
            with opened(self._folder / shard.file) as file:
                for address, tally in tallies.items():
                    keys = (f"{part}/{prefix}{address}" for part in ("moments", "bins"))
                    tally.add_saved(*map(file.get_tensor, keys))
        return ByAddress({address: tally.statistics() for address, tally in tallies.items()})

    def report(self) -> RecordReport:
        """What `repr` shows, as data."""
        stats = {f"act/{address}": found for address, found in self.stats.items()}
        stats |= {f"grad/{address}": found for address, found in self.gradient_stats.items()}
        tensors = []
        for name, entry in self._manifest.entries.items():
            found = stats.get(name)
            figures = (found.min, found.mean, found.max, found.std) if found else ()
            facts = entry.per, entry.dtype, entry.shape, entry.remark
            tensors.append(StoredTensor(name.removeprefix("act/"), *facts, *figures))
        paths = [self._folder / shard.file for shard in self._manifest.shards]
        nbytes = sum(path.stat().st_size for path in paths if path.exists())
        return RecordReport(
            path=str(self.path),
            complete=self.complete,
            rows=self.rows,
            shards=len(paths),
            nbytes=nbytes,
            skipped=tuple(self.skipped),
            tensors=tuple(tensors),
        )

    def __getitem__(self, address: str) -> Series:
        return self._activations[address]

    def __iter__(self) -> Iterator[str]:
        return iter(self._activations)

    def __len__(self) -> int:
        return len(self._activations)

    def __repr__(self) -> str:
        return repr(self.report())


class _Columns(dict[str, Series]):
    def __missing__(self, name: str) -> Series:
        raise NotFoundError(
            f"the store has no column {name!r}",
            f"{did_you_mean(str(name), self)}It kept {listing(self)}: see --keep (keep=).",
        )
