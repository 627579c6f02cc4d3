"""Upper bounds for the sizes that have none, where a back end plans its memory ahead."""

import dataclasses
from collections.abc import Mapping

from pt2kit._data.decoder import cache_inputs
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import symbols
from pt2kit._judge.backends.catalog import BuiltIn

_BATCH = 32
_LENGTH = 1024
_CACHE = 2048
_PIECE = 128  # With a cache, a longer prompt is read in several calls.
_LARGEST_VALUE = 128 << 20  # bytes


def size_limits(program: Program, backend: BuiltIn | None) -> dict[str, int]:
    """The limit for each symbol that needs one. None is below its size at export."""
    if backend is None or not backend.needs_upper_bounds:
        return {}
    return program.memo("size limits", lambda: _chosen_limits(program))


def within_limits(program: Program, limits: Mapping[str, int]) -> Program:
    if not limits:
        return program
    ranges = dict(program.ranges)
    for symbol in limits.keys() & Constraints.of(program).example_sizes().keys():
        ranges[symbol] = (ranges.get(symbol, (2, None))[0], limits[symbol])
    return dataclasses.replace(program, ranges=ranges)


def _chosen_limits(program: Program) -> dict[str, int]:
    """The usual limits, of which the most generous is halved until no value is too large."""
    constraints = Constraints.of(program)
    examples = {symbol: int(size) for symbol, size in constraints.example_sizes().items()}
    bounds = {str(term): high for term, _, high in constraints.ranges if high is not None}
    caches = {port.name for port in cache_inputs(program)}
    limits: dict[str, int] = {}
    for position, axis, term in constraints.dims:
        name = constraints.names[position]
        usual = _BATCH if axis == 0 and len(constraints.specs[position].shape) > 1 else _LENGTH
        if caches and axis:
            usual = _PIECE if name.endswith("input_ids") else _CACHE
        for symbol in sorted(symbols(term) - bounds.keys() - limits.keys()):
            limits[symbol] = max(usual, examples[symbol])
    flow = program.flow
    specs = {flow.spec(name) for name in flow.values if flow.is_tensor(name)} if limits else ()
    growing = [spec for spec in specs if any(symbols(size) & limits.keys() for size in spec.shape)]
    while max((s.at(bounds | limits).nbytes for s in growing), default=0) > _LARGEST_VALUE:
        symbol = max(limits, key=lambda own: limits[own] / max(examples[own], 1))
        if limits[symbol] <= max(examples[symbol], 1):
            break
        limits[symbol] = max(limits[symbol] // 2, examples[symbol])
    return limits
