"""What the judge needs of a side, whatever that is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from msgspec import Struct

from pt2kit._analysis.alignment import Site
from pt2kit._runtime.state import Held

Arguments: TypeAlias = tuple[Any, Any]  # args and kwargs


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


class Player(ABC):
    """A side from its first call on, with fresh state."""

    @abstractmethod
    def play(self, call: Arguments, visit: Visit) -> Ending:
        """Make one call, and show each point to `visit`."""

    def stream(self, call: Arguments, seen: dict[Point, list[Held]]) -> Iterator[Ending | None]:
        """Make one call, adding to `seen`. A player that can pause yields None until its ending."""

        def keep(point: Point, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            seen[point] = [Held(tensor.clone()) for tensor in tensors]
            return tensors

        yield self.play(call, keep)


class Side(ABC):
    """One party to a comparison. A side that shows only its outputs needs just `player`."""

    dtype: torch.dtype | None = None  # the coarsest float that it computes in
    device_type: str | None = None  # whose generator it draws from, if it is torch's
    is_random = False
    is_quantized = False
    is_stateful = False
    can_run = True  # whether it takes any inputs, and not just those that it was made on
    can_be_corrected = False  # whether it goes on with the tensors that `visit` returns
    takes_any_shape = False  # whether those may have another shape

    @abstractmethod
    def player(self, addresses: Collection[str]) -> Player:
        """A player that shows the points of these sites."""

    def sites(self, call: Arguments) -> list[Site]:
        """The module calls or values that it can show, in the order in which they return."""
        return []

    def gradients(
        self, call: Arguments, addresses: Collection[str], grad_of: Callable[[Any], Any]
    ) -> Mapping[str, Any]:
        return {}

    def made_by(self, address: str, call: Arguments) -> list[torch.Tensor] | None:
        """Every tensor that a module call's own code computes, if the side can tell."""
        return None


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype | None:
    floats = {dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1}
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)
