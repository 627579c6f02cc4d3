"""The levels that `vmap` and `jvp` open in a graph. A run that fails leaves none of them open."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pt2kit._runtime.executor.state import Run
from pt2kit._torch.dispatcher import transform_function

_CLOSERS = {
    "_vmap_increment_nesting": "_vmap_decrement_nesting",
    "_jvp_increment_nesting": "_jvp_decrement_nesting",
    "_enter_dual_level": "_exit_dual_level",
}
LEVEL_CHANGES = frozenset((*_CLOSERS, *_CLOSERS.values()))


def change_level(name: str, function: Callable[..., Any], run: Run, *args: Any) -> None:
    """Open a level and leave it to the run to close, or have the run close the last one."""
    if name not in _CLOSERS:
        run.leave()
        return
    close = transform_function(_CLOSERS[name])
    assert close is not None
    level = function(*args)
    run.exits.append(partial(close, level=level) if name == "_enter_dual_level" else close)
