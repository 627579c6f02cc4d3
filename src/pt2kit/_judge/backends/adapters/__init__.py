"""One file for each built-in back end. Each has the functions that `Adapter` describes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct
from torch.export import ExportedProgram

from pt2kit._judge.backends.interface import Interface
from pt2kit._judge.backends.sessions import Feed

__all__ = ["Adapter", "Feed", "Leftovers", "Names", "Runnable"]

Runnable = Callable[[Feed], Any]


class Names(Struct, frozen=True):
    """What the artefact should call its inputs and outputs, and the entries of its metadata."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    metadata: dict[str, str] = {}


class Leftovers(Struct, frozen=True):
    """How many delegates there are, and each node outside them as `(module, operator)`."""

    partitions: int
    nodes: tuple[tuple[str, str], ...]


class Adapter(Protocol):
    def convert(self, exported: ExportedProgram, names: Names, path: Path) -> Leftovers | None:
        """Write the artefact. Any other files go beside it."""

    def load(self, path: Path, device: str) -> Runnable:
        """A function that gives the artefact's outputs as a flat list."""

    def interface(self, path: Path) -> Interface:
        """What the file says of its inputs and of its precision."""
