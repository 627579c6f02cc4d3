"""A finished file, loaded on its runtime. Of these, only ExecuTorch's imports torch.

The judge's worker and `pt2 run` use the same sessions, so what is checked is what runs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pt2kit._errors import InputError, listing
from pt2kit._ir.spec import Spec
from pt2kit._runtime.arrays import Array, to_array

# A program's flat inputs by name, in order. Those that export fixed are there too.
Feed = dict[str, Any]


class RuntimeSession(ABC):
    """`inputs` and `outputs` are as the file declares them. Methods raise the runtime's errors."""

    inputs: dict[str, Spec]
    outputs: list[str]

    @abstractmethod
    def __init__(self, path: Path, threads: int) -> None:
        """With 0 threads, the runtime chooses."""

    @abstractmethod
    def __call__(self, feed: Feed) -> list[Any]:
        """The outputs, in memory of their own."""

    @abstractmethod
    def metadata(self, key: str) -> str:
        """An entry of the file's metadata, or "" if it has none such."""

    def steps(self) -> Callable[[Feed], list[Any]]:
        """A function for calls of which each takes the cache that the last one gave."""
        return self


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


def dense_array(value: object) -> Array:
    """No runtime has complex numbers, so a last axis of two stands for them."""
    array = np.asarray(to_array(value), order="C")
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
