"""Keeps names distinct. Programs and FX graphs are renamed by the same rules."""

import keyword
import logging
import re
from collections.abc import Container, Iterable, Mapping

from pt2kit._errors import InputError

# Generated code needs these for itself.
_RESERVED = ("self", "torch", "pytree", "fx_pytree", "inf", "nan", "device")


def is_valid_name(name: object) -> bool:
    is_identifier = isinstance(name, str) and name.isascii() and name.isidentifier()
    return is_identifier and not keyword.iskeyword(str(name)) and name not in _RESERVED


def check_name(name: object) -> None:
    if not is_valid_name(name):
        raise InputError(
            f"{name!r} can't be a name", "Use a Python identifier that isn't reserved."
        )


def free_name(name: str, taken: Container[str]) -> str:
    """The name if it is free, or else the next numbered one: `x_1` for `x`, `x_4` for `x_3`."""
    numbered = re.fullmatch(r"(.+)_(\d{1,9})", name)
    stem, number = (numbered[1], int(numbered[2])) if numbered else (name, 0)
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


def displaced(names: Iterable[str], wanted: Mapping[str, str]) -> dict[str, str]:
    """New names for those that hold a name that is wanted, and don't give it up themselves."""
    targets = set(wanted.values())
    if len(targets) < len(wanted):
        twice = next(name for name in targets if list(wanted.values()).count(name) > 1)
        raise InputError(f"two things can't both be named {twice!r}")
    ordered = list(dict.fromkeys(names))
    taken = targets.union(ordered)
    moves = {}
    for name in ordered:
        if name in targets and name not in wanted:
            moves[name] = free_name(name, taken)
            taken.add(moves[name])
    return moves


def report_moves(moves: Mapping[str, str]) -> None:
    for old, new in moves.items():
        logging.getLogger("pt2kit").warning("%r was taken, so its holder is now %r", old, new)
