"""An `if` whose test the trace may not know."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from msgspec import Struct

from pt2kit._export.repair.control_flow.blocks import (
    UNSET,
    Block,
    BlockRun,
    DynamicList,
    ListPart,
    NumberOrTensor,
    Variables,
    are_alike,
    called,
    cells_of,
    dtype_of,
    extended,
    is_same,
    own_containers,
    purely,
)
from pt2kit._torch import live_graph, subgraphs, tracing
from pt2kit._torch.containers import flatten, unflatten
from pt2kit._torch.modes import write_count
from pt2kit._torch.subgraphs import Tensors, fresh

Truth = bool | torch.Tensor


def truth(value: object) -> Truth:
    """A Python bool if the trace knows it, and else a tensor."""
    if isinstance(value, DynamicList):
        value = value.length()
    if isinstance(value, tracing.SYMBOLIC):
        test: Any = value if isinstance(value, torch.SymBool) else value != 0
        known = tracing.known_truth(test)
        return torch.scalar_tensor(test, dtype=torch.bool) if known is None else known
    if live_graph.is_traced(value) and live_graph.constant_of(value) is None:
        return value.reshape(()) != 0
    return bool(value)


def negation(value: object) -> object:
    test = truth(value)
    return not test if isinstance(test, bool) else ~test


def junction(is_or: bool, *operands: Callable[[], object]) -> object:
    """The truth of `and` or `or`. It stops at the first operand that is known to decide it."""
    so_far: Truth = not is_or
    for operand in operands:
        is_first = isinstance(so_far, bool)
        test = truth(operand()) if is_first else _joined(is_or, so_far, operand)
        if test is is_or:
            return is_or
        if not isinstance(test, bool):
            so_far = test
    return so_far


def _joined(is_or: bool, earlier: Truth, operand: Callable[[], object]) -> Truth:
    """The truth of both, or the operand's own if that is known.

    One that reads a tensor runs only if it is needed, since `n > 0 and x.max() > 0` counts on that.
    """
    assert isinstance(earlier, torch.Tensor)
    run = BlockRun(lambda _: {"test": truth(operand())}, ())
    if isinstance(known := run.variables["test"], bool):
        return known
    if not any(isinstance(value, torch.Tensor) for value in run.traced.captured.values()):
        later = torch.as_tensor(truth(operand()))
        return earlier | later if is_or else earlier & later
    is_needed = ~earlier if is_or else earlier
    return truth(choice(is_needed, lambda: truth(operand()), lambda: torch.full((), is_or)))


def flag(is_or: bool, *operands: Callable[[], object]) -> object:
    """The value of `and` or `or`, outside a test. An unknown operand must be a test of sizes."""
    first, *rest = operands
    value = first()
    if not rest:
        return value
    if not isinstance(value, torch.SymBool):
        return value if bool(value) is is_or else flag(is_or, *rest)
    later = flag(is_or, *rest)
    if not isinstance(later, bool | torch.SymBool):
        return value if bool(value) is is_or else later
    return value | later if is_or else value & later


def branch(
    test: object,
    arms: Sequence[Block],
    scope: Mapping[str, object],
    names: Sequence[str],
    lists: Sequence[str] = (),
    dead: Sequence[str] = (),
) -> list[object]:
    """The values of `names` after an `if`. Nothing reads those that are `dead`."""
    before = {name: scope.get(name, UNSET) for name in names}
    known = truth(test)
    if isinstance(known, bool):
        return list(called(arms[0] if known else arms[1], before).values())
    calls: list[Callable[[Variables], Variables]] = [partial(purely, arm) for arm in arms]
    if equal := _equal_sizes(test, arms, before):
        calls[equal.arm] = partial(equal.run, arms[equal.arm])
    return list(traced_branch(known, calls, before, lists, dead, equal).values())


class EqualSizes(Struct):
    """Two sizes that are equal in one `arm`, as an image's sides are after `if h == w`.

    Torch can't be told a fact for one arm, and `x + x.T` there would put a guard on the whole
    program. So that arm gets copies of its tensors whose axes have the `new` size for the `old`.
    """

    arm: int
    old: int
    new: int

    def run(self, block: Block, variables: Variables) -> Variables:
        cells = cells_of(block)
        outer = [cell.cell_contents for cell in cells]
        originals = [own for own in (*outer, *variables.values()) if live_graph.is_traced(own)]
        copies = {id(own): self._renamed(own) for own in originals}
        writes = {key: write_count(copy) for key, copy in copies.items()}

        def stand_in(value: object) -> object:
            return self.new if _is_size(value, self.old) else copies.get(id(value), value)

        try:
            for cell, value in zip(cells, outer, strict=True):
                cell.cell_contents = stand_in(value)
            after = purely(block, {name: stand_in(value) for name, value in variables.items()})
        finally:
            for cell, value in zip(cells, outer, strict=True):
                cell.cell_contents = value
        for original in originals:
            copy = copies[id(original)]
            if copy is not original and write_count(copy) != writes[id(original)]:
                original.copy_(self.shaped_as(original, copy))
        untouched = {id(copies[id(own)]): own for own in originals}
        return {name: untouched.get(id(value), value) for name, value in after.items()}

    def _renamed(self, tensor: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(tensor.shape):
            if _is_size(size, self.old):
                tensor = _with_size(tensor, axis, self.new)
        return tensor

    def shaped_as(
        self, wanted: torch.Tensor, tensor: torch.Tensor, source: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The tensor with `wanted`'s sizes, where it or its `source` has the equal ones."""
        shape = (tensor if source is None else source).shape
        for axis, (size, own) in enumerate(zip(wanted.shape, shape, strict=True)):
            for a, b in ((self.old, self.new), (self.new, self.old)):
                if _is_size(size, a) and _is_size(own, b):
                    tensor = _with_size(tensor, axis, a)
        return tensor


def _equal_sizes(test: object, arms: Sequence[Block], before: Variables) -> EqualSizes | None:
    values = [*(cell.cell_contents for arm in arms for cell in cells_of(arm)), *before.values()]
    sizes = [size for own in values if isinstance(own, torch.Tensor) for size in own.shape]
    found = tracing.equated(test, sizes)
    if found is None:
        return None
    is_when_true, old, new = found
    return EqualSizes(arm=0 if is_when_true else 1, old=old, new=new)


def _is_size(value: object, size: int) -> bool:
    """Whatever the inputs are. Comparing the two themselves would add a guard."""
    return type(value) is type(size) and str(value) == str(size)


def _with_size(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """A copy, given that the axis has this size when it runs. A slice would add a guard."""
    return tensor.index_select(axis, torch.arange(size, device=tensor.device))


def choice(test: object, *arms: Callable[[], object]) -> object:
    """A conditional expression."""

    def giving(arm: Callable[[], object]) -> Block:
        return lambda value: {"value": arm()}

    (value,) = branch(test, list(map(giving, arms)), {}, ["value"])
    if value is UNSET:
        raise ValueError("the two values of a conditional expression are of different sorts")
    return value


def picked(beats: str, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Python's `min` or `max` of two, of which one is a tensor. The first wins a tie or a NaN."""
    wins = second > first if beats == "max" else second < first
    return torch.where(wins, second, first)


def cond(
    pred: object,
    true_fn: Callable[..., object],
    false_fn: Callable[..., object],
    operands: Sequence[object] = (),
) -> object:
    """The model's own torch.cond."""
    return choice(pred, partial(true_fn, *operands), partial(false_fn, *operands))


def traced_branch(
    test: torch.Tensor,
    arms: Sequence[Callable[[Variables], Variables]],
    before: Variables,
    lists: Sequence[str],
    dead: Sequence[str],
    equal: EqualSizes | None = None,
) -> Variables:
    """Trace both arms, and let the graph pick each value in which they differ."""

    def traced(arm: Callable[[Variables], Variables]) -> BlockRun:
        def block(empty: Variables) -> Variables:
            after = arm(own_containers(before) | empty)
            return {name: after[name] for name in before if name not in (*lists, *dead)}

        return BlockRun(block, lists)

    runs = [traced(arm) for arm in arms]
    pairs: list[tuple[Any, Any]] = []  # What each arm gives for one result. None is "no rows".
    trees = {}
    for name in runs[0].variables:
        (ours, structure), (theirs, other) = (flatten(run.variables[name]) for run in runs)
        differing = [pair for pair in zip(ours, theirs, strict=False) if not is_same(*pair)]
        if structure == other and all(
            are_alike(*pair) or _filled(*pair) is not None for pair in differing
        ):
            trees[name] = ours, theirs, structure
            pairs += differing
    kinds: list[tuple[str, str]] = []
    for name in lists:
        ours, theirs = (run.appended[name] for run in runs)
        for index in range(max(len(ours), len(theirs))):
            pair = [own[index] if index < len(own) else None for own in (ours, theirs)]
            pairs.append((pair[0], pair[1]))
            kinds.append((name, "item" if index < min(len(ours), len(theirs)) else "optional"))
    captured = runs[0].traced.captured | runs[1].traced.captured
    written = runs[0].traced.written | runs[1].traced.written

    def arm(side: int, *operands: torch.Tensor) -> Tensors:
        given = dict(zip(captured, operands, strict=True))
        given |= {key: fresh(given[key]) for key in written}
        results = runs[side].traced.run((), given)
        chosen = []
        for pair in pairs:
            if pair[side] is None:
                like = pair[1 - side]
                chosen.append(torch.zeros(0, *like.shape[1:], dtype=like.dtype, device=like.device))
            elif dtype_of(pair[side]) and (like := _filled(*pair)) is not None:
                number = runs[side].picked(results, pair[side])
                chosen.append(fresh(number.to(like.device, like.dtype).expand(like.shape)))
            else:
                chosen.append(runs[side].picked(results, pair[side]))
        return (*chosen, *(given[key] for key in written))

    results: Tensors = ()
    if pairs or written:
        results = subgraphs.cond(test, [partial(arm, 0), partial(arm, 1)], [*captured.values()])
    remaining = iter(results)
    after = dict.fromkeys(before, UNSET) | {name: before[name] for name in lists}
    for name, (ours, theirs, structure) in trees.items():
        leaves = []
        for a, b in zip(ours, theirs, strict=True):
            leaves.append(a if is_same(a, b) else _merged(next(remaining), (a, b), equal))
        after[name] = unflatten(leaves, structure)
    for name, kind in kinds:
        after[name] = extended(after[name], [ListPart(kind, next(remaining))])
    for tensor in written.values():
        tensor.copy_(next(remaining))
    return after


def _filled(a: object, b: object) -> torch.Tensor | None:
    """If one is a number and the other a tensor of floats, which can stand for it: that tensor."""
    for number, tensor in ((a, b), (b, a)):
        if dtype_of(number) and isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            return tensor
    return None


def _merged(result: torch.Tensor, pair: tuple[object, object], equal: EqualSizes | None) -> object:
    """What the code after a branch gets, for the `result` that the graph picked from the `pair`."""
    if _filled(*pair) is not None:
        return NumberOrTensor(result)
    if dtype_of(pair[0]):
        return result.item()
    if equal:  # Torch would take a size in which the arms seem to differ for an unknown one.
        own, other = pair[equal.arm], pair[1 - equal.arm]
        assert isinstance(own, torch.Tensor)
        assert isinstance(other, torch.Tensor)
        return equal.shaped_as(other, result, source=own)
    return result
