"""The --grad option."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from pt2kit._data import user_code

if TYPE_CHECKING:
    from pt2kit._cli.shared.inputs import Fed
    from pt2kit._ir.program import Program

grad = click.option(
    "--grad",
    metavar="OBJECTIVE",
    help="What to differentiate: an output and an index, such as 'logits[:,281]' or "
    "'logits[:,last,argmax]' (the picked elements are summed), or script.py:func of the output.",
)


def objective(program: Program, text: str | None) -> Callable[..., Any] | None:
    from pt2kit._data.objective import parse_objective

    if text is None:
        return None
    if user_code.is_reference(text) and not text.startswith("output:"):
        return user_code.function(text)
    return parse_objective(program, text)


def on_inputs(grad_of: Callable[..., object] | None, fed: Fed | None) -> Callable[..., Any] | None:
    """The objective, aware of where these inputs have padding."""
    from pt2kit._data.objective import Objective

    if isinstance(grad_of, Objective) and fed is not None:
        return functools.partial(grad_of, columns=fed.columns)
    return grad_of
