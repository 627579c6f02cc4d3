"""Symbolic sizes for a fake run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy  # type: ignore[import-untyped]
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, _constrain_range_for_size

from pt2kit._torch.fake import new_fake_mode
from pt2kit._torch.serde import quiet_logs


@contextmanager
def symbolic_run() -> Iterator[Any]:
    """Gives a fake mode. Kernels in C++ would fix a symbolic size, so their Python twins run."""
    with quiet_logs(logging.CRITICAL), enable_python_dispatcher(), new_fake_mode() as mode:
        yield mode


def new_size(mode: Any, name: str, example: int, low: int | None, high: int | None) -> Any:
    """An unknown size. Like export, the run takes it to be at least 2."""
    env, source, example = mode.shape_env, ConstantSource(name), max(example, 2)
    symbol = env.create_symbol(example, source, dynamic_dim=DimDynamic.DYNAMIC)
    size = env.create_symintnode(symbol, hint=example, source=source)
    if high is not None and high > max(low or 0, 2):
        _constrain_range_for_size(size, max(low or 0, 2), high)
    return size


def formula(number: Any) -> str:
    """A symbolic number as the file format spells it."""
    return str(sympy.srepr(number.node.expr))


def is_settled(size: Any) -> bool:
    """Whether the run has found that the size can have just one value."""
    return bool(size.node.expr.is_number)
