"""AOTInductor."""

import os
from collections.abc import Callable
from typing import Any


def compile_package(exported: Any, path: str) -> None:
    from torch._inductor import aoti_compile_and_package

    aoti_compile_and_package(exported, package_path=path)


def load_package(path: str) -> Callable[[list[Any]], list[Any]]:
    """A function from a package's flat tensor inputs to its flat outputs. This runs its code.

    The package's own call structure is left unread, since that would import the classes in it.
    """
    from torch._inductor import aoti_load_package

    # Unchecked, inputs of another shape or layout are read as if they were as compiled for.
    os.environ.setdefault("AOTI_RUNTIME_CHECK_INPUTS", "1")
    run: Callable[[list[Any]], list[Any]] = aoti_load_package(path).loader.boxed_run
    return run
