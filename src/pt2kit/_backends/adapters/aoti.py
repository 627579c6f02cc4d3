"""AOTInductor, which needs a C++ compiler. Its package is a .pt2 that holds native code."""

from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from pt2kit._backends.adapters import Feed, Names, Runnable
from pt2kit._torch.inductor import compile_package, load_package


def convert(exported: ExportedProgram, names: Names, path: Path) -> None:
    compile_package(exported, str(path))


def load(path: Path) -> Runnable:
    compiled = load_package(str(path))

    def run(feed: Feed) -> Any:
        return compiled([value for value in feed.values() if isinstance(value, torch.Tensor)])

    return run
