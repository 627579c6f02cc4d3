"""What can stand for a program. This module doesn't import torch."""

import sys
from typing import TYPE_CHECKING, ForwardRef, TypeAlias, Union

from pt2kit._archive.source import Readable
from pt2kit._ir.program import Program

if TYPE_CHECKING:
    from torch import device as Device
    from torch.export import ExportedProgram
else:
    Device = ForwardRef("device", module="torch")
    ExportedProgram = ForwardRef("ExportedProgram", module="torch.export")

# Python 3.10 has no `|` for a forward reference.
Loadable: TypeAlias = Union[Program, ExportedProgram, Readable]  # noqa: UP007
DeviceLike: TypeAlias = Union[str, Device, None]  # noqa: UP007


def is_exported(source: object) -> bool:
    module = sys.modules.get("torch.export")
    return module is not None and isinstance(source, module.ExportedProgram)
