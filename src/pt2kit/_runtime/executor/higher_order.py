"""Higher-order operators: branches, loops, wrappers of one operator, `vmap` and `jvp`.

A branch or a loop takes the run, then its operands, and returns a flat list.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from pt2kit._ir.graph import control
from pt2kit._ir.graph.control import Control
from pt2kit._ir.graph.flow import Step
from pt2kit._runtime.executor.machine import Body, Run
from pt2kit._runtime.tensors import torch_constant
from pt2kit._torch.dispatcher import Kernel, call_with_out_dtype, transform_function
from pt2kit._torch.memory import is_fake


def runner(step: Step, layout: Control, bodies: list[Body]) -> Callable[..., list[object]]:
    """The function that runs a branch or loop, by calling its compiled bodies.

    In a fake run a test may have no value. Then both branches run, or one turn of the loop.
    """

    def cond(run: Run, test: object) -> list[object]:
        if _is_unknown(test):
            return [body(run.slots) for body in bodies][0]  # noqa: RUF015 (both are observed)
        return bodies[0 if test else 1](run.slots)

    def while_loop(run: Run, *carried: object) -> list[object]:
        state = list(carried)
        while True:
            (test,) = bodies[0](run.slots, *state)
            if _is_unknown(test):
                return bodies[1](run.slots, *state)
            if not test:
                return state
            state = bodies[1](run.slots, *state)

    def scan(run: Run, *operands: Any) -> list[Any]:
        count = len(layout.carried)
        state, sliced = list(operands[:count]), operands[count : count + len(layout.sliced)]
        if isinstance(length := sliced[0].shape[0], torch.SymInt):  # A fake run needs one row.
            results = bodies[0](run.slots, *state, *(tensor[0] for tensor in sliced))
            return results[:count] + [
                row.new_empty((length, *row.shape)) for row in results[count:]
            ]
        rows = []
        for index in range(length):
            results = bodies[0](run.slots, *state, *(tensor[index] for tensor in sliced))
            state = results[:count]
            rows.append(results[count:])
        if not rows:
            return state + _empty_results(step, layout, operands)
        columns = zip(*rows, strict=True)
        return state + [None if column[0] is None else torch.stack(column) for column in columns]

    def associative_scan(run: Run, *operands: Any) -> list[Any]:
        return _prefixes(partial(bodies[0], run.slots), list(operands[: len(layout.sliced)]))

    runners: dict[str, Callable[..., list[Any]]] = {
        control.COND: cond,
        control.WHILE: while_loop,
        control.ASSOCIATIVE_SCAN: associative_scan,
    }
    return runners.get(step.node.target, scan)  # A map is a scan that carries nothing.


def _prefixes(
    join: Callable[..., list[torch.Tensor]], items: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Each row joined with all before it, in the order that torch uses, so that it rounds alike.

    Joining neighbours halves the problem, and its solution is every odd row of the result. An even
    row is then the odd one before it, joined with its own item.
    """
    length = items[0].shape[0]
    if length < 2:
        return items
    odd = _prefixes(join, join(*(t[:-1:2] for t in items), *(t[1::2] for t in items)))
    even = join(*(t[: (length - 1) // 2] for t in odd), *(t[2::2] for t in items))
    results = [item.clone() for item in items]
    for result, odd_rows, even_rows in zip(results, odd, even, strict=True):
        result[1::2], result[2::2] = odd_rows, even_rows
    return results


def _empty_results(step: Step, layout: Control, operands: Sequence[Any]) -> list[Any]:
    """What a scan over no rows stacks. Its body never ran, so the shapes come from the file."""
    graph = step.scope.graph
    sizes: dict[str, Any] = {}
    for ref, value in zip((*layout.carried, *layout.sliced, *layout.shared), operands, strict=True):
        spec = graph.spec_of(ref)
        if isinstance(value, torch.Tensor):
            sizes.update(zip(map(str, spec.shape), value.shape, strict=False))
        else:
            sizes[str(spec.value)] = value
    like = operands[len(layout.carried)]
    results = []
    for ref in control.flat_results(step.node)[len(layout.carried) :]:
        spec = graph.spec_of(ref).at(sizes)
        is_tensor = spec.kind == "tensor" and spec.dtype
        dtype = torch_constant(spec.dtype) if is_tensor else None
        results.append(like.new_empty((0, *spec.shape[1:]), dtype=dtype) if is_tensor else None)
    return results


def _is_unknown(test: object) -> bool:
    """A fake run has shapes but no values."""
    return is_fake(test) or isinstance(test, torch.SymBool)


def with_effects(
    token: object, kernel: Kernel, /, *args: object, **kwargs: object
) -> tuple[object, ...]:
    if kernel.written:
        raise ValueError("an operator with effects may not write to its arguments")
    result = kernel.call(*args, **kwargs)
    return (token, *result) if isinstance(result, tuple) else (token, result)


def out_dtype(kernel: Kernel, dtype: torch.dtype, /, *args: object) -> tuple[object, ...]:
    if kernel.written:
        raise ValueError("out_dtype takes no operator that writes to its arguments")
    return (call_with_out_dtype(kernel, dtype, *args),)


def auto_functionalized(kernel: Kernel, /, **kwargs: object) -> tuple[object, ...]:
    copies = {name: _copy(kwargs.get(name)) for name in kernel.written}
    return (*_as_tuple(kernel.call(**kwargs | copies)), *copies.values())


def auto_functionalized_v2(kernel: Kernel, /, **kwargs: Any) -> tuple[object, ...]:
    """Each written argument is described as a view of one of `_all_bases`."""
    bases = _copy(kwargs.pop("_all_bases", []))

    def view(prefix: str) -> Any:
        index = kwargs.pop(f"{prefix}_base_index")
        if index is None:
            return None
        kwargs.pop(f"{prefix}_alias", None)
        if f"{prefix}_storage_offset" in kwargs:
            geometry = (
                kwargs.pop(f"{prefix}_{part}") for part in ("size", "stride", "storage_offset")
            )
            return bases[index].as_strided(*geometry)
        if f"{prefix}_slice_dim" in kwargs:
            bounds = (kwargs.pop(f"{prefix}_slice_{part}") for part in ("dim", "start", "end"))
            return torch.ops.aten.slice.Tensor(bases[index], *bounds)
        return bases[index]

    for name in kernel.written:
        if name not in kernel.lists:
            kwargs[name] = view(f"_{name}")
        elif (length := kwargs.pop(f"_{name}_length")) is None:
            kwargs[name] = None
        else:
            kwargs[name] = [view(f"_{name}_{index}") for index in range(length)]
    return (*_as_tuple(kernel.call(**kwargs)), *bases)


def _as_tuple(result: object) -> tuple[object, ...]:
    return result if isinstance(result, tuple) else (result,)


def _copy(value: Any) -> Any:
    """A copy at the same offset and strides, since views of it are given in those terms."""
    if not isinstance(value, torch.Tensor):
        return value and [_copy(item) for item in value]
    last = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    length = value.storage_offset() + last + 1 if value.numel() else 0
    flat = value.as_strided((length,), (1,), 0).clone()
    return flat.as_strided(value.shape, value.stride(), value.storage_offset() if length else 0)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "higher_order.with_effects": with_effects,
    "higher_order.out_dtype": out_dtype,
    "higher_order.auto_functionalized": auto_functionalized,
    "higher_order.auto_functionalized_v2": auto_functionalized_v2,
}


_CLOSERS = {
    "_vmap_increment_nesting": "_vmap_decrement_nesting",
    "_jvp_increment_nesting": "_jvp_decrement_nesting",
    "_enter_dual_level": "_exit_dual_level",
}
LEVEL_CHANGES = frozenset((*_CLOSERS, *_CLOSERS.values()))


def change_level(name: str, function: Callable[..., object], run: Run, *args: object) -> None:
    """Open a level and leave it to the run to close, or have the run close the last one."""
    if name not in _CLOSERS:
        run.leave()
        return
    close = transform_function(_CLOSERS[name])
    assert close is not None
    level = function(*args)
    run.exits.append(partial(close, level=level) if name == "_enter_dual_level" else close)
