"""A list that a traced loop or branch fills, so that the trace doesn't know its length."""

from typing import Any, NoReturn

import torch
from msgspec import Struct


class ListPart(Struct):
    """Of a `DynamicList`: one "item", any number of "rows", or an item that is "optional".

    An optional item that isn't there has no rows.
    """

    kind: str
    tensor: torch.Tensor


class DynamicList(list[Any]):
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

    def length(self) -> Any:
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


def extended(old: list[Any], parts: list[ListPart]) -> list[Any]:
    if not parts:
        return old
    own = old.parts if isinstance(old, DynamicList) else [ListPart("item", item) for item in old]
    return DynamicList([*own, *parts])
