"""A `for` whose count the trace may not know."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from msgspec import Struct

from pt2kit._export.repair.control_flow.blocks import (
    UNSET,
    Block,
    BlockRun,
    DynamicList,
    ListPart,
    Variables,
    called,
    extended,
    have_one_shape,
    is_dynamic,
    is_same,
    own_containers,
    purely,
)
from pt2kit._export.repair.control_flow.conditions import traced_branch, truth
from pt2kit._torch import live_graph, subgraphs, tracing
from pt2kit._torch.containers import flatten, unflatten
from pt2kit._torch.subgraphs import Tensors, TracedBlock, fresh


class _Items(Struct):
    """What a loop goes through, if the trace doesn't know the `count`."""

    count: Any
    at: Callable[[Any], object]


class _Chosen(Struct):
    """Some of a known list of `candidates`: those at which `mask` is true."""

    mask: torch.Tensor
    at: Callable[[int], object]


class _Pieces(Struct):
    """A split along a dynamic size: the `whole` pieces, and then the `rest`, if there is one."""

    whole: _Items
    rest: _Items


def _pieces(tensor: torch.Tensor, length: int, dim: int = 0) -> _Pieces:
    total = tensor.shape[dim]

    def run_of(count: int, start: int, size: int) -> _Items:
        places = torch.arange(_as_data(size, least=1), device=tensor.device) + start
        return _Items(
            _as_data(count, least=0),
            lambda i: tensor.index_select(dim, places + i * places.shape[0]),
        )

    rest = total % length
    return _Pieces(
        whole=run_of(total // length, 0, length),
        rest=run_of(torch.sym_min(rest, 1), total - rest, torch.sym_max(rest, 1)),
    )


def _as_data(number: int, least: int) -> int:
    """The same number, with no example for torch to draw guards from."""
    if not is_dynamic(number):
        return number
    hidden: int = torch.sym_int(torch.scalar_tensor(number, dtype=torch.int64).item())
    tracing.assume(hidden >= least)
    return hidden


def items(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, for `range`, `enumerate` and the like, with a dynamic length left open."""
    if function is range:
        numbers: list[Any] = [arg.item() if live_graph.is_traced(arg) else arg for arg in args]
        if not any(map(is_dynamic, numbers)):
            return range(*numbers)
        start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
        count = torch.sym_max((stop - start + step - (1 if step > 0 else -1)) // step, 0)
        return _Items(stop if len(numbers) == 1 else count, lambda i: start + i * step)
    if function is torch.unbind:
        return _rows(args[0].movedim(args[1] if args[1:] else 0, 0))
    if function in (torch.chunk, torch.split):
        tensor, size, dim = (*args, 0)[:3]
        if not isinstance(tensor, torch.Tensor):
            return getattr(tensor, function.__name__)(*args[1:])
        if isinstance(size, list | tuple) or not is_dynamic(tensor.shape[dim]):
            return function(*args)
        if function is torch.chunk:
            size = (tensor.shape[dim] + size - 1) // size
        return _pieces(tensor, size, dim)
    if function is torch.Tensor.tolist:
        if (mask := subgraphs.nonzero_mask(args[0])) is not None and args[0].dim() == 1:
            return _Chosen(mask, lambda index: index)
        own = _rows(args[0])
        if isinstance(own, _Items):
            return _Items(own.count, lambda i: args[0][i].tolist())
        return args[0].tolist()
    parts: list[Any] = [_rows(arg) for arg in args]
    if not isinstance(parts[0], _Items):
        return function(*args)
    first = parts[0]
    if function is enumerate:
        return _Items(first.count, lambda i: (i + sum(args[1:]), first.at(i)))
    if function is reversed:
        return _Items(first.count, lambda i: first.at(first.count - 1 - i))
    if function is not zip:
        raise TypeError(f"{function} can't take a dynamic length")
    count = reduce(torch.sym_min, (part.count for part in parts))
    return _Items(count, lambda i: tuple(part.at(i) for part in parts))


def _rows(value: object) -> object:
    if isinstance(value, torch.Tensor) and is_dynamic(value.shape[0]):
        return _Items(value.shape[0], partial(value.select, 0))
    return value


def loop(
    source: object,
    body: Block,
    scope: Mapping[str, object],
    names: Sequence[str],
    lists: Sequence[str] = (),
    dead: Sequence[str] = (),
) -> list[object]:
    """The values of `names` after a `for`."""
    variables = {name: scope.get(name, UNSET) for name in names}
    if live_graph.is_traced(source) and (mask := subgraphs.nonzero_mask(source)) is not None:
        shape, device = source.shape[1:], source.device
        source = _Chosen(mask, lambda index: torch.tensor(index, device=device).reshape(shape))
    source = _rows(source)
    if isinstance(source, _Items):
        variables = _repeated(source, partial(purely, body), variables, lists)
    elif isinstance(source, _Pieces):
        for part in (source.whole, source.rest):
            variables = _repeated(part, partial(purely, body), variables, lists)
    elif isinstance(source, _Chosen):
        # Each candidate gets a branch of its own, in which it is a constant that can pick a module.
        def step(index: int, before: Variables) -> Variables:
            return purely(body, before, source.at(index))

        for index in range(source.mask.shape[0]):
            arms: list[Callable[[Variables], Variables]] = [partial(step, index), dict]
            variables = traced_branch(source.mask[index], arms, variables, lists, dead)
    else:
        assert isinstance(source, Iterable)
        for item in source:
            variables = called(body, variables, item)
    return list(variables.values())


def collected(source: object, element: Callable[[object], object]) -> object:
    """A list comprehension."""

    def body(item: object, found: list[object]) -> Variables:
        found.append(element(item))
        return {"found": found}

    return loop(source, body, {"found": []}, ["found"], ["found"])[0]


def _repeated(
    source: _Items, body: Callable[..., Variables], before: Variables, lists: Sequence[str]
) -> Variables:
    """One step is traced again and again, until it hands on each variable that it changes."""
    plain = {name: value for name, value in before.items() if name not in lists}

    def step(given: Variables, empty: Variables, index: torch.Tensor) -> Variables:
        number = index.item()
        tracing.assume(number >= 0)
        after = body(own_containers(given) | empty, source.at(number))
        return {name: after[name] for name in plain}

    carried: Variables = {}
    fixed = dict(plain)

    def block(empty: Variables, index: torch.Tensor, *given: torch.Tensor) -> Variables:
        return step(fixed | unflatten(list(given), flatten(carried)[1]), empty, index)

    is_settled = False
    while not is_settled:
        leaves, layout = flatten(carried)
        first = [fresh(leaf) for leaf in leaves]
        run = BlockRun(block, lists, [torch.zeros((), dtype=torch.int64), *first])
        is_settled = True
        for name, value in (fixed | carried).items():
            (old, structure), (new, other) = flatten(value), flatten(run.variables[name])
            pairs = list(zip(old, new, strict=False))
            can_carry = structure == other and all(_can_carry(*pair) for pair in pairs)
            is_unchanged = structure == other and all(is_same(*pair) for pair in pairs)
            if value is UNSET or (can_carry if name in carried else is_unchanged):
                continue
            is_settled = False
            if can_carry:
                carried[name] = fixed.pop(name)
            else:  # The body then fails if it reads the variable before it sets it.
                carried.pop(name, None)
                fixed[name] = UNSET
    written = run.traced.written
    shared = {key: value for key, value in run.traced.captured.items() if key not in written}
    handed_on = flatten({name: run.variables[name] for name in carried})[0]
    appended = {name: own for name, own in run.appended.items() if own}
    first += [fresh(tensor) for tensor in written.values()]

    def once(index: torch.Tensor, state: Tensors, operands: Sequence[object]) -> Tensors:
        given = dict(zip(written, map(fresh, state[len(leaves) :]), strict=True))
        given |= dict(zip(shared, operands, strict=True))  # type: ignore[arg-type]
        results = run.traced.run([index, *state[: len(leaves)]], given)
        made = [run.picked(results, leaf) for leaf in handed_on] + [given[key] for key in written]
        for own in appended.values():
            made.append(torch.stack([run.picked(results, item) for item in own]))
        return made

    stacks = list(appended.values())
    results = _iterated(once, source.count, first, [*shared.values()], stacks)
    after = before | fixed | unflatten(list(results[: len(leaves)]), layout)
    for tensor, last in zip(written.values(), results[len(leaves) :], strict=False):
        tensor.copy_(last)
    for name, stacked in zip(appended, results[len(first) :], strict=True):
        after[name] = extended(before[name], [ListPart("rows", stacked.flatten(0, 1))])
    return dict(after)


def _can_carry(old: object, new: object) -> bool:
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return have_one_shape(old, new)
    return False


def _iterated(
    once: Callable[..., Tensors],
    count: int,
    first: Tensors,
    shared: Tensors,
    stacks: Sequence[Tensors],
) -> Tensors:
    """Only a scan can stack results, and only a while_loop can run no step at all.

    `stacks` are the items that one step appends to each list.
    """
    size, zero = len(first), torch.zeros((), dtype=torch.int64)
    if stacks:
        return _stacking(once, count, first, shared, stacks)

    def body(index: torch.Tensor, *rest: torch.Tensor) -> Tensors:
        return (index + 1, *once(index, rest[:size], rest[size:-1]))

    end = torch.scalar_tensor(count, dtype=torch.int64)
    return subgraphs.while_loop(lambda *v: v[0] < v[-1], body, [zero, *first], [*shared, end])[1:]


def _stacking(
    once: Callable[..., Tensors],
    count: int,
    first: Tensors,
    shared: Tensors,
    stacks: Sequence[Tensors],
) -> Tensors:
    """A scan. If the count comes from data it may be 0, and a branch then goes around the scan."""
    size = len(first)

    def step(steps: torch.Tensor, *rest: torch.Tensor) -> Tensors:
        return [steps + 1, *once(rest[size], rest[:size], rest[size + 1 :])]

    def scanned(indices: torch.Tensor, *given: torch.Tensor) -> Tensors:
        start = [torch.zeros((), dtype=torch.int64), *given[:size]]
        return subgraphs.scan(step, start, [indices], given[size:])[1:]

    if tracing.example_value(count) is not None:
        return scanned(torch.arange(count), *first, *shared)

    # Both arms give each stack as a vector, since torch would put guards on any other's strides.
    def some_steps(*given: torch.Tensor) -> Tensors:
        results = scanned(*given)
        return tuple(map(fresh, [*results[:size], *(own.flatten() for own in results[size:])]))

    def no_step(_: torch.Tensor, *given: torch.Tensor) -> Tensors:
        empty = [torch.zeros(0, dtype=own[0].dtype, device=own[0].device) for own in stacks]
        return (*map(fresh, given[:size]), *empty)

    operands = [torch.arange(torch.sym_max(count, 1)), *first, *shared]
    results = subgraphs.cond(truth(count), [some_steps, no_step], operands)
    pairs = zip(results[size:], stacks, strict=True)
    return [*results[:size], *(flat.view(count, len(own), *own[0].shape) for flat, own in pairs)]


def as_list(value: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor) and is_dynamic(value.shape[0]):
        return DynamicList([ListPart("rows", value)])
    return list(value)


def extreme(choose: Callable[[int, int], int], numbers: Iterable[int]) -> int:
    """`min` or `max` of a sequence of sizes."""
    return reduce(choose, numbers)


def while_loop(
    cond_fn: Callable[..., object], body_fn: Callable[..., Tensors], carried_inputs: Tensors
) -> Tensors:
    """The model's own torch.while_loop."""
    first, size = list(map(fresh, carried_inputs)), len(carried_inputs)
    test = TracedBlock(lambda *given: [torch.as_tensor(truth(cond_fn(*given)))], first)
    body = TracedBlock(body_fn, list(map(fresh, first)))
    if test.written or body.written:
        raise ValueError("a while_loop writes to a tensor that it doesn't carry")
    shared = test.captured | body.captured

    def run(block: TracedBlock, *given: torch.Tensor) -> Tensors:
        results = block.run(given[:size], dict(zip(shared, given[size:], strict=True)))
        return tuple(map(fresh, results))

    goes_on, step = (lambda *given: run(test, *given)[0]), partial(run, body)
    return subgraphs.while_loop(goes_on, step, first, [*shared.values()])
