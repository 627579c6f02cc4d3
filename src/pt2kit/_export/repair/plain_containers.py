"""Inputs and outputs in the containers that any process can load: tuples, lists and dicts."""

import copy
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pt2kit._export.eager.values import fields
from pt2kit._torch.containers import flatten, unflatten, unsaveable_types
from pt2kit._torch.traced_numpy import TracedArray
from pt2kit._torch.tracing import SYMBOLIC

if TYPE_CHECKING:
    from torch.utils._pytree import TreeSpec

_LEAVES = (torch.Tensor, bool, int, float, str, type(None), *SYMBOLIC)
_DEEPEST = 8


def plain(value: object, depth: int = 0, opened: Collection[type] = ()) -> Any:
    """An object becomes a dict of its fields, an array a tensor, and an enum key its name.

    A field that holds no data, such as a function or a dtype, is left out. The `opened` classes
    are taken apart though export knows them.
    """
    inner = partial(plain, depth=depth + 1, opened=opened)
    if isinstance(value, TracedArray):
        return value.tensor
    if isinstance(value, np.ndarray | np.generic):
        return torch.as_tensor(value)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, _LEAVES):
        return value
    if _is_kept(value) and type(value) not in opened:
        children, structure = _children(value)
        return unflatten(list(map(inner, children)), structure)
    if isinstance(value, tuple | list):
        items = list(map(inner, value))
        return items if isinstance(value, list) else tuple(items)
    if depth > _DEEPEST:
        return None
    return {_plain_key(key): inner(item) for key, item in _entries(value).items()}


def restored(example: Any, given: Any, as_array: Callable[[Any], Any] = TracedArray) -> Any:
    """The reverse of `plain`: what `given` holds, in the classes that `example` has."""
    inner = partial(restored, as_array=as_array)
    if isinstance(example, np.ndarray | np.generic):
        return as_array(given)
    if isinstance(example, Enum):
        return example
    if isinstance(example, _LEAVES):
        return given
    if _is_kept(example):
        children, structure = _children(example)
        return unflatten(list(map(inner, children, _children(given)[0])), structure)
    if isinstance(example, tuple | list):
        items = list(map(inner, example, given))
        return getattr(type(example), "_make", type(example))(items)
    new = copy.copy(example)
    for key, item in _entries(example).items():
        value = inner(item, given[_plain_key(key)])
        if isinstance(new, dict):
            new[key] = value
        else:
            object.__setattr__(new, str(key), value)
    return new


def _children(value: object) -> tuple[list[object], "TreeSpec"]:
    return flatten(value, lambda inner: inner is not value)


def _is_kept(value: object) -> bool:
    """Whether export can take the container apart, and save its name."""
    if isinstance(value, dict) and any(isinstance(key, Enum) for key in value):
        return False
    structure = _children(value)[1]
    return not structure.is_leaf() and not unsaveable_types(structure)


def _entries(value: object) -> Mapping[object, object]:
    if isinstance(value, dict):
        return dict(value)
    slots: dict[object, object] = {
        name: getattr(value, name, None) for name in getattr(value, "__slots__", ())
    }
    return {name: item for name, item in (slots | fields(value)).items() if _is_data(item)}


def _is_data(value: object) -> bool:
    if isinstance(value, (*_LEAVES, tuple, list, dict, np.ndarray, TracedArray)):
        return True
    return not callable(value) and hasattr(value, "__dict__")


def _plain_key(key: object) -> object:
    return key.name if isinstance(key, Enum) else key
