"""An `if` whose test the trace may not know."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch

from pt2kit._export.repair.control_flow.blocks import (
    UNSET,
    Block,
    BlockRun,
    DynamicList,
    ListPart,
    Variables,
    are_alike,
    called,
    dtype_of,
    extended,
    is_same,
    own_containers,
    purely,
)
from pt2kit._torch import live_graph, subgraphs, tracing
from pt2kit._torch.containers import flatten, unflatten
from pt2kit._torch.subgraphs import Tensors, fresh


def truth(value: Any) -> Any:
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
    unknown = []
    for operand in operands:
        test = truth(operand())
        if test is is_or:
            return is_or
        if not isinstance(test, bool):
            unknown.append(test)
    join = torch.logical_or if is_or else torch.logical_and
    return reduce(join, unknown) if unknown else not is_or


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
    calls = [partial(purely, arm) for arm in arms]
    test = truth(test)
    if isinstance(test, bool):
        return list(called(arms[0] if test else arms[1], before).values())
    return list(traced_branch(test, calls, before, lists, dead).values())


def choice(test: object, *arms: Callable[[], object]) -> object:
    """A conditional expression."""
    blocks = [lambda value, arm=arm: {"value": arm()} for arm in arms]
    (value,) = branch(test, blocks, {}, ["value"])
    if value is UNSET:
        raise ValueError("the two values of a conditional expression are of different sorts")
    return value


def picked(beats: str, first: Any, second: Any) -> torch.Tensor:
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
        if structure == other and all(are_alike(*pair) for pair in differing):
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

    def arm(side: int, *operands: Any) -> Tensors:
        given = dict(zip(captured, operands, strict=True))
        given |= {key: fresh(given[key]) for key in written}
        results = runs[side].traced.run((), given)
        chosen = []
        for pair in pairs:
            if pair[side] is None:
                like = pair[1 - side]
                chosen.append(torch.zeros(0, *like.shape[1:], dtype=like.dtype, device=like.device))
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
            leaf = a if is_same(a, b) else next(remaining)
            leaves.append(leaf.item() if leaf is not a and dtype_of(a) else leaf)
        after[name] = unflatten(leaves, structure)
    for name, kind in kinds:
        after[name] = extended(after[name], [ListPart(kind, next(remaining))])
    for tensor in written.values():
        tensor.copy_(next(remaining))
    return after
