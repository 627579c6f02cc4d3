"""The user's own code in a worker: a back end named as `script.py:func`, and modules to import."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from pt2kit._data import user_code


def import_all(names: Iterable[str]) -> None:
    for name in names:
        user_code.import_module(name)


def compiler_in(reference: str) -> Callable[[Any], Callable[..., Any]]:
    """The function itself, unwrapped: what it raises is a refusal, and not bad usage."""
    user_code.function(reference)  # This says what is wrong with a name that leads nowhere.
    module, _, name = reference.rpartition(":")
    compiler: Callable[[Any], Callable[..., Any]] = attrgetter(name)(
        user_code.import_module(module)
    )
    return compiler
