"""The syntax of selectors and addresses."""

import re
from functools import lru_cache
from itertools import groupby

from msgspec import Struct

from pt2kit._errors import InputError, did_you_mean
from pt2kit._ir.select.addresses import unescape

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
