"""The name of one tensor, results that are keyed by it, and the syntax of the selectors that pick
such names.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeVar

from msgspec import Struct, structs

from pt2kit._errors import InputError, NotFoundError, did_you_mean, listing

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


PREFIXES = ("type", "depth", "is", "op", "weight", "input", "output")
_SELECTOR = re.compile(
    r"""(?: (?P<percent>%) | (?P<prefix>[a-z]+): )?
        (?P<pattern> (?: \\. | [^\\@\#] )* )
        (?: @(?P<call> \d{1,9} | \* ) )?
        (?: \#(?P<suffix> probs | (?:in)? (?: \d{1,9} | \* ) ) )?""",
    re.VERBOSE | re.DOTALL,
)
_TOKEN = re.compile(r"\\.|\*\*\.?|.", re.DOTALL)


class Selector(Struct, frozen=True):
    """`kind` is `module`, `value` or a prefix. `position` is None for all of a call's `side`."""

    text: str
    kind: str
    pattern: str
    call: int | None = None
    side: str = "out"  # or "in" or "probs"
    position: int | None = 0

    @property
    def name(self) -> str:
        """The pattern without its escapes."""
        return unescape(self.pattern)

    @property
    def is_exact(self) -> bool:
        return self.kind not in ("type", "depth", "is", "op") and not _has_wildcard(self.pattern)

    def matches(self, name: str) -> bool:
        if self.pattern == "*" and self.kind in ("input", "output", "value"):
            return True
        return _matches(_pieces(self.pattern), name)


def parse_selector(text: str) -> Selector:
    if not isinstance(text, str):
        raise InputError(f"a selector is a string, not {text!r}")
    match = _SELECTOR.fullmatch(text)
    if match is None or not match["pattern"]:
        raise InputError(
            f"can't read the selector {text!r}",
            "Write PATTERN[@CALL][#SUFFIX], as in 'layer.*', 'relu@1', 'attn#in0' or "
            "'attn#probs'. A backslash escapes a special character.",
        )
    kind = "value" if match["percent"] else match["prefix"] or "module"
    if match["prefix"] and kind not in PREFIXES:
        raise InputError(
            f"the selector {text!r} has an unknown prefix",
            f"{did_you_mean(kind, PREFIXES)}The prefixes are {', '.join(PREFIXES)} and %.",
        )
    if kind == "is" and match["pattern"] != "leaf":
        raise InputError(f"can't read the selector {text!r}", "Did you mean 'is:leaf'?")
    if kind == "depth" and not re.fullmatch(r"[\d*]+", match["pattern"]):
        raise InputError(f"the selector {text!r} needs a number", "For example, 'depth:2'.")
    if kind not in ("module", "type", "depth", "is") and (match["call"] or match["suffix"]):
        raise InputError(f"{text!r} picks values, but '@' and '#' apply only to module calls")
    call = int(match["call"]) if match["call"] not in (None, "*") else None
    suffix = match["suffix"] or "0"
    if suffix == "probs":
        return Selector(text, kind, match["pattern"], call, "probs")
    side = "in" if suffix.startswith("in") else "out"
    position = None if suffix.endswith("*") else int(suffix.removeprefix("in"))
    return Selector(text, kind, match["pattern"], call, side, position)


def _has_wildcard(pattern: str) -> bool:
    return any(token.startswith("*") for token in _TOKEN.findall(pattern))


@lru_cache(maxsize=256)
def _pieces(pattern: str) -> tuple[tuple[bool, str], ...]:
    """Wildcards, and the literal runs between them."""
    pieces: list[tuple[bool, str]] = []
    for is_wild, tokens in groupby(_TOKEN.findall(pattern), lambda token: token.startswith("*")):
        run = list(tokens)
        pieces += [(True, t) for t in run] if is_wild else [(False, "".join(t[-1] for t in run))]
    return tuple(pieces)


def _matches(pieces: tuple[tuple[bool, str], ...], name: str) -> bool:
    """Tracks every place that the pattern can have reached. A regex would backtrack for ever."""
    places = {0}
    for is_wild, text in pieces:
        if not is_wild:
            places = {place + len(text) for place in places if name.startswith(text, place)}
        elif text == "*":
            places = {end for p in places for end in range(p, (name + ".").index(".", p) + 1)}
        elif text == "**":
            places = set(range(min(places), len(name) + 1))
        else:  # Whole segments, or none.
            places |= {end + 1 for end in range(min(places), len(name)) if name[end] == "."}
        if not places:
            return False
    return len(name) in places
