"""AOTInductor."""

from collections.abc import Callable
from typing import Any


def compile_ahead(exported: Any, path: str) -> Callable[..., Any]:
    """Compile a program to a package at `path`, and load that."""
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    compiled: Callable[..., Any] = aoti_load_package(
        aoti_compile_and_package(exported, package_path=path)
    )
    return compiled
