"""What a user's factory function may return: a model, and perhaps its inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from msgspec import Struct

from pt2kit._errors import InputError, listing
from pt2kit._runtime.containers import Inputs, as_call, given_call

_FIELDS = ("model", "args", "kwargs", "dynamic_shapes", "more_inputs")
_FORMS = "Return (model, args), (model, args, kwargs) or (model, args, kwargs, dynamic_shapes)."


class ModelAndInputs(Struct, frozen=True, kw_only=True):
    """`args` and `kwargs` are both None if no inputs came with the model, and else neither is."""

    model: torch.nn.Module
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    dynamic_shapes: Any = None
    more_inputs: Any = ()

    @property
    def has_inputs(self) -> bool:
        return self.args is not None


def model_and_inputs(result: object, source: str, *, needs_inputs: bool = False) -> ModelAndInputs:
    """Understand what the function named `source` returned.

    That is a model alone, a tuple in the order of `ModelAndInputs`' fields, or a dict or object
    with their names. With `needs_inputs`, a model alone is refused.
    """
    given = _by_name(result)
    if unknown := given.keys() - set(_FIELDS):
        raise InputError(f"{source} returned {listing(unknown)}", f"Use {listing(_FIELDS)}.")
    is_alone = isinstance(result, torch.nn.Module | tuple | list) and len(given) == 1
    if not isinstance(given.get("model"), torch.nn.Module) or (needs_inputs and is_alone):
        wanted = "a model and its inputs" if needs_inputs else "a model, or a model and its inputs"
        raise InputError(
            f"{source} must return {wanted}, but returned a {type(result).__name__}", _FORMS
        )
    args, kwargs = _call(given.get("args"), given.get("kwargs"))
    return ModelAndInputs(
        model=given["model"],
        args=args,
        kwargs=kwargs,
        dynamic_shapes=given.get("dynamic_shapes"),
        more_inputs=given.get("more_inputs", ()),
    )


def _by_name(result: object) -> dict[str, Any]:
    if isinstance(result, torch.nn.Module):
        return {"model": result}
    if isinstance(result, tuple | list) and len(result) <= len(_FIELDS):
        return dict(zip(_FIELDS, result, strict=False))
    if isinstance(result, Mapping):
        return dict(result)
    return {name: getattr(result, name) for name in _FIELDS if hasattr(result, name)}


def _call(args: object, kwargs: object) -> tuple[tuple[Any, ...] | None, dict[str, Any] | None]:
    """As a function's own `args` and `kwargs`, but `args` may also be the pair of the two."""
    if args is None and kwargs is None:
        return None, None
    if kwargs is None and type(args) is tuple:
        return as_call(args)
    return given_call(Inputs(args, kwargs))
