"""AOTInductor, which needs a C++ compiler. Its package is a .pt2 that holds native code."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from pt2kit._judge.backends.adapters import Feed, Names, Runnable
from pt2kit._judge.backends.interface import Interface
from pt2kit._report.analysis.precision import Precision
from pt2kit._torch.inductor import compile_package, load_package

_QUANTIZED = "pt2kit_quantized"


def convert(exported: ExportedProgram, names: Names, path: Path) -> None:
    is_quantized = any("quantize" in str(node.target) for node in exported.graph.nodes)
    compile_package(exported, str(path), {_QUANTIZED: "1"} if is_quantized else {})


def interface(path: Path) -> Interface:
    """Native code shows nothing, but a package that `convert` made says if it is quantised."""
    with zipfile.ZipFile(path) as package:
        names = [name for name in package.namelist() if name.endswith("metadata.json")]
        is_quantized = any(_QUANTIZED.encode() in package.read(name) for name in names)
    return Interface(outputs={"": Precision(quantizers=int(is_quantized))})


def load(path: Path, device: str) -> Runnable:
    compiled = load_package(str(path), torch.device(device).index)

    def run(feed: Feed) -> Any:
        return compiled([value for value in feed.values() if isinstance(value, torch.Tensor)])

    return run
