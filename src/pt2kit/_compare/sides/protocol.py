"""One side of a comparison: a program, an eager model, or tensors that were saved."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

import torch
from msgspec import Struct

from pt2kit._analysis.alignment import Site
from pt2kit._runtime.state import Held

Arguments = tuple[Any, Any]  # args and kwargs


class Point(Struct, frozen=True):
    """The moment that a place is entered, or that it returns."""

    address: str
    is_input: bool = False


class Ending(Struct):
    """The outputs of one call by name, and the state after it by address."""

    outputs: dict[str, Any]
    state: dict[str, torch.Tensor]


# Gets a point's tensors, and returns those to go on with: the same objects where nothing changes.
Visit = Callable[[Point, list[torch.Tensor]], list[torch.Tensor]]


class Player(Protocol):
    """A side from its first call on, with fresh state."""

    def play(self, call: Arguments, visit: Visit) -> Ending:
        """Make one call, and show each point to `visit`."""

    def stream(self, call: Arguments, seen: dict[Point, list[Held]]) -> Iterator[Ending | None]:
        """Make one call a little at a time, adding to `seen`. The last item is its ending."""


class Side(Protocol):
    dtype: torch.dtype | None  # the coarsest float that it computes in
    is_random: bool

    def places(self, call: Arguments) -> list[Site]: ...

    def player(self, addresses: Collection[str]) -> Player: ...

    def gradients(
        self, call: Arguments, addresses: Collection[str], grad_of: Callable[[Any], Any]
    ) -> Mapping[str, Any]: ...


def all_at_once(player: Player, call: Arguments, seen: dict[Point, list[Held]]) -> Iterator[Ending]:
    """`stream` for a player that can't be paused."""

    def keep(point: Point, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        seen[point] = [Held(tensor.clone()) for tensor in tensors]
        return tensors

    yield player.play(call, keep)


class SavedSide:
    """The tensors of a trace or a capture file. It can't be run on other inputs."""

    is_random = False

    def __init__(
        self,
        tensors: Mapping[str, Any],
        gradients: Mapping[str, Any],
        outputs: dict[str, Any] | None = None,
    ) -> None:
        self._tensors = {a: t for a, t in tensors.items() if isinstance(t, torch.Tensor)}
        self._gradients = gradients
        named = {
            a.removeprefix("output:"): t
            for a, t in self._tensors.items()
            if a.startswith("output:")
        }
        self._outputs = outputs or named
        self._addresses: Collection[str] = ()
        self.dtype = coarsest(tensor.dtype for tensor in self._tensors.values())

    def places(self, call: Arguments) -> list[Site]:
        others = ("output:", "input:", "weight:")
        own = (
            a for a in self._tensors if not a.startswith(others) and "#" not in a.replace("\\#", "")
        )
        return [Site(address, depth=address.count(".") + 1) for address in own]

    def player(self, addresses: Collection[str]) -> "SavedSide":
        self._addresses = addresses
        return self

    def play(self, call: Arguments, visit: Visit) -> Ending:
        for address, tensor in self._tensors.items():
            base = address.removesuffix("#in0")
            if base in self._addresses:
                visit(Point(base, base != address), [tensor])
        return Ending(self._outputs, {})

    def stream(self, call: Arguments, seen: dict[Point, list[Held]]) -> Iterator[Ending]:
        return all_at_once(self, call, seen)

    def gradients(
        self, call: Arguments, addresses: Collection[str], grad_of: object
    ) -> Mapping[str, Any]:
        return self._gradients


def coarsest(dtypes: Any) -> torch.dtype | None:
    floats = {dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1}
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)
