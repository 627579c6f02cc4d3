"""Shows the many tensors of a decoder's cache as one group."""

import re
from collections.abc import Callable, Hashable, Iterable
from itertools import groupby
from typing import TypeVar

T = TypeVar("T")
# As `pt2 export --cache` names them, and as export names those of transformers' own caches.
_CACHE = re.compile(
    r"((?:\w+[:/]|%)?(?:past_key_values|past|present|cross))[._](?:\w+[._])*(?:keys?|values?|\d+)"
    r"(?:[._]\d+)*"
)


def group_name(name: str) -> str:
    """`past_*` for `past_keys_3`. Any name that is no cache's stays as it is."""
    found = _CACHE.fullmatch(name) if len(name) < 100 else None
    return f"{name[: found.end(1) + 1]}*" if found else name


def cache_groups(
    items: Iterable[T], name: Callable[[T], str], form: Callable[[T], Hashable]
) -> list[list[T]]:
    """Neighbours of one cache that have the same `form` are a group, and any other item is one."""
    groups: list[list[T]] = []
    for (shared, _), alike in groupby(items, lambda item: (group_name(name(item)), form(item))):
        group = list(alike)
        groups += [group] if shared.endswith("*") else [[item] for item in group]
    return groups


def group_label(name: str, count: int) -> str:
    return name if count == 1 else f"{group_name(name)} ({count} tensors)"
