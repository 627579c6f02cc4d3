"""The inputs that an artefact is tried on: those given, and the same at other sizes."""

from typing import Any

import torch
from msgspec import Struct

from pt2kit._backends.catalog import BuiltIn
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._ir.sizes import Constraints, Sizes
from pt2kit._ir.symbolic import Symbol, symbols
from pt2kit._runtime.inputs import check_inputs, restrided
from pt2kit._runtime.tensors import spec_of


class TrialInputs(Struct, frozen=True, eq=False):
    """A program's flat inputs, and a phrase that follows "it fails", such as "with x:0 = 3"."""

    label: str
    leaves: list[Any]
    samples: int = 0  # how many of a dataset's it holds


def size_names(program: Program) -> dict[str, str]:
    """Each dynamic size's symbol, with the first axis that has it, as `input_ids:1`."""
    constraints = Constraints.of(program)
    names: dict[str, str] = {}
    for position, axis, term in constraints.dims:
        for symbol in sorted(symbols(term)):
            names.setdefault(symbol, f"{constraints.names[position]}:{axis}")
    return names


def size_limits(program: Program, backend: BuiltIn | None) -> Sizes:
    """Where a back end needs an upper bound and a size has none, it takes the one at export."""
    if backend is None or not backend.needs_upper_bounds:
        return {}
    constraints = Constraints.of(program)
    bounded = {str(term) for term, _, high in constraints.ranges if high is not None}
    return {s: n for s, n in constraints.example_sizes().items() if s not in bounded}


def other_sizes(program: Program, given: TrialInputs, limits: Sizes) -> list[TrialInputs]:
    """The inputs at larger sizes, at smaller ones and at the smallest, within `limits`.

    Every size moves in each case, and by its own amount, so that a back end which confuses two of
    them is caught. Each takes the first of its candidates that the ranges and guards allow.
    """
    constraints = Constraints.of(program)
    start = constraints.check([spec_of(leaf) for leaf in given.leaves])
    found: list[Sizes] = []
    for direction in ("larger", "smaller", "smallest"):
        sizes = dict(start)
        for rank, symbol in enumerate(sorted(start)):
            candidates = _candidates(direction, int(start[symbol]), rank)
            allowed = (n for n in candidates if n <= limits.get(symbol, n))
            valid = (n for n in allowed if _allows(constraints, sizes | {symbol: n}))
            sizes[symbol] = next(valid, start[symbol])
        if sizes != start and sizes not in found:
            found.append(sizes)
    cases = (_at_sizes(program, given, sizes) for sizes in found)
    return [case for case in cases if case is not None]


def _candidates(direction: str, size: int, rank: int) -> list[int]:
    if direction == "larger":
        return [*range(size + 1 + 2 * rank, 2 * size + 66), *range(size + 2 * rank, size, -1)]
    if direction == "smaller":
        return [*range(size - 1 - rank, 1, -1), *range(max(2, size - rank), size)]
    return list(range(1, size))


def _allows(constraints: Constraints, sizes: Sizes) -> bool:
    try:
        constraints.check(constraints.specs_at(sizes))
    except InputError:
        return False
    return True


def _at_sizes(program: Program, given: TrialInputs, sizes: Sizes) -> TrialInputs | None:
    constraints = Constraints.of(program)
    leaves = []
    for leaf, spec in zip(given.leaves, constraints.specs_at(sizes), strict=True):
        if isinstance(leaf, torch.Tensor):
            leaves.append(_resized(leaf, spec.sizes))
        else:
            leaves.append(spec.value if spec.kind == "int" else leaf)
    leaves = restrided(program, leaves) or leaves
    try:
        check_inputs(program, leaves)
    except InputError:
        return None
    shown: dict[object, str] = {}
    for position, axis, term in constraints.dims:
        if isinstance(term, Symbol) or not symbols(term) <= shown.keys():
            leaf = leaves[position]
            size = leaf.shape[axis] if isinstance(leaf, torch.Tensor) else leaf
            shown.setdefault(str(term), f"{constraints.names[position]}:{axis} = {size}")
    return TrialInputs(f"with {', '.join(shown.values())}", leaves)


def _resized(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The tensor cut or repeated, so that ids, masks and indices stay valid."""
    if tensor.numel() == 0:
        return tensor.new_zeros(shape)
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) % old)
            if tensor.is_floating_point() and new > old and tensor.frac().any():
                tensor.narrow(axis, old, new - old).mul_(0.75)  # Equal rows would hide a mix-up.
    return tensor


def other_layouts(program: Program, case: TrialInputs) -> list[TrialInputs]:
    """The same values as they lay in memory at export, and contiguous, where those differ."""
    found = []
    if (as_exported := restrided(program, case.leaves)) is not None:
        found.append(TrialInputs(f"{case.label}, laid out as at export", as_exported))
    tensors = [leaf for leaf in as_exported or case.leaves if isinstance(leaf, torch.Tensor)]
    if not all(tensor.is_contiguous() for tensor in tensors if tensor.layout is torch.strided):
        leaves = [v.contiguous() if isinstance(v, torch.Tensor) else v for v in case.leaves]
        found.append(TrialInputs(f"{case.label}, made contiguous", leaves))
    return found
