"""Branches and loops. Each takes the run, then its operands, and returns a flat list."""

from collections.abc import Callable
from typing import Any

import torch

from pt2kit._ir import control
from pt2kit._ir.control import Control
from pt2kit._runtime.machine import Body
from pt2kit._runtime.state import Run
from pt2kit._torch.memory import is_fake


def runner(target: str, layout: Control, bodies: list[Body]) -> Callable[..., list[Any]]:
    def cond(run: Run, test: Any) -> list[Any]:
        if _is_unknown(test):
            return [body(run.slots) for body in bodies][0]  # noqa: RUF015 (both are observed)
        return bodies[0 if test else 1](run.slots)

    def while_loop(run: Run, *carried: Any) -> list[Any]:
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
        state, sliced = list(operands[:count]), operands[count:]
        rows = []
        for index in range(sliced[0].shape[0]):
            results = bodies[0](run.slots, *state, *(tensor[index] for tensor in sliced))
            state = results[:count]
            rows.append(results[count:])
        if not rows:
            raise ValueError("the leading axis is empty")
        columns = zip(*rows, strict=True)
        return state + [None if column[0] is None else torch.stack(column) for column in columns]

    runners: dict[str, Callable[..., list[Any]]] = {control.COND: cond, control.WHILE: while_loop}
    return runners.get(target, scan)  # A map is a scan that carries nothing.


def _is_unknown(test: Any) -> bool:
    """A fake run has shapes but no values."""
    return is_fake(test) or isinstance(test, torch.SymBool)
