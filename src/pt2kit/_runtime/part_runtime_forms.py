"""The forms in which a user may give the inputs of a call. Every verb reads them here."""

from collections.abc import Mapping, Sequence
from typing import Any

from pt2kit._errors import InputError
from pt2kit._ir.program import Program


def given_call(
    args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """From a function's own `args` and `kwargs`. `args` may be one input, or a dict of keywords."""
    if isinstance(args, Mapping) and kwargs is None:
        return (), dict(args)
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InputError(
            f"kwargs must be a dict, not a {type(kwargs).__name__}", "Pass args as a tuple."
        )
    if args is None:
        return (), dict(kwargs or {})
    # A named tuple is one input, and not a list of them.
    return tuple(args) if type(args) in (tuple, list) else (args,), dict(kwargs or {})


def as_call(content: Any, program: Program | None = None) -> tuple[Any, Any]:
    """`(args, kwargs)` from what a function returned: that pair, args, kwargs or a tensor."""
    match content:
        case tuple((tuple() | list() as args, Mapping() as kwargs)):
            if program is None or kwargs.keys() <= program.arguments.keys():
                return tuple(args), dict(kwargs)
        case Mapping():
            return (), dict(content)
    return (tuple(content) if isinstance(content, tuple | list) else (content,)), {}


def calls_of(args: Any, kwargs: Any, steps: Sequence[Any] | None) -> list[tuple[Any, Any]]:
    """`(args, kwargs)` for each step. A step is a tensor, args, kwargs, or `(args, kwargs)`."""
    if steps is None:
        return [(args, kwargs)]
    if args is not None or kwargs is not None:
        raise InputError("give either inputs or steps, not both", "Each step has its own inputs.")
    if not isinstance(steps, list | tuple) or not steps:
        raise InputError("steps must be a list with the inputs of at least one call")
    return [as_call(step) for step in steps]
