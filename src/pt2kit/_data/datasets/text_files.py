"""CSV and TSV files, and plain lines of text."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from pt2kit._errors import InputError
from pt2kit._notices import notify

Samples = list[dict[str, Any]]
_Lines = dict[int, list[str]]  # Each row's cells, by the number of its line.

_LONGEST_CELL = 2**31 - 1
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[-+]?[0-9]+)?|nan|inf(inity)?)")
_LIKE_A_NUMBER = re.compile(r"[-+(]?[0-9][0-9.,' ]*[-)%]?")
_QUOTING = 'Put a cell in "quotes" if it holds a separator or a quote, and double its quotes.'
_HEADER = "The first line must name the columns, so remove any title above that."


def _text_of(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig").rstrip("\x1a")  # DOS ended files with ^Z.
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"line {line} of {path.name!r} isn't UTF-8", "Save the file in the UTF-8 encoding."
        ) from None


def text_lines(path: Path) -> Samples:
    """One text on each line that isn't blank, without the spaces at its end."""
    lines = io.StringIO(_text_of(path), newline=None)
    return [{"text": line.rstrip()} for line in lines if line.strip()]


def delimited(path: Path) -> Samples:
    """A table with a header. A column that holds only numbers is read as numbers."""
    text = _text_of(path)
    stated = re.match(r'"?sep=(.)"?(?=[\r\n])', text)  # As Excel takes it.
    text = text[stated.end() :] if stated else text
    first_line = next((line for line in io.StringIO(text, newline=None) if line.strip()), "")
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    unquoted = re.sub(r'"[^"]*"', "", first_line)
    separator = stated[1] if stated else next((c for c in f"{usual}\t;,|" if c in unquoted), usual)
    is_spaced = unquoted.count(f"{separator} ") == unquoted.count(separator) > 0
    try:
        lines = _lines(path, text, delimiter=separator, skipinitialspace=is_spaced)
    except InputError as error:
        lines = _unquoted_lines(path, text, error) if separator == "\t" else {}
        if not lines:
            raise
    if not lines:
        return []
    header = [name.strip() for name in lines.pop(min(lines))]
    columns = {}
    for place, name in enumerate(header):
        cells = {number: row[place] for number, row in lines.items()}
        if name:
            columns[name] = list(cells.values()) if name == "text" else _typed(name, cells)
        elif place and any(cell.strip() for cell in cells.values()):  # The first may be an index.
            raise InputError(f"column {place + 1} of {path.name!r} has no name", _HEADER)
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{path.name!r} has two columns named {twice[0]!r}", "Rename one.")
    return [{name: cells[n] for name, cells in columns.items()} for n in range(len(lines))]


def _lines(path: Path, text: str, **dialect: Any) -> _Lines:
    """The rows that aren't blank, which must all be as wide as the first."""
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(io.StringIO(text, newline=""), strict=True, **dialect)
    try:
        numbered = [(reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise InputError(
            f"can't read line {reader.line_num} of {path.name!r}: {error}", _QUOTING
        ) from None
    lines = {number: row for number, row in numbered if any(cell.strip() for cell in row)}
    width = len(next(iter(lines.values()), ()))
    for number, row in lines.items():
        if len(row) != width:
            raise InputError(
                f"line {number} of {path.name!r} has {len(row)} cells, but the header has {width}",
                f"{_HEADER} {_QUOTING}",
            )
    return lines


def _unquoted_lines(path: Path, text: str, failure: InputError) -> _Lines:
    """Many TSV files, such as GLUE's, quote nothing, so a quote in them is only a character."""
    with suppress(InputError):
        lines = _lines(path, text, delimiter="\t", quoting=csv.QUOTE_NONE)
        notify(f"took the quotes in {path.name!r} for text, since otherwise {failure.message}")
        return lines
    return {}


def _typed(name: str, cells: dict[int, str]) -> list[Any]:
    """Numbers, or JSON lists, if every cell is one. A code such as 007 is no number.

    Nothing is guessed of 1,234 or n/a. If the column is mostly figures, a notice names that cell.
    """
    texts = list(cells.values())
    plain = [
        unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip().lower() for text in texts
    ]
    if all(map(_INTEGER.fullmatch, plain)):
        return [int(text) for text in plain]
    is_number = [bool(_INTEGER.fullmatch(text) or _FLOAT.fullmatch(text)) for text in plain]
    if all(is_number):
        return [float(text) for text in plain]
    if all(text.startswith("[") for text in plain):
        with suppress(ValueError, RecursionError):
            return [json.loads(text) for text in texts]
    figures = sum(bool(_LIKE_A_NUMBER.fullmatch(text)) for text in plain)
    if 2 * figures >= len(plain) and not all(map(str.isdecimal, plain)):
        line = list(cells)[is_number.index(False)]
        notify(
            f"read the column {name!r} as text, since line {line} has {cells[line]!r}; write "
            "numbers like -1234.5"
        )
    return texts
