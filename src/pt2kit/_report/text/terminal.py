"""Tables and colour. Rich would take longer to import than `pt2 inspect` takes to run."""

import re
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from typing import TypeVar

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_NARROWEST = 10
_COLOUR = re.compile("\x1b\\[\\d+m")


class Styled(str):
    """Text that is safe to print, and may hold our own colour codes."""


def safe(text: object) -> Styled:
    """Text from a file stays text: control characters are spelt out."""
    if isinstance(text, Styled):
        return text
    text = str(text)
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return Styled(text)


def style(text: object, name: str) -> Styled:
    return Styled(f"\x1b[{_CODES[name]}m{safe(text)}\x1b[0m" if text != "" else "")


def join(*parts: object) -> Styled:
    return Styled("".join(map(safe, parts)))


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def screen_width() -> int:
    return max(shutil.get_terminal_size((80, 24)).columns, 40)


def width_of(text: str) -> int:
    text = without_colour(text)
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(unicodedata.combining(char) > 0 for char in text)


def wrapped(text: str, indent: str = "", hanging: str | None = None) -> list[str]:
    return textwrap.wrap(
        safe(text),
        min(screen_width(), 100),
        initial_indent=indent,
        subsequent_indent=indent if hanging is None else hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    """Aligned columns, without the empty ones. A title's `>` aligns right; its `~` allows a cut.

    On a narrow screen, columns that never vary move to a footnote, then `~` columns lose their
    start, and then a long first cell gets a line of its own. In a file, nothing is cut.
    """
    titles = [style(title.lstrip(">~"), "dim") for title in header]
    body = [[safe(cell) for cell in row] for row in rows]
    kept = [index for index in range(len(header)) if index == 0 or any(row[index] for row in body)]
    lines = [titles, *body] if any(titles) else body
    widths = {i: max((width_of(line[i]) for line in lines), default=0) for i in kept}
    screen = shutil.get_terminal_size((0, 0)).columns or sys.maxsize

    def excess() -> int:
        return max(0, len(indent) + sum(widths.values()) + 2 * (len(widths) - 1) - screen)

    constants: list[str] = []
    for index in kept[:0:-1] if len(body) > 1 and any(titles) else ():
        if excess() and len({row[index] for row in body}) == 1:
            constants.insert(0, without_colour(f"{titles[index]} {body[0][index]}"))
            del widths[index]
    for index in (index for index in widths if header[index].startswith("~")):
        widths[index] = max(widths[index] - excess(), min(widths[index], _NARROWEST))
    if any(titles) and excess() < widths[0]:
        widths[0] -= excess()
    result = []
    for line in lines:
        cells: list[str] = list(line)
        if width_of(cells[0]) > widths[0]:
            result.append(indent + cells[0])
            cells[0] = ""
        padded = (_pad(cells[i], width, header[i].startswith(">")) for i, width in widths.items())
        result.append((indent + "  ".join(padded)).rstrip())
    return result + (wrapped(f"In every row: {', '.join(constants)}.", indent) if constants else [])


def _pad(cell: str, width: int, right: bool) -> str:
    if width_of(cell) > width:
        cell = "…" + without_colour(cell)[1 - width :]
    gap = " " * (width - width_of(cell))
    return gap + cell if right else cell + gap


def number(value: float | None) -> str:
    if value is None:
        return ""
    return str(int(value)) if abs(value) < 1e6 and value == int(value) else f"{value:.3g}"


def count(value: float, units: Sequence[str] = ("", "K", "M", "G", "T", "P")) -> str:
    """Three significant digits and a decimal prefix."""
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value /= 1000
        power += 1
    digits = f"{value:.0f}" if power == 0 or value >= 99.95 else f"{value:#.3g}"
    return f"{digits} {units[power]}".rstrip()


def size(nbytes: float) -> str:
    return count(nbytes, ("B", "kB", "MB", "GB", "TB", "PB"))


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


# The many tensors of a decoder's cache are shown as one group.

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
