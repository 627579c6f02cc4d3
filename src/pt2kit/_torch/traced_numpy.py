"""Stands in for a NumPy array while tracing. Torch's own NumPy layer does the computing."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import _numpy
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map

from pt2kit._torch.containers import Args, Kwargs

torch_numpy: Any = _numpy


def _keeping_nan(name: str, x: object, *rest: object) -> object:
    return torch_numpy.where(torch_numpy.isnan(x), x, getattr(torch_numpy, name)(x, *rest))


# Torch's layer gives 0 for the sign of a NaN, and NaN for the cube root of a negative number.
_CORRECTED: dict[str, Callable[..., Any]] = {
    "sign": partial(_keeping_nan, "sign"),
    "heaviside": partial(_keeping_nan, "heaviside"),
    "cbrt": lambda x: torch_numpy.sign(x) * torch_numpy.cbrt(abs(x)),
}


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """NumPy hands its functions over to this class, so the model's code needs no change."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __array_function__(
        self, function: Callable[..., object], _: object, args: Args, kwargs: Kwargs
    ) -> object:
        home = torch_numpy
        for name in function.__module__.split(".")[1:]:
            home = getattr(home, name)
        return _call(getattr(home, function.__name__), *args, **kwargs)

    def __array_ufunc__(
        self, function: Callable[..., object], method: str, *args: object, **kwargs: Any
    ) -> object:
        if method != "__call__":
            return NotImplemented
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        name = function.__name__
        if name == "modf" or (name == "reciprocal" and not self.tensor.is_floating_point()):
            raise NotImplementedError(f"torch has no exact form of numpy.{name} for this array")
        if name in _CORRECTED and not kwargs:
            return _call(_CORRECTED[name], *args)
        return _call(getattr(torch_numpy, name), *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "dtype":
            return np.dtype(str(self.tensor.dtype).removeprefix("torch."))
        found = getattr(_inward(self), name)
        return partial(_call, found) if callable(found) else _outward(found)

    def __getitem__(self, index: object) -> object:
        return _call(operator.getitem, self, index)

    def __setitem__(self, index: object, value: object) -> None:
        _call(operator.setitem, self, index, value)

    def __iter__(self) -> Iterator["TracedArray"]:
        return map(TracedArray, self.tensor)

    def __len__(self) -> int:
        return len(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)


def _call(function: Callable[..., object], *args: object, **kwargs: object) -> object:
    args, kwargs = tree_map(_inward, (args, kwargs))
    return tree_map(_outward, function(*args, **kwargs))


def _inward(value: object) -> object:
    array = torch_numpy.ndarray
    if isinstance(value, TracedArray):
        return array(value.tensor)
    if isinstance(value, np.ndarray | np.generic):
        return array(torch.tensor(value))
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    return value


def _outward(value: object) -> object:
    return TracedArray(value.tensor) if isinstance(value, torch_numpy.ndarray) else value


@contextmanager
def numpy_on_tensors(on_use: Callable[[], None]) -> Iterator[None]:
    """Meanwhile NumPy's functions take a traced tensor too. A ufunc gives a tensor back."""

    def wrapped(args: Args) -> Any:
        on_use()
        return tree_map(lambda v: TracedArray(v) if isinstance(v, torch.Tensor) else v, args)

    def on_ufunc(
        _: object, function: Callable[..., object], method: str, *args: object, **kwargs: object
    ) -> object:
        return getattr(function, method)(*wrapped(args), **kwargs).tensor

    def on_function(_: object, function: Any, __: object, args: Any, kwargs: Any) -> object:
        return function(*wrapped(args), **wrapped(kwargs))

    kind: Any = FakeTensor
    kind.__array_ufunc__, kind.__array_function__ = on_ufunc, on_function
    try:
        yield
    finally:
        del kind.__array_ufunc__, kind.__array_function__
