"""Python state that `forward` keeps from call to call, held in buffers while it is traced."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pt2kit._export.eager.snapshot import MISSING, Content, StateChange
from pt2kit._export.eager.values import is_dense
from pt2kit._export.repair.control_flow.blocks import UNSET
from pt2kit._export.repair.control_flow.conditions import traced_branch
from pt2kit._torch.containers import flatten, unflatten

_NUMBERS = (int, float)


class KeptState:
    """One attribute, and the buffer that carries it between the program's calls.

    It `is_set_once` if the first call changes its sort: None becomes a tensor, or a flag flips.
    """

    def __init__(self, change: StateChange, model: torch.nn.Module) -> None:
        self.change, self.owner = change, model.get_submodule(change.cell.owner)
        before, after = _first_value(change, model), change.value
        self.name = re.sub(r"\W", "_", change.name.removeprefix("self.")) + "_state"
        if isinstance(change.key, str) and not change.cell.name.startswith("self."):
            self.name = f"{change.key}_state"
        self.is_set_once = False
        if _is_history(change):
            like = next(item for item in after.items if item is not None)
            self._first = _stacked(change.before.items, like).detach()
        elif type(before) in _NUMBERS and type(after) in _NUMBERS:
            is_float = float in (type(before), type(after))
            self._first = torch.tensor(before, dtype=torch.float64 if is_float else torch.int64)
        elif isinstance(before, torch.Tensor) and before.shape == after.shape:
            self._first = before.detach().clone()
        else:
            self.is_set_once = True
            self._first = torch.zeros(
                (), dtype=torch.int64 if type(after) is int else torch.float64
            )
            if isinstance(after, torch.Tensor):
                self._first = torch.zeros_like(after.detach())

    @staticmethod
    def can_hold(change: StateChange, model: torch.nn.Module) -> bool:
        before, after = _first_value(change, model), change.value
        if not isinstance(change.key, str):
            return _is_history(change)
        if _is_data(after) and before is None:
            return True
        if isinstance(after, torch.Tensor):
            return _is_data(before) or before is MISSING
        is_flag = type(before) is bool and type(after) is bool and before != after
        return is_flag or (type(before) in _NUMBERS and type(after) in _NUMBERS)

    def install(self) -> None:
        self.owner.register_buffer(self.name, self._first.clone())
        if self.is_set_once:
            self.owner.register_buffer("has_run_state", torch.tensor(False))

    @property
    def buffer(self) -> torch.Tensor:
        return self.owner.get_buffer(self.name)

    def read(self) -> object:
        return self.change.cell.read().get(self.change.key, MISSING)

    def write(self, value: object) -> None:
        self.change.cell.write(self.change.key, value)

    def load(self) -> None:
        """Hand the model what the buffer holds. A number stays one, though symbolic."""
        if _is_history(self.change):
            self.write(Content([row.clone() for row in self.buffer.unbind()]))
        elif isinstance(self.change.value, torch.Tensor):
            self.write(self.buffer.clone())
        else:
            self.write(self.buffer.item() if _is_data(self.change.value) else self.change.value)

    def store(self, value: Any) -> None:
        if isinstance(value, float | torch.SymFloat) and not self.buffer.is_floating_point():
            raise ValueError(f"{self.change.name} starts as an int, and becomes a float")
        if isinstance(value, Content):
            value = _stacked(value.items, self.buffer[0])
        if not isinstance(value, torch.Tensor):
            value = torch.scalar_tensor(value, dtype=self.buffer.dtype)
        if value.shape != self.buffer.shape or value.dtype != self.buffer.dtype:
            raise ValueError(f"{self.change.name} changes its shape or dtype from call to call")
        self.buffer.copy_(value.detach())


def _first_value(change: StateChange, model: torch.nn.Module) -> object:
    """A counter may start as an attribute of the class."""
    if change.before is MISSING and change.cell.name == "self":
        return getattr(type(model.get_submodule(change.cell.owner)), change.key, MISSING)
    return change.before


def _is_history(change: StateChange) -> bool:
    """A list of a fixed length, whose tensors are alike, as a solver's last few outputs are.

    Zeros stand for a slot that is still None. If the model tests for that, its trials will differ.
    """
    before, after = (getattr(own, "items", None) for own in (change.before, change.value))
    if not (isinstance(before, list) and isinstance(after, list) and len(before) == len(after)):
        return False
    items = [item for item in (*before, *after) if item is not None]
    if not all(map(is_dense, items)) or all(item is None for item in after):
        return False
    return len({(item.shape, item.dtype, item.device) for item in items}) == 1


def _stacked(items: list[torch.Tensor | None], like: torch.Tensor) -> torch.Tensor:
    return torch.stack([torch.zeros_like(like) if item is None else item for item in items])


def _is_data(value: object) -> bool:
    return isinstance(value, torch.Tensor) or type(value) in _NUMBERS


def first_or_later(kept: list[KeptState], call: Callable[[], object]) -> object:
    """Trace a module as on its first call and as on a later one, and pick by a flag.

    The module's buffers are put back between the two, so that only the chosen call's writes stay.
    """
    owner = kept[0].owner
    has_run = owner.get_buffer("has_run_state")
    buffers = [buffer for buffer in owner.buffers() if buffer is not has_run]
    before = [buffer.clone() for buffer in buffers]

    def outcome(*, is_first: bool) -> tuple[list[Any], Any]:
        leaves, structure = flatten(_one_call(kept, call, is_first=is_first))
        return [*(buffer.clone() for buffer in buffers), *leaves], structure

    first, structure = outcome(is_first=True)
    for buffer, old in zip(buffers, before, strict=True):
        buffer.copy_(old)
    later, later_structure = outcome(is_first=False)
    if structure != later_structure:
        raise ValueError("the first call returns another structure than later ones")
    chosen: list[Any] = [_picked(has_run, a, b) for a, b in zip(later, first, strict=True)]
    for buffer, new in zip(buffers, chosen, strict=False):
        buffer.copy_(new.detach())
    has_run.fill_(True)
    return unflatten(chosen[len(buffers) :], structure)


def first_or_later_arm(kept: list[KeptState], call: Callable[[], object]) -> object:
    """The same as a branch. No guard can stand in it, but only one call draws random numbers."""
    has_run = kept[0].owner.get_buffer("has_run_state")

    def arm(_: object, *, is_first: bool) -> dict[str, object]:
        return {"output": _one_call(kept, call, is_first=is_first)}

    arms = [partial(arm, is_first=False), partial(arm, is_first=True)]
    output = traced_branch(has_run, arms, {"output": UNSET}, lists=(), dead=())["output"]
    if output is UNSET:
        raise ValueError("the first call returns another structure than later ones")
    has_run.fill_(True)
    return output


def _one_call(kept: list[KeptState], call: Callable[[], object], *, is_first: bool) -> object:
    for each in kept:
        if is_first:
            each.write(each.change.before)
        else:
            each.load()
    output = call()
    for each in kept:
        if _is_data(each.change.value) or _is_history(each.change):
            each.store(each.read())
        elif each.read() is not each.change.value:
            raise ValueError(f"{each.change.name} changes after the first call too")
    return output


def _picked(has_run: torch.Tensor, later: object, first: object) -> object:
    if isinstance(later, torch.Tensor) and isinstance(first, torch.Tensor):
        if later.shape == first.shape and later.dtype == first.dtype:
            return torch.where(has_run, later, first)
    elif later == first:
        return later
    raise ValueError("the first call returns other shapes or constants than later ones")
