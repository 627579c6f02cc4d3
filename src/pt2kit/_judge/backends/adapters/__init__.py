"""One file for each built-in back end. Each has the functions that `Adapter` describes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np
import torch
from msgspec import Struct
from torch.export import ExportedProgram

from pt2kit._errors import InputError, listing
from pt2kit._judge.backends.interface import Interface

# A program's flat inputs by name, in order. Those that export fixed are there too.
Feed = dict[str, Any]
Runnable = Callable[[Feed], Any]


class Names(Struct, frozen=True):
    """What the artefact should call its inputs and outputs."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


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


def fed_by_name(feed: Feed, names: list[str]) -> list[object]:
    """The values for an artefact's inputs: by name if it has our names, or else by position."""
    if all(name in feed for name in names):
        return [feed[name] for name in names]
    return fed_by_position(feed, len(names), f"the inputs {listing(names)}")


def fed_by_position(feed: Feed, count: int, described: str) -> list[object]:
    """The values for so many inputs. A converter may or may not keep those that export fixed."""
    values = list(feed.values())
    tensors = [value for value in values if hasattr(value, "shape")]
    for choice in (values, tensors):
        if len(choice) == count:
            return choice
    raise InputError(
        f"the artefact takes {described}, but the program takes {listing(feed)}",
        "Was it made from this program?",
    )


def to_array(value: object) -> Any:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu().resolve_conj().contiguous()
    if tensor.is_complex():  # Neither has complex numbers, and a last axis of two stands for them.
        tensor = torch.view_as_real(tensor)
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()
