"""Collects batches into a shard, and writes shards while the next ones are computed."""

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch

from pt2kit._interpret.record.part_dataset_identity import DataHash
from pt2kit._interpret.record.reducer import Reduced
from pt2kit._interpret.record.folder import NOTE_KEY
from pt2kit._interpret.record.part_store_manifest import ShardNote
from pt2kit._interpret.record.part_store_manifest import Skipped
from pt2kit._interpret.record.part_store_manifest import write_durably
from pt2kit._interpret.record.statistics import Tally

_MOST_WAITING = 2


class OpenShard:
    def __init__(self, path: Path, recipe: str) -> None:
        self.data = DataHash()
        self.skipped: list[Skipped] = []
        self._path = path
        self._recipe = recipe
        self._samples: list[int] = []
        self._sizes: list[int] = []
        self._tensors: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._texts: dict[str, list[Any]] = defaultdict(list)
        self._tallies: dict[str, Tally] = defaultdict(Tally)

    def add(self, samples: list[int], reduced: Reduced) -> None:
        self._samples += samples
        self._sizes.append(len(samples))
        for name, value in reduced.values.items():
            if isinstance(value, list):
                self._texts[name] += value
            else:
                self._tensors[name].append(value)
        for name, values in reduced.counted.items():
            self._tallies[name].add(values.numpy())

    def take_tensors(self) -> dict[str, torch.Tensor]:
        """The shard's tensors as its file has them. The batches are let go of on the way."""
        tensors = {
            "0/sample": torch.tensor(self._samples, dtype=torch.int64),
            "0/batch_size": torch.tensor(self._sizes, dtype=torch.int64),
        }
        while self._tensors:
            name, parts = self._tensors.popitem()
            start = 0
            for _, alike in itertools.groupby(parts, lambda part: (part.shape[1:], part.dtype)):
                piece = tensors[f"{start}/{name}"] = torch.cat(list(alike))
                start += len(piece)
        for name, tally in self._tallies.items():
            moments, bins = map(torch.from_numpy, tally.saved())
            tensors |= {f"moments/{name}": moments, f"bins/{name}": bins}
        return tensors

    def write(self) -> None:
        tensors = self.take_tensors()
        skipped = tuple(sorted(self.skipped, key=lambda one: one.sample))
        counts = len(self._samples), len(self._sizes)
        note = ShardNote(self._recipe, str(self.data), *counts, skipped, dict(self._texts))
        metadata = {NOTE_KEY: json.dumps(msgspec.to_builtins(note))}
        write_durably(self._path, safetensors.torch.save(tensors, metadata))


@contextmanager
def background_writer() -> Iterator[Callable[[OpenShard], None]]:
    """Gives `write(shard)`, which waits only while the queue is full. All are written on exit."""
    queue: deque[Future[None]] = deque()

    def write(shard: OpenShard) -> None:
        while queue and (len(queue) >= _MOST_WAITING or queue[0].done()):
            queue.popleft().result()
        queue.append(thread.submit(shard.write))

    with ThreadPoolExecutor(1, "pt2kit-writer") as thread:
        yield write
        for waiting in queue:
            waiting.result()
