"""The body of a branch or a loop, traced as a function of tensors, and the values it can leave."""

from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType
from typing import Any, NoReturn

import torch
from msgspec import Struct

from pt2kit._torch import tracing
from pt2kit._torch.containers import Args, Kwargs, flatten, unflatten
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


def _as_tensor(value: torch.Tensor | float) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    return torch.scalar_tensor(value, dtype=dtype_of(value))


def called(block: Block, variables: Variables, *item: object) -> Variables:
    after = block(*item, **variables)
    return {name: after.get(name, UNSET) for name in variables}


def cells_of(block: Block) -> list[CellType]:
    """The outer variables that a block reads, or that a lambda does which it only wraps."""

    def filled(function: object) -> list[CellType]:
        return [cell for cell in getattr(function, "__closure__", None) or () if cell != CellType()]

    own = filled(block)
    lambdas = (c.cell_contents for c in own if isinstance(c.cell_contents, FunctionType))
    return own + [cell for each in lambdas if each.__name__ == "<lambda>" for cell in filled(each)]


def purely(block: Block, variables: Variables, *item: object) -> Variables:
    """Python runs a traced block just once, so it must leave no other mark than its variables."""
    reachable = [cell.cell_contents for cell in cells_of(block)]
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
            own = (item for name, item in vars(value).items() if name != "_modules")
            found += _contents(own, depth - 1)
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


class ListPart(Struct):
    """Of a `DynamicList`: one "item", any number of "rows", or an item that is "optional".

    An optional item that isn't there has no rows.
    """

    kind: str
    tensor: torch.Tensor


class DynamicList(list[torch.Tensor]):
    """A list of tensors whose length the trace doesn't know. It can be added to, and joined."""

    def __init__(self, parts: list[ListPart]) -> None:
        super().__init__([parts[0].tensor])  # So that torch's functions take it for tensors.
        self.parts = parts

    def joined(self, name: str, dim: int = 0) -> torch.Tensor:
        """What torch.stack or torch.cat gives."""
        pieces = []
        for part in self.parts:
            tensor = part.tensor[None] if part.kind == "item" else part.tensor
            if part.kind == "optional":
                if name == "stack" or dim % tensor.dim():
                    self._refuse()
            elif name == "stack":
                tensor = tensor.movedim(0, dim)
            else:
                axis = dim % (tensor.dim() - 1)
                tensor = tensor.movedim(0, axis).flatten(axis, axis + 1)
            pieces.append(tensor)
        return torch.cat(pieces, dim)

    def append(self, item: torch.Tensor) -> None:
        self.parts.append(ListPart("item", item))

    def length(self) -> int:
        if any(part.kind == "optional" for part in self.parts):
            self._refuse()
        return sum(1 if part.kind == "item" else part.tensor.shape[0] for part in self.parts)

    def __len__(self) -> int:
        """This asks for the example's length, which leaves a guard for a rewrite to remove."""
        return int(self.length())

    def __bool__(self) -> bool:
        return bool(self.length() != 0)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a list of a dynamic length can only go to torch.cat or torch.stack")


for _name in vars(list).keys() - {"__new__", "__init__", "__getattribute__", "__doc__", "append"}:
    if _name not in ("__repr__", "__class_getitem__", "__len__"):
        setattr(DynamicList, _name, DynamicList._refuse)
DynamicList.__radd__ = DynamicList._refuse  # type: ignore[attr-defined]


def extended(old: list[torch.Tensor], parts: list[ListPart]) -> list[torch.Tensor]:
    if not parts:
        return old
    own = old.parts if isinstance(old, DynamicList) else [ListPart("item", item) for item in old]
    return DynamicList([*own, *parts])


def have_one_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    pairs = zip(a.shape, b.shape, strict=True)
    return are_alike(a, b) and all(tracing.known_truth(ours == theirs) for ours, theirs in pairs)


class NumberOrTensor:
    """A number after one arm of a branch and a tensor after the other, like noise that may be 0.

    The graph holds a tensor that is filled with the number. That gives the same only in arithmetic
    with a tensor that neither broadcasts nor changes its dtype for it, so all else is refused.
    """

    _ARITHMETIC = ("add", "sub", "mul", "add_", "sub_", "mul_")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], _: object, args: Args, kwargs: Kwargs | None = None
    ) -> object:
        if function.__name__ not in cls._ARITHMETIC or len(args) != 2 or kwargs:
            cls._refuse()
        first, second = args
        if isinstance(first, cls):
            return function(first._beside(second), second)
        assert isinstance(second, cls)
        return function(first, second._beside(first))

    def _beside(self, other: object) -> torch.Tensor:
        if not isinstance(other, torch.Tensor) or other.dtype != self._tensor.dtype:
            self._refuse()
        if self._tensor.dim() and not have_one_shape(other, self._tensor):
            self._refuse()
        return self._tensor

    def __add__(self, other: torch.Tensor) -> torch.Tensor:
        return self._beside(other) + other

    def __mul__(self, other: torch.Tensor) -> torch.Tensor:
        return self._beside(other) * other

    @staticmethod
    def _refuse(*_: object) -> NoReturn:
        raise TypeError("a value is a number after one arm of a branch, and a tensor after another")

    __bool__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__
