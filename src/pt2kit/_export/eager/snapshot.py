"""Everything that a model's forward can change, so that it can be seen and put back."""

import collections
import logging
import random
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from msgspec import Struct

from pt2kit._export.eager.values import is_dense
from pt2kit._runtime.bridge.frames import is_installed, is_plumbing
from pt2kit._torch.modes import write_count

MISSING: Any = object()
Key = TypeVar("Key")
_DEEPEST = 6
_LARGE = 1 << 16  # elements
_OPAQUE = (type, types.ModuleType, logging.Logger, torch.fx.Graph, torch.nn.Module)


class Cell:
    """One mutable thing. `read` gives its content by key, and `write` sets one key."""

    def __init__(
        self,
        owner: str,
        name: str,
        read: Callable[[], dict[Any, Any]],
        write: Callable[[Any, Any], Any],
        *,
        is_generator: bool = False,
    ) -> None:
        self.owner, self.name, self.is_generator = owner, name, is_generator
        self.read, self.write = read, write
        self.saved = read()

    def changed_keys(self) -> list[object]:
        now = self.read()
        keys = self.saved | now
        return [k for k in keys if not same(self.saved.get(k, MISSING), now.get(k, MISSING))]


class StateChange(Struct):
    cell: Cell
    key: Any
    value: Any

    @property
    def before(self) -> Any:
        return self.cell.saved.get(self.key, MISSING)

    @property
    def name(self) -> str:
        base = self.cell.name
        for store in ("._buffers", "._parameters", "._modules"):
            base = base.removesuffix(store)
        if self.key is ...:
            return base
        is_name = isinstance(self.key, str) and self.key.isidentifier()
        return f"{base}.{self.key}".lstrip(".") if is_name else f"{base}[{self.key!r:.30}]"


def apply(changes: list[StateChange]) -> None:
    for change in changes:
        change.cell.write(change.key, change.value)


class Content(Struct):
    """The copied content of a list, a set, an array or a random generator."""

    items: Any


def same(a: object, b: object) -> bool:
    if a is b:
        return True
    if isinstance(a, Content) and isinstance(b, Content):
        if isinstance(a.items, list):
            return len(a.items) == len(b.items) and all(map(same, a.items, b.items))
        if isinstance(a.items, np.ndarray | torch.Tensor):
            return np.asarray(a.items).tobytes() == np.asarray(b.items).tobytes()
        return repr(a.items) == repr(b.items)
    return type(a) is type(b) and isinstance(a, int | float | str) and a == b


class TensorCell:
    """A tensor's memory, values and autograd state."""

    def __init__(self, owner: str, name: str, tensor: torch.Tensor) -> None:
        self.owner, self.name, self.tensor = owner, name, tensor
        self._memory, self._values = tensor.detach(), tensor.detach().clone()
        self._writes, self._requires_grad = write_count(tensor), tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None
        self._grad_values = None if self._grad is None else self._grad.clone()
        self._is_watched = tensor.numel() <= _LARGE

    def has_changed(self, thorough: bool) -> bool:
        """Large tensors that never changed are only read if `thorough`."""
        if not self.tensor.is_set_to(self._memory):
            return True
        if not (thorough or self._is_watched or write_count(self.tensor) != self._writes):
            return False
        now, then = self._memory, self._values
        changed = not torch.equal(now, then) and not bool(((now == then) | then.isnan()).all())
        self._is_watched |= changed
        return changed

    @property
    def has_new_history(self) -> bool:
        return not self.tensor.is_leaf and not self._requires_grad

    def restore(self, thorough: bool) -> None:
        tensor = self.tensor
        if self.has_changed(thorough):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = self._memory
                tensor.data.copy_(self._values)
        if self.has_new_history:
            with suppress(RuntimeError):  # A view can't: `Snapshot.restore` replaces it.
                tensor.detach_()
        if tensor.is_leaf and not tensor.is_inference():
            tensor.requires_grad_(self._requires_grad).grad = self._grad
            if self._grad is not None and self._grad_values is not None:
                self._grad.data.copy_(self._grad_values)
        self._writes = write_count(tensor)


class Snapshot:
    """The model's attributes, and the class attributes, globals and closures of its code."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.cells: list[Cell] = []
        self.tensors: list[TensorCell] = []
        self._seen: dict[int, Any] = {}
        for path, module in model.named_modules():
            self._visit(vars(module), path, "self", 0)
            for name, tensor in (
                *module.named_parameters("", False),
                *module.named_buffers("", False),
            ):
                self._visit(tensor, path, f"self.{name}", 0)  # TorchScript keeps them elsewhere.
            for kind in type(module).__mro__:
                self._visit_class(kind, path)

    def changes(self) -> list[StateChange]:
        """How the Python state differs from the snapshot. Writes into tensors are not here."""
        return [
            StateChange(cell, key, cell.read().get(key, MISSING))
            for cell in self.cells
            for key in cell.changed_keys()
        ]

    def written(self, *, thorough: bool = False) -> list[TensorCell]:
        return [cell for cell in self.tensors if cell.has_changed(thorough)]

    def restore(self, *, thorough: bool = False) -> None:
        for change in self.changes():
            change.cell.write(change.key, change.before)
        for cell in self.tensors:
            cell.restore(thorough)
            if cell.has_new_history:
                self._replace(cell)

    def _replace(self, held: TensorCell) -> None:
        """Put a tensor with the same memory and no history wherever this one is held."""
        old, held.tensor = held.tensor, held.tensor.detach()
        for cell in self.cells:
            for key in [key for key, value in cell.saved.items() if value is old]:
                cell.saved[key] = held.tensor
                cell.write(key, held.tensor)

    def _is_new(self, item: object) -> bool:
        is_new = id(item) not in self._seen
        self._seen[id(item)] = item
        return is_new

    def _visit(self, item: object, owner: str, name: str, depth: int) -> None:
        """Add a cell for each piece of mutable state that can be reached from `item`, once each."""
        if item is None or isinstance(item, (int, float, str, *_OPAQUE)) or depth > _DEEPEST:
            return
        if not self._is_new(item):
            return
        if isinstance(item, torch.Tensor):
            if is_dense(item) and not item.is_meta:
                self.tensors.append(TensorCell(owner, name, item))
        elif isinstance(item, types.FunctionType):
            self._visit_function(item, owner)
        elif isinstance(item, dict):
            self._add(Cell(owner, name, lambda: dict(dict.items(item)), _setter(item)), depth)
        elif access := _whole(item):
            read, write, is_generator = access
            self.cells.append(
                Cell(
                    owner,
                    name,
                    lambda: {...: Content(read())},
                    lambda _, content: write(content.items),
                    is_generator=is_generator,
                )
            )
        elif isinstance(getattr(item, "__dict__", None), dict):
            self._visit(vars(item), owner, name, depth + 1)
        if isinstance(item, list | tuple | collections.deque):
            for index, element in enumerate(item):
                self._visit(element, owner, f"{name}[{index}]", depth + 1)

    def _add(self, cell: Cell, depth: int) -> None:
        self.cells.append(cell)
        for key, value in cell.saved.items():
            self._visit(value, cell.owner, f"{cell.name}.{key}".lstrip("."), depth + 1)

    def _visit_class(self, kind: type, owner: str) -> None:
        functions = [v for v in vars(kind).values() if isinstance(v, types.FunctionType)]
        if not self._is_new(kind) or not any(map(_is_users, functions)):
            return

        def read() -> dict[str, object]:
            return {k: v for k, v in vars(kind).items() if k == "__call__" or k[:2] != "__"}

        def write(key: str, value: object) -> None:
            delattr(kind, key) if value is MISSING else setattr(kind, key, value)

        self._add(Cell(owner, kind.__name__, read, write), 0)

    def _visit_function(self, function: types.FunctionType, owner: str) -> None:
        self._visit(getattr(function, "__wrapped__", None), owner, "", 0)
        if not _is_users(function):
            return
        scope, names = function.__globals__, set(_names(function.__code__))
        self._add(
            Cell(owner, "", lambda: {k: scope[k] for k in names & scope.keys()}, _setter(scope)), 0
        )
        self._visit(function.__defaults__, owner, "a default argument", 0)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if cell != types.CellType():
                self._add(_closure_cell(owner, name, cell), 0)


def _is_users(function: types.FunctionType) -> bool:
    file = function.__code__.co_filename
    return not is_plumbing(file) and not is_installed(file)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _closure_cell(owner: str, name: str, cell: types.CellType) -> Cell:
    return Cell(
        owner,
        "",
        lambda: {name: cell.cell_contents},
        lambda _, v: setattr(cell, "cell_contents", v),
    )


def _setter(mapping: Mapping[Key, object]) -> Callable[[Key, object], None]:
    # An OrderedDict must see its own writes, but a subclass of either may refuse them.
    kind: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict

    def write(key: Key, value: object) -> None:
        kind.pop(mapping, key, None) if value is MISSING else kind.__setitem__(mapping, key, value)

    return write


def _whole(item: object) -> tuple[Callable[[], Any], Callable[[Any], Any], bool] | None:
    """How to read and write a thing that has no keys, and whether it is a random generator."""
    if isinstance(item, list | collections.deque | set):
        refill = item.update if isinstance(item, set) else item.extend

        def write(items: list[object]) -> None:
            item.clear()
            refill(items)

        return lambda: list(item), write, False
    if isinstance(item, np.ndarray) and item.flags.writeable:
        return item.copy, lambda values: np.copyto(item, values), False
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return item.getstate, item.setstate, True
    if isinstance(item, np.random.RandomState | torch.Generator):
        return item.get_state, item.set_state, True
    if isinstance(item, np.random.Generator):
        bits = item.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state), True
    return None
