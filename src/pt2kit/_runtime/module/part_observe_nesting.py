"""A call's tensors in the nesting that export recorded, and back out of what a hook made of it."""

from collections.abc import Iterator, Sequence
from typing import Any

from pt2kit._errors import InputError, damaged
from pt2kit._ir.calls.call_records import Nesting


def nested(form: Nesting, tensors: Sequence[Any]) -> Any:
    """An object that the record doesn't describe is None."""
    if form.kind == "tensor":
        if type(form.value) is not int or not 0 <= form.value < len(tensors):
            raise damaged("the record of a module call names a tensor that it doesn't list")
        return tensors[form.value]
    items = [nested(item, tensors) for item in form.items]
    if form.kind == "dict":
        return dict(zip(form.keys, items, strict=False))
    return {"tuple": tuple(items), "list": items}.get(form.kind, form.value)


def flat(form: Nesting, value: Any, path: str) -> list[Any]:
    """The reverse of `nested`, for what a hook on the module at `path` gave."""
    try:
        found = dict(_placed(form, value))
    except (TypeError, LookupError) as error:
        raise InputError(f"a hook on {path!r} must keep the structure that it was given") from error
    return [found[place] for place in sorted(found)]


def _placed(form: Nesting, value: Any) -> Iterator[tuple[int, Any]]:
    if form.kind == "tensor":
        yield int(form.value or 0), value
    elif form.items and not isinstance(value, dict | tuple | list):
        raise TypeError(form.kind)
    keys: Sequence[Any] = form.keys or range(len(form.items))
    for key, item in zip(keys, form.items, strict=False):
        if item.kind not in ("constant", "other"):
            yield from _placed(item, value[key])
