"""What the judge needs of a side, whatever that is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import torch
from msgspec import Struct

from pt2kit._ir.program import Program
from pt2kit._report.analysis.alignment import Site
from pt2kit._report.analysis.precision import Precision
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.executor.machine import Held
from pt2kit._torch.modes import full_float32, seeded_generators


@contextmanager
def judging() -> Iterator[None]:
    """The modes in which sides run. The caller's random generators are left as they were."""
    with torch.inference_mode(False), torch.no_grad(), seeded_generators(0), full_float32():
        yield


class Point(Struct, frozen=True):
    """The moment that a site is entered, or that it returns."""

    address: str
    is_input: bool = False


class Ending(Struct):
    """The outputs of one call by name, and the state after it by address.

    `places` has the place in the result of each output that was renamed. `is_partial` means that
    the side may have other outputs, which it didn't keep.
    """

    outputs: dict[str, Any]
    state: dict[str, torch.Tensor] = {}
    places: dict[str, str] = {}
    is_partial: bool = False


# Gets a point's tensors, and returns those to go on with: the same objects where nothing changes.
Visit: TypeAlias = Callable[[Point, list[torch.Tensor]], list[torch.Tensor]]


def unvisited(_: Point, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return tensors


class Player(ABC):
    """A side from its first call on, with fresh state."""

    @abstractmethod
    def play(self, call: Inputs, visit: Visit = unvisited) -> Ending:
        """Make one call, and show each point to `visit`."""

    def stream(self, call: Inputs, seen: dict[Point, list[Held]]) -> Iterator[Ending | None]:
        """Make one call, adding to `seen`. A player that can pause yields None until its ending."""

        def keep(point: Point, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            seen[point] = [Held(tensor.clone()) for tensor in tensors]
            return tensors

        yield self.play(call, keep)


class Side(ABC):
    """One party to a comparison. A side that shows only its outputs needs just `player`."""

    engine: Literal["program", "eager", "saved", "runtime"]
    signature: Program | None = None  # the program that says how it takes its inputs
    size_limits: Mapping[str, int] = {}  # by symbol, where it takes less than the signature says
    device_type: str | None = None  # whose generator it draws from, if it is torch's
    is_random = False
    is_stateful = False
    can_run = True  # whether it takes any inputs, and not just those that it was made on
    can_be_corrected = False  # whether it goes on with the tensors that `visit` returns
    takes_any_shape = False  # whether those may have another shape

    @abstractmethod
    def player(self, addresses: Collection[str]) -> Player:
        """A player that shows the points of these sites."""

    @abstractmethod
    def precisions(self, call: Inputs) -> Mapping[str, Precision]:
        """That of each output, by name."""

    def input_dtypes(self, call: Inputs) -> list[tuple[str, torch.Tensor, torch.dtype]]:
        """Each float input's name and value, and the dtype that this side takes it in."""
        return []

    def sites(self, call: Inputs) -> list[Site]:
        """The module calls or values that it can show, in the order in which they return."""
        return []

    def gradients(
        self,
        call: Inputs,
        addresses: Collection[str],
        grad_of: Callable[[object], torch.Tensor],
        *,
        through_no_grad: bool = False,
    ) -> Mapping[str, torch.Tensor | None]:
        return {}

    def made_by(self, address: str, call: Inputs) -> list[torch.Tensor] | None:
        """Every tensor that a module call's own code computes, if the side can tell."""
        return None
