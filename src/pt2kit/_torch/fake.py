"""Fake tensors, which have shapes and dtypes but no data, and their symbolic sizes.

Sympy and Dynamo take seconds to import, and a plain run needs neither, so they load on use.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch._dispatch.python import enable_python_dispatcher

from pt2kit._notices import quiet_logs

if TYPE_CHECKING:
    from torch._subclasses import FakeTensorMode


def new_fake_mode() -> "FakeTensorMode":
    """A mode in which a size that depends on data becomes a symbol."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return torch._subclasses.FakeTensorMode(
        shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True
    )


def detect_fake_mode(values: Sequence[object]) -> object:
    """The mode that is active, or that the values belong to, or None."""
    return torch._guards.detect_fake_mode(values)


def fake_copy(mode: "FakeTensorMode", value: object, memo: dict[int, object]) -> object:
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


def assume(condition: object, message: str = "") -> None:
    """A runtime check, which tells a fake run what it can't compute."""
    torch._check(condition, lambda: message)


@contextmanager
def symbolic_run() -> Iterator["FakeTensorMode"]:
    """Gives a fake mode. Kernels in C++ would fix a symbolic size, so their Python twins run."""
    with quiet_logs(logging.CRITICAL), enable_python_dispatcher(), new_fake_mode() as mode:
        yield mode


def new_size(mode: Any, name: str, example: int, low: int | None, high: int | None) -> object:
    """An unknown size. Like export, the run takes it to be at least 2."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, _constrain_range_for_size

    env, source, example = mode.shape_env, ConstantSource(name), max(example, 2)
    symbol = env.create_symbol(example, source, dynamic_dim=DimDynamic.DYNAMIC)
    size = env.create_symintnode(symbol, hint=example, source=source)
    if high is not None and high > max(low or 0, 2):
        _constrain_range_for_size(size, max(low or 0, 2), high)
    return size


def formula(number: Any) -> str:
    """A symbolic number as the file format spells it."""
    import sympy  # type: ignore[import-untyped]

    return str(sympy.srepr(number.node.expr))


def is_settled(size: torch.SymInt) -> bool:
    """Whether the run has found that the size can have just one value."""
    return bool(size.node.expr.is_number)
