"""Collects batches into shards and writes them, with the hashes that a resumed job checks."""

import functools
import inspect
import itertools
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
import xxhash

from pt2kit._data.datasets.rows import Bad, Rows, raw_bytes
from pt2kit._interpret.record.batch_capture import RowObjective
from pt2kit._interpret.record.folder import NOTE_KEY, ShardNote, Skipped, write_durably
from pt2kit._interpret.record.reducer import Reduced
from pt2kit._interpret.record.statistics import Tally
from pt2kit._ir.graph.nodes import Subgraph
from pt2kit._ir.program import Program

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


# Hashes that tell whether a resumed job has the same program, functions and data.
#
# A function's hash can't cover all that it reads, so `replay` judges it by what it computes too.


_PLAIN = (int, float, str, type(None))


def program_hash(program: Program) -> str:
    """Of the graph and the weights, so it survives copying or renaming the archive."""
    program.check_unchanged()
    digest = xxhash.xxh3_128()
    for graph in program.graph.walk():
        for node in graph.nodes:
            operands = [v.name if type(v) is Subgraph else v for v in node.operands]
            names = [argument.name for argument in node.arguments]
            digest.update(ascii((node.target, names, operands, node.results)).encode())
        digest.update(ascii((graph.inputs, graph.outputs)).encode())
    seen: dict[Any, str] = {}
    for name, weight in program.weights.items():
        for leaf in weight.leaves() or [weight]:
            storage = leaf.pickled.storage if leaf.pickled else leaf.storage
            if storage not in seen:
                seen[storage] = xxhash.xxh3_128_hexdigest(storage.view())
            spec = leaf.spec
            facts = (name, str(spec), spec.stride, spec.storage_offset, seen[storage])
            digest.update(ascii(facts).encode())
    return f"xxh3:{digest.hexdigest()}"


def describe(option: object) -> str | None:
    """Text as it is. A function by its source, and by the plain values that are bound to it."""
    if option is None or isinstance(option, str):
        return option
    return f"function:{xxhash.xxh3_64_hexdigest(ascii(_facts(option, 3)).encode())}"


def _facts(value: object, depth: int) -> object:
    """Plain data that stands for a value, following functions `depth` levels down.

    Stores hold a hash of this, so a change here stops their resumes.
    """
    if isinstance(value, _PLAIN):
        return value
    if inspect.isfunction(value) or isinstance(value, RowObjective):
        parts = vars(value).get("described_by", ())
        if parts:
            return [part if type(part) is list else _facts(part, depth - 1) for part in parts]
    if isinstance(value, functools.partial):
        bound = (value.func, *value.args, *value.keywords.values())
        return [_facts(item, depth) for item in bound]
    if not inspect.isfunction(value) or not depth:
        return getattr(value, "__qualname__", type(value).__qualname__)
    facts = [_facts(default, depth - 1) for default in value.__defaults__ or ()]
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # The variable isn't set yet.
            facts.append(_facts(cell.cell_contents, depth - 1))
    if not str(value.__module__).startswith("pt2kit."):
        try:
            facts.append(inspect.getsource(value).strip())
        except OSError:
            code = value.__code__
            facts += [code.co_code, code.co_names, [_facts(c, 0) for c in code.co_consts]]
    return facts


class DataHash:
    def __init__(self, items: Iterable[Rows | Bad] = ()) -> None:
        self._digest = xxhash.xxh3_64()
        for item in items:
            self.add(item)

    def add(self, item: Rows | Bad) -> None:
        if isinstance(item, Rows):
            for value in (*item.inputs, *(item.extras[name] for name in sorted(item.extras))):
                if isinstance(value, torch.Tensor):
                    self._digest.update(str(tuple(value.shape)).encode())
                    self._digest.update(raw_bytes(value))
                else:
                    values = value if isinstance(value, list) else [value]
                    self._digest.update(ascii([_facts(v, 0) for v in values]).encode())

    def __str__(self) -> str:
        return self._digest.hexdigest()
