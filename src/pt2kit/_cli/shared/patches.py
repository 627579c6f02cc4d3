"""The --patch option."""

from pathlib import Path
from typing import Any

import torch

from pt2kit._data import user_code
from pt2kit._data.capture_file import read_capture
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target, select


def replacements(program: Program, patches: tuple[str, ...]) -> dict[str, Any]:
    replace: dict[str, Any] = {}
    for text in patches:
        selector, equals, source = text.partition("=")
        if not equals or Path(text).exists():
            selector, source = "", text
        if selector and source == "zero":
            replace[selector] = torch.zeros_like
            continue
        if selector and user_code.is_reference(source):
            replace[selector] = user_code.function(source)
            continue
        if not Path(source).is_file():
            raise InputError(
                f"can't read the patch {text!r}",
                "Write SELECTOR=zero or SELECTOR=script.py:func, or give a capture file.",
            )
        tensors = read_capture(source)[0]
        for address in [t.address for t in select(program, selector)] if selector else tensors:
            if address not in tensors:
                raise InputError(f"{source!r} has nothing at {address!r}")
            replace[_one_call(select(program, address)[0], address)] = tensors[address]
    return replace


def _one_call(target: Target, address: str) -> str:
    """As a selector, a bare module name means every call, but as an address only the first."""
    if target.call is None or target.address != address or target.call.index:
        return address
    return f"{target.call.address}@0{address.removeprefix(target.call.address)}"
