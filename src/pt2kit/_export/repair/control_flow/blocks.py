"""The body of a branch or a loop: Python code over variables, traced as a function of tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from pt2kit._export.repair.control_flow.dynamic_list import DynamicList
from pt2kit._torch import tracing
from pt2kit._torch.containers import flatten, unflatten
from pt2kit._torch.subgraphs import Tensors, TracedBlock, fresh

UNSET: Any = object()  # a variable that has no value, or none that a graph can hold
Variables = dict[str, Any]
Block = Callable[..., Variables]  # It takes the variables that it sets, and returns `locals()`.
_NUMBER_TYPES = {(int, torch.SymInt): torch.int64, (float, torch.SymFloat): torch.float64}


def is_dynamic(number: object) -> bool:
    return isinstance(number, tracing.SYMBOLIC) and not tracing.expression_of(number).is_number


class BlockRun:
    """One trace of a block: the variables as it left them, and what it `appended` to lists.

    The block gets an empty list for each of `lists`, which it only appends to.
    """

    def __init__(
        self, block: Callable[..., Variables], lists: Sequence[str], args: Tensors = ()
    ) -> None:
        self.appended: dict[str, list[Any]] = {name: [] for name in lists}
        self._places: dict[int, int] = {}

        def tensors(*given: torch.Tensor) -> Tensors:
            self.variables = block(self.appended, *given)
            leaves = flatten((self.variables, self.appended))[0]
            results: list[torch.Tensor] = []
            for leaf in leaves:
                if isinstance(leaf, torch.Tensor) or dtype_of(leaf):
                    self._places[id(leaf)] = len(results)
                    results.append(_as_tensor(leaf))
            return results

        self.traced = TracedBlock(tensors, args)

    def picked(self, results: Tensors, leaf: object) -> torch.Tensor:
        return fresh(results[self._places[id(leaf)]])


def dtype_of(number: object) -> torch.dtype | None:
    return next((dtype for types, dtype in _NUMBER_TYPES.items() if type(number) in types), None)


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    return torch.scalar_tensor(value, dtype=dtype_of(value))


def called(block: Block, variables: Variables, *item: object) -> Variables:
    after = block(*item, **variables)
    return {name: after.get(name, UNSET) for name in variables}


def purely(block: Block, variables: Variables, *item: object) -> Variables:
    """Python runs a traced block just once, so it must leave no other mark than its variables."""
    cells = [cell for cell in block.__closure__ or () if cell != type(cell)()]
    reachable = [cell.cell_contents for cell in cells]
    before = _contents(reachable)
    after = called(block, variables, *item)
    if list(map(id, before)) != list(map(id, _contents(reachable))):
        raise ValueError("a branch or loop changes a Python object, which a graph can't do")
    return after


def _contents(values: Iterable[object], depth: int = 4) -> list[object]:
    found: list[object] = []
    for value in values if depth else ():
        found.append(value)
        if isinstance(value, DynamicList):
            found += value.parts
        elif isinstance(value, dict):
            found += _contents(value.values(), depth - 1)
        elif isinstance(value, list | tuple | set):
            found += _contents(value, depth - 1)
        elif isinstance(value, torch.nn.Module):
            found += [own for name, own in vars(value).items() if not name.startswith("_")]
        elif not callable(value) and not isinstance(value, (torch.Tensor, *tracing.SYMBOLIC)):
            found += _contents(getattr(value, "__dict__", {}).values(), depth - 1)
    return found


def own_containers(variables: Variables) -> Variables:
    """One trace of a block must not see what another did to a list or a dict."""
    own: Variables = unflatten(*flatten(variables))
    return own


def is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def are_alike(a: object, b: object) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return (a.dim(), a.dtype, a.device) == (b.dim(), b.dtype, b.device)
    return dtype_of(a) is not None and dtype_of(a) == dtype_of(b)
