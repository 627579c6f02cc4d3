"""Fake tensors: shapes and dtypes without data."""

import copy
from collections.abc import Sequence
from typing import Any

import torch


def new_fake_mode() -> Any:
    """A mode in which a size that depends on data becomes a symbol."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return torch._subclasses.FakeTensorMode(
        shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True
    )


def detect_fake_mode(values: Sequence[Any]) -> Any:
    """The mode that is active, or that the values belong to, or None."""
    return torch._guards.detect_fake_mode(values)


def fake_copy(mode: Any, value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy of a module or tensor, with fake tensors in place of real ones."""
    fake_tensor = torch._subclasses.fake_tensor
    with fake_tensor.unset_fake_temporarily():
        if isinstance(value, torch.Tensor):
            return (
                value
                if isinstance(value, fake_tensor.FakeTensor)
                else mode.from_tensor(value, static_shapes=True)
            )
        with fake_tensor.FakeCopyMode(mode):
            return copy.deepcopy(value, memo)


def assume(condition: Any, message: str = "") -> None:
    """A runtime check, which tells a fake run what it can't compute."""
    torch._check(condition, lambda: message)
