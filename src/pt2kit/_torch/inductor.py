"""AOTInductor."""

import os
from collections.abc import Callable
from typing import Any

import torch


def compile_package(
    exported: torch.export.ExportedProgram, path: str, metadata: dict[str, str]
) -> None:
    from torch._inductor import aoti_compile_and_package, config

    settings: dict[str, Any] = {"aot_inductor.metadata": metadata}
    if hasattr(config.aot_inductor, "check_lowerbound"):
        # Export assumes that a size is at least 2 without meaning it, and the code is right for 1.
        settings["aot_inductor.check_lowerbound"] = False
    aoti_compile_and_package(exported, package_path=path, inductor_configs=settings)


def load_package(
    path: str, device_index: int | None
) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """A function from a package's flat tensor inputs to its flat outputs. This runs its code.

    The package's own call structure is left unread, since that would import the classes in it.
    """
    from torch._inductor import aoti_load_package

    # Unchecked, inputs of another shape or layout are read as if they were as compiled for.
    os.environ.setdefault("AOTI_RUNTIME_CHECK_INPUTS", "1")
    package = aoti_load_package(path, device_index=-1 if device_index is None else device_index)
    run: Callable[[list[Any]], list[Any]] = package.loader.boxed_run
    return run
