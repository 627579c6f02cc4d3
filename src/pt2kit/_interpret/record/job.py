"""One recording job: which shards remain, and how one is computed."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import torch

from pt2kit._data.datasets.batches import BATCH_SIZE, Feed, Items
from pt2kit._data.datasets.rows import Bad, Batching, Rows, SettingError
from pt2kit._errors import InputError, RunError, listing
from pt2kit._interpret.record import folder as store_folder
from pt2kit._interpret.record import pooling
from pt2kit._interpret.record.batch_capture import RowObjective
from pt2kit._interpret.record.folder import (
    START_OVER,
    Recipe,
    Skipped,
    StoreManifest,
    opened,
    read_note,
    shard_path,
)
from pt2kit._interpret.record.padded_batches import PaddedShard, token_inputs
from pt2kit._interpret.record.reducer import Reduced, Reducer
from pt2kit._interpret.record.settings import Settings
from pt2kit._interpret.record.shards import (
    DataHash,
    OpenShard,
    background_writer,
    describe,
    program_hash,
)
from pt2kit._ir.graph.policy import is_vouched_for
from pt2kit._ir.select.selection import select
from pt2kit._notices import Progress
from pt2kit._report.text.terminal import size
from pt2kit._runtime.executor.operators import kernels
from pt2kit._runtime.metrics import Tolerance, measure, same_bits

T = TypeVar("T")
_SHARD_ROWS = 256
_SHARD_BYTES = 64 * 2**20
_MOST_BAD_AT_START = 1000


class Job:
    """Creating one tries the first samples, and then starts or joins the store."""

    def __init__(self, batching: Batching, feed: Feed, folder: Path, settings: Settings) -> None:
        """1. Check the options, and run the first good rows, which shows what a row holds.
        2. From that, choose the sizes of a batch and of a shard, which holds whole batches.
        3. Claim the folder for the recipe, which is all that decides the stored bytes.
        """
        self.feed = feed
        self.folder = folder
        self._batching = batching
        self._settings = settings
        if settings.pool is not None and not callable(settings.pool):
            pooling.parse_pool(settings.pool)
        if settings.dtype not in (None, *pooling.DTYPES):
            raise InputError(f"can't store {settings.dtype!r}", f"Use {listing(pooling.DTYPES)}.")
        targets = select(batching.program, settings.select, settings.skip)
        if not targets:
            raise InputError("the selection is empty", "Try 'output:*', or '%*' for every value.")
        store_folder.existing_manifest(folder)

        def learn(rows: Rows) -> tuple[Reducer, Reduced]:
            reducer = Reducer(batching, settings, targets, rows)
            return reducer, reducer.reduce(rows)

        first, trial, (self._reducer, reduced) = self._try_first(learn)
        self._item_rows = len(first.samples)
        self._batch_size = settings.batch_size
        if not self._batch_size and not feed.gives_batches:
            self._batch_size = batching.fixed or min(BATCH_SIZE, batching.most)
        self._group = max(1, (self._batch_size or 1) // self._item_rows)
        if batching.fixed and self._item_rows == 1:  # Whole batches, so that none is filled up.
            self._group = -(-self._group // batching.fixed) * batching.fixed
        tensors = [value for value in reduced.values.values() if isinstance(value, torch.Tensor)]
        self._row_bytes = 8 + sum(tensor.nbytes for tensor in tensors) // len(trial.samples)
        rows = settings.shard_size or min(_SHARD_ROWS, _SHARD_BYTES // self._row_bytes)
        loss = describe(settings.grad_of)
        if settings.per_sample:
            loss = f"{loss}, per sample ({settings.per_sample})"
        # The user's code would see the padding, and so would statistics and values of a batch.
        self._may_pad = (
            bool(token_inputs(batching))
            and not (feed.gives_batches or settings.stats or self._calls_user_code())
            and all(entry.per == "row" for entry in reduced.entries.values())
        )
        recipe = Recipe(
            program=program_hash(batching.program),
            selection=tuple(target.address for target in targets),
            grad_of=loss,
            through_no_grad=settings.through_no_grad,
            pool=describe(settings.pool),
            mask=self._reducer.mask,
            token_axes=settings.token_axes,
            dtype=settings.dtype,
            stats=settings.stats,
            keep=settings.keep,
            seed=settings.seed,
            batch_size=self._batch_size,
            dataset_size=feed.size,
            first_sample=str(DataHash([first])),
        )
        wanted = StoreManifest(
            select=settings.select,
            skip=settings.skip,
            recipe=recipe,
            items_per_shard=max(1, rows // (self._group * self._item_rows)) * self._group,
            entries=reduced.entries,
        )
        self.manifest = store_folder.claim(folder, wanted)
        self._shard_count = 0

    def _try_first(self, action: Callable[[Rows], T]) -> tuple[Rows, Rows, T]:
        """The first item that was read, the first rows that the action takes, and its result."""
        first = None
        faults: list[Bad] = []
        head = itertools.islice(self.feed.head(), _MOST_BAD_AT_START)

        def refuse(bad: Bad) -> None:
            self._refuse(bad)
            faults.append(bad)

        while items := list(itertools.islice(head, 2)):
            for joined in self._joined(items, refuse):
                first = first or next(item for item in items if isinstance(item, Rows))
                for rows in self._batching.split(joined, 2):
                    if found := self._sound(rows, action, refuse):
                        return first, *found
        if not faults:
            raise InputError("the dataset is empty")
        error = faults[0].error
        raise InputError(
            f"none of the first {len(faults)} samples is good; {faults[0]}: {error.message}",
            error.hint,
        ) from error

    def remaining(
        self, rank: int = 0, ranks: int = 1, replay: Callable[[int, Items], None] | None = None
    ) -> Iterator[tuple[int, Items]]:
        """This rank's shards that aren't on disk. The others are checked against the data.

        The user's code may have changed for some samples only. So if the job calls any, this rank's
        finished shards are computed again, by `replay` if that is given, and so is the very first.
        No shard is handed out before they have all matched.
        """
        finished = sorted(
            int(path.stem.removeprefix("shard-")) for path in self.folder.glob("shard-[0-9]*")
        )
        witnesses = set(finished[:1]) if self._calls_user_code() else set()
        if witnesses and self._settings.recheck:
            witnesses.update(index for index in finished if index % ranks == rank)
        last = max(witnesses, default=-1)
        waiting: list[tuple[int, Items]] = []
        for index, items in self.feed.shards(self.manifest.items_per_shard):
            self._shard_count = index + 1
            is_own, is_stream = index % ranks == rank, self.feed.size is None
            if index in witnesses:
                (replay or self.replay)(index, items)
                if index == last:
                    yield from waiting
            elif shard_path(self.folder, index).exists():
                if is_own or is_stream:  # A stream is read anyway.
                    self._check_data(index, DataHash(items))
            elif self.manifest.complete and index >= len(self.manifest.shards):
                return
            elif is_own and index < last:
                waiting.append((index, iter(list(items)) if is_stream else items))
            elif is_own:
                yield index, items

    def _calls_user_code(self) -> bool:
        settings, targets = self._settings, kernels(self._batching.program)
        is_users_loss = settings.grad_of and not isinstance(settings.grad_of, RowObjective)
        return (
            bool(is_users_loss) or callable(settings.pool) or not all(map(is_vouched_for, targets))
        )

    def replay(self, index: int, items: Items) -> None:
        """Compute a finished shard again. Raises unless that gives what is stored."""
        shard = self.compute(index, items, lambda _: None, skip_bad=True)
        self._check_data(index, shard.data)
        check_replay(shard_path(self.folder, index), shard.take_tensors(), self.manifest.recipe)

    def _check_data(self, index: int, data: DataHash) -> None:
        path = shard_path(self.folder, index)
        if read_note(path).data != str(data):
            raise InputError(
                f"the data differs from what {str(path)!r} was made from",
                f"Shuffling and random transforms must be seeded. {START_OVER}",
            )

    def rows_left(self) -> int | None:
        """About how many rows all ranks have yet to write."""
        expected = self.feed.expected(self._item_rows)
        done = sum(name.startswith("shard-") for name in os.listdir(self.folder))
        rows = done * self.manifest.items_per_shard * self._item_rows
        return None if expected is None else max(expected - rows, 0)

    def disk_warning(self) -> str | None:
        needed, free = (
            (self.rows_left() or 0) * self._row_bytes,
            shutil.disk_usage(self.folder).free,
        )
        if needed <= free:
            return None
        return (
            f"the store needs about {size(needed)} more, but its disk has {size(free)} free. "
            "Pool, select less, use a smaller dtype, or free some space and resume."
        )

    def compute(
        self, index: int, items: Items, advance: Callable[[int], None], *, skip_bad: bool = False
    ) -> OpenShard:
        """Run one shard's items, a batch at a time. `advance` is told how many samples each had."""
        recipe = store_folder.recipe_hash(self.manifest.recipe)
        shard = OpenShard(shard_path(self.folder, index), recipe)

        def refuse(bad: Bad) -> None:
            if not skip_bad:
                self._refuse(bad)
            shard.skipped += [Skipped(sample, bad.error.message) for sample in bad.samples]

        def unpadded(rows: Rows) -> Reduced:
            self._reducer.require_no_filling(rows)
            return self._reducer.reduce(rows)

        reduce: Callable[[Rows], Reduced] = unpadded
        if self._may_pad:
            items, ahead = itertools.tee(items)
            batch_size = min(self._group, self._batching.most)
            reduce = PaddedShard(self._batching, ahead, reduce, batch_size).reduce
        while group := list(itertools.islice(items, self._group)):
            for item in group:
                shard.data.add(item)
            for joined in self._joined(group, refuse):
                for rows in self._batching.split(joined, self._batch_size):
                    if found := self._sound(rows, reduce, refuse):
                        shard.add(found[0].samples, found[1])
            advance(sum(len(item.samples) for item in group))
        return shard

    def run(self, progress: Progress, rank: int = 0, ranks: int = 1) -> None:
        done, left = 0, self.rows_left()

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress(done, left and max(done, left // ranks), "recording")

        with background_writer() as write:
            for index, items in self.remaining(rank, ranks):
                write(self.compute(index, items, advance))
        self.finish()

    def finish(self) -> None:
        store_folder.finish(self.folder, self.manifest, self._shard_count)

    def _joined(self, items: Iterable[Rows | Bad], refuse: Callable[[Bad], None]) -> Iterator[Rows]:
        good = []
        for item in items:
            if isinstance(item, Bad):
                refuse(item)
            else:
                good.append(item)
        for _, alike in itertools.groupby(good, self._batching.kind):
            yield self._batching.join(list(alike))

    def _sound(
        self, rows: Rows, action: Callable[[Rows], T], refuse: Callable[[Bad], None]
    ) -> tuple[Rows, T] | None:
        """The rows that the action takes, and its result. If it fails, each is tried alone."""
        try:
            return rows, action(rows)
        except (InputError, RunError) as error:
            if isinstance(error, SettingError) or _is_out_of_memory(error):
                raise
            if len(rows.samples) == 1:
                refuse(Bad(rows.samples, error))
                return None
        take = self._batching.take
        good = [i for i in range(len(rows.samples)) if self._sound(take(rows, [i]), action, refuse)]
        return (take(rows, good), action(take(rows, good))) if good else None

    def _refuse(self, bad: Bad) -> None:
        if not self._settings.skip_bad:
            hint = f"{bad.error.hint}\n  " if bad.error.hint else ""
            raise InputError(
                f"{bad} is bad: {bad.error.message}",
                f"{hint}--skip-bad (skip_bad=True) lists bad samples in the manifest and goes on.",
            ) from bad.error


def _is_out_of_memory(error: BaseException) -> bool:
    """That is the machine's fault, and no reason to drop a sample."""
    is_cause = isinstance(error.__cause__, MemoryError | torch.OutOfMemoryError)
    return is_cause or "can't allocate memory" in str(error)


def check_replay(path: Path, tensors: Mapping[str, torch.Tensor], recipe: Recipe) -> None:
    """Raises unless the tensors are the shard's, but for rounding.

    Other hardware rounds otherwise. The activations show that, since no loss changes them.
    """
    with opened(path, "pt") as file:
        stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    # A histogram's counts jump with the last bit, and its moments are compared anyway.
    keys = [key for key in stored | dict(tensors) if not key.startswith("bins/")]
    activations = [key for key in keys if _name(key).startswith("act/")]
    is_same_machine = not str(recipe.pool).startswith("function:") and all(
        key in stored and key in tensors and same_bits(stored[key], tensors[key])
        for key in activations
    )
    for key in keys:
        old, new = stored.get(key), tensors.get(key)
        if old is not None and new is not None and is_same_machine and old.element_size() < 4:
            old, new = old.float(), new.float()  # The stored dtype's tolerance would hide a change.
        if old is None or new is None or not measure(old, new, Tolerance(same_dtype=True)).ok:
            raise InputError(
                f"this job gives another {_name(key)!r} than {str(path)!r} holds",
                f"A function or an operator has changed, or something that it reads. {START_OVER}",
            )


def _name(key: str) -> str:
    return key.partition("/")[2]
