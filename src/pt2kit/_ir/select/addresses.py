"""The name of one tensor, and results that are keyed by it."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from msgspec import Struct, structs

from pt2kit._errors import NotFoundError, did_you_mean, listing

T = TypeVar("T")
_PREFIXES = {
    "module": "",
    "value": "%",
    "weight": "weight:",
    "input": "input:",
    "output": "output:",
}
_KINDS = {prefix: kind for kind, prefix in _PREFIXES.items()}
_ADDRESS = re.compile(
    r"""(?P<prefix> % | weight: | input: | output: |)
        (?P<name> (?: \\. | [^\\@\#] )* )
        (?: @(?P<call> \d{1,9} ) )?
        (?: \#(?: (?P<probs>probs) | (?P<is_input>in)? (?P<position> \d{1,9} ) ) )?""",
    re.VERBOSE | re.DOTALL,
)


class Address(Struct, frozen=True):
    """One tensor. `str` spells it, and `parse` reads that back.

    `kind` is `module`, `value`, `weight`, `input` or `output`. `call` counts a module's calls, or a
    loop's passes. A module's tensor is the `position`th on one `side`: `out`, `in` or `probs`.
    """

    kind: str
    name: str
    call: int = 0
    side: str = "out"
    position: int = 0

    @staticmethod
    @lru_cache(maxsize=8192)
    def parse(text: str) -> "Address":
        """Text that is no address, as another runtime's file may hold, is taken for a name."""
        match = _ADDRESS.fullmatch(text)
        if match is None:
            return Address("module", text)
        side = "in" if match["is_input"] else "out"
        return Address(
            kind=_KINDS[match["prefix"]],
            name=unescape(match["name"]),
            call=int(match["call"] or 0),
            side="probs" if match["probs"] else side,
            position=int(match["position"] or 0),
        )

    @property
    def site(self) -> "Address":
        """The call itself, or its first result."""
        return self.port("out", 0)

    def port(self, side: str, position: int = 0) -> "Address":
        return Address(self.kind, self.name, self.call, side, position)

    def __str__(self) -> str:
        text = _PREFIXES[self.kind] + escape(self.name)
        if self.call:
            text += f"@{self.call}"
        if self.side == "probs":
            return f"{text}#probs"
        if self.side == "in":
            return f"{text}#in{self.position}"
        return f"{text}#{self.position}" if self.position else text


def value_address(name: str) -> str:
    return str(Address("value", name))


def escape(name: str) -> str:
    """A name as an address spells it."""
    if name.replace(".", "_").isidentifier():
        return name
    return "".join("\\" + char if char in "\\*@#%:" else char for char in name)


def unescape(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text, flags=re.DOTALL)


def canonical(address: str) -> str:
    """The address without `@0` and `#0`, as results are keyed."""
    is_long = "@0" in address or address.endswith("#0")
    return str(Address.parse(address)) if is_long and _ADDRESS.fullmatch(address) else address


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
        while (name := _later(address, count)) in self._taken:
            count += 1
        self._counts[address] = count + 1
        self._taken.add(name)
        return name


def _later(address: str, count: int) -> str:
    if not count:
        return address
    first = Address.parse(address)
    return str(structs.replace(first, call=first.call + count))
