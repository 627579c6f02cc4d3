"""Hashes that tell whether a resumed job has the same program, functions and data.

A function's hash can't cover all that it reads, so `replay` judges it by what it computes too.
"""

import functools
import inspect
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
import xxhash

from pt2kit._interpret.record.part_dataset_objective import RowObjective
from pt2kit._data.datasets.rows import Bad
from pt2kit._data.datasets.rows import Rows
from pt2kit._data.datasets.rows import raw_bytes
from pt2kit._ir.graph.nodes import Subgraph
from pt2kit._ir.program import Program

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


def describe(option: Any) -> str | None:
    """Text as it is. A function by its source, and by the plain values that are bound to it."""
    if option is None or isinstance(option, str):
        return option
    return f"function:{xxhash.xxh3_64_hexdigest(ascii(_facts(option, 3)).encode())}"


def _facts(value: Any, depth: int) -> Any:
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
