"""One file for each built-in back end. Each has the functions that `Adapter` describes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct
from torch.export import ExportedProgram

from pt2kit._judge.backends.integer_layers import IntegerLayer
from pt2kit._judge.backends.interface import Interface
from pt2kit._judge.backends.sessions import Feed

__all__ = ["Adapter", "Feed", "Leftovers", "Names", "Runnable"]

Runnable = Callable[[Feed], Any]


class Names(Struct, frozen=True):
    """What the artefact should call its inputs and outputs, and the entries of its metadata.

    `layers` has the quantised ones. Where a weight has become an input, that is its layer's key.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    metadata: dict[str, str] = {}
    layers: dict[str, IntegerLayer] = {}


class Leftovers(Struct, frozen=True, kw_only=True):
    """What a runtime's fast kernels don't cover.

    `partitions` counts the delegates, and `nodes` has each outside them as `(module, operator)`.
    `integer_layers` names the results of the layers that run in integers.
    """

    partitions: int | None = None
    nodes: tuple[tuple[str, str], ...] = ()
    integer_layers: frozenset[str] = frozenset()


class Adapter(Protocol):
    def convert(self, exported: ExportedProgram, names: Names, path: Path) -> Leftovers | None:
        """Write the artefact. Any other files go beside it."""

    def load(self, path: Path, device: str) -> Runnable:
        """A function that gives the artefact's outputs as a flat list."""

    def interface(self, path: Path) -> Interface:
        """What the file says of its inputs and of its precision."""
