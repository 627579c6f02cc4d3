"""A back end that the user names as `script.py:func`."""

from collections.abc import Callable
from typing import Any

from pt2kit._cli import user_code


def compiler_in(reference: str) -> Callable[[Any], Callable[..., Any]]:
    """The function itself, unwrapped: what it raises is a refusal, and not bad usage."""
    compiler: Callable[[Any], Callable[..., Any]]
    compiler, _ = vars(user_code.function(reference))["described_by"]
    return compiler
