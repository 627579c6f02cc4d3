"""Results keyed by address."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pt2kit._errors import NotFoundError, did_you_mean, listing
from pt2kit._ir.selector import canonical, nth_repeat

T = TypeVar("T")


class ByAddress(Mapping[str, T]):
    """A mapping that also takes the long spelling (`relu@0#0`), and explains a missing key."""

    def __init__(
        self, items: dict[str, T], absent: Mapping[str, str] | None = None, hint: str = ""
    ) -> None:
        """`absent` says why some addresses have no entry, and `hint` why any other might not."""
        self._items = items
        self._absent = absent or {}
        self._hint = hint

    def __getitem__(self, address: str) -> T:
        key = canonical(address) if isinstance(address, str) else address
        if key in self._items:
            return self._items[key]
        if key in self._absent:
            raise NotFoundError(f"{address!r} {self._absent[key]}")
        near = did_you_mean(str(address), self._items)
        raise NotFoundError(
            f"there is nothing at {address!r}",
            self._hint or near or f"The addresses are {listing(self._items)}.",
        )

    def get(self, address: str, default: Any = None) -> Any:
        return self._items.get(canonical(address), default)

    def __contains__(self, address: object) -> bool:
        return isinstance(address, str) and canonical(address) in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<{len(self)} by address: {listing(self, 6)}>"


class Repeats:
    """Names each sighting of an address. One inside a loop counts as a new call every time."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._taken: set[str] = set()

    def name(self, address: str) -> str:
        count = self._counts.get(address, 0)
        while (name := nth_repeat(address, count)) in self._taken:
            count += 1
        self._counts[address] = count + 1
        self._taken.add(name)
        return name
