"""CSV and TSV tables, JSON Lines and plain lines, read by index without being held in memory."""

import csv
import itertools
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from pt2kit._data.tensor_files import parse_json
from pt2kit._errors import InputError, first_line
from pt2kit._notices import notify

_RECORDS_PER_BOOKMARK = 64
_LONGEST_CELL = 2**31 - 1
_LINES_TO_FIND_HEADER = 20
_USUAL_NAMES = ("text", "text_pair", "image", "audio", "label", "file_name")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[-+]?[0-9]+)?|nan|inf(inity)?)")
_LIKE_A_NUMBER = re.compile(r"[-+(]?[0-9][0-9.,' ]*[-)%]?")
_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)
_QUOTED_CELL = re.compile(r'"[^"]*(""[^"]*)*"')
_QUOTING = 'Put a cell in "quotes" if it holds a separator or a quote, and double its quotes.'


class _TextFile(ABC):
    """A sequence of records, each of which takes one line or more.

    Asking a text stream for its place is slow, so only one record in several has a bookmark, and
    the records from one bookmark to the next are read together.
    """

    _refuses_stray_bytes = True

    def __init__(self, path: Path, encoding: str = "utf-8-sig") -> None:
        self._path = path
        self._encoding = encoding
        self._bookmarks: list[tuple[int, int]] = []  # a place, and the lines before it
        self._length = 0
        self._block: tuple[int, list[Any]] = (-1, [])
        self._line = 0  # the number of the last line that was read
        self._first_line = 1

    def _records(self, lines: Iterator[str]) -> Iterator[object]:
        """It must take no line before it needs it, or the bookmarks would be too far on."""
        return (line for line in lines if line.strip("\ufeff").strip())

    @abstractmethod
    def _sample(self, record: Any, line: int) -> object:
        """What a record that starts on this line holds."""

    def _lines(self, place: int = 0, lines_before: int = 0) -> Iterator[str]:
        self._line = lines_before
        with self._path.open(encoding=self._encoding, errors="surrogateescape", newline="") as file:
            file.seek(place)
            self._tell = file.tell
            for line in iter(file.readline, ""):
                self._line += 1
                if self._refuses_stray_bytes and not line.isascii():
                    self._require_utf8(line)
                if self._line >= self._first_line:
                    yield line.rstrip("\x1a")  # DOS ended files with ^Z.

    def _require_utf8(self, line: str) -> None:
        try:
            line.encode()
        except UnicodeEncodeError:
            raise InputError(
                f"line {self._line} of {self._path.name!r} isn't UTF-8",
                "Save the file in the UTF-8 encoding.",
            ) from None

    def _scan(self, visit: Callable[[Any], None] = lambda _: None) -> None:
        """Read the file through once, to count the records and set the bookmarks."""
        self._bookmarks, self._length = [(0, 0)], 0
        for record in self._records(self._lines()):
            visit(record)
            self._length += 1
            if self._length % _RECORDS_PER_BOOKMARK == 0:
                self._bookmarks.append((self._tell(), self._line))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        number, offset = divmod(range(self._length)[index], _RECORDS_PER_BOOKMARK)
        if number != self._block[0]:
            records = self._records(self._lines(*self._bookmarks[number]))
            block = itertools.islice(records, _RECORDS_PER_BOOKMARK)
            self._block = number, [(record, self._line) for record in block]
        if offset >= len(self._block[1]):
            raise InputError(f"{self._path.name!r} got shorter while it was read")
        return self._sample(*self._block[1][offset])


class TextLines(_TextFile):
    """One text on each line that isn't blank, without the spaces at its end."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._scan()

    def _sample(self, record: str, line: int) -> dict[str, str]:
        return {"text": record.rstrip()}


class JsonLines(_TextFile):
    """One JSON value on each line that isn't blank."""

    _refuses_stray_bytes = False  # They spoil only their own line.

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            super().__init__(path, json.detect_encoding(file.read(4)))
        self._scan()
        if path.suffix.lower() == ".json" and len(self) == 1:
            raise InputError(
                f"{str(path)!r} is one JSON document", "Write JSON Lines: one sample on each line."
            )

    def _sample(self, record: str, line: int) -> object:
        try:
            return parse_json(record.encode(errors="surrogateescape"))
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"line {line} of {self._path.name!r} isn't JSON: "
                f"{getattr(error, 'msg', None) or first_line(error)}",
                "JSON Lines has one whole sample on each line, in UTF-8.",
            ) from None


class _Line(Struct):
    """One of a table's first lines, cut at the separator that it shows."""

    number: int
    cells: list[str]
    separator: str
    is_spaced: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_only_words(self) -> bool:
        return not any(_sort_of(cell) for cell in self.cells)

    def is_like(self, other: "_Line") -> bool:
        """Whether both have numbers, lists and words in the same columns."""
        pairs = zip(self.cells, other.cells, strict=False)
        is_same = all(_sort_of(own) == _sort_of(theirs) for own, theirs in pairs if own and theirs)
        return is_same and len(self.cells) == len(other.cells)


class Delimited(_TextFile):
    """A table whose rows are dicts. A column that holds only numbers is read as numbers.

    `inputs` are the names that the program reads, and `columns` the user's names for columns. The
    header is known by them.
    """

    def __init__(
        self, path: Path, inputs: Collection[str] = (), columns: Mapping[str, str] = {}
    ) -> None:
        super().__init__(path)
        csv.field_size_limit(_LONGEST_CELL)
        head = self._head()
        if not head:
            return
        wanted = {name.lower() for name in (*_USUAL_NAMES, *inputs, *columns.values())}
        header = _header_among(head, wanted, columns.values())
        top = header or head[0]
        if top is not head[0]:
            notify(f"skipped the title of {path.name!r}, above its header on line {top.number}")
        self._first_line = top.number + 1 if header else top.number
        self._width = len(top.cells)
        self._dialect: dict[str, Any] = {
            "delimiter": top.separator,
            "skipinitialspace": top.is_spaced,
        }
        self._settle_quoting()

        names = header.cells if header else [str(place) for place in range(self._width)]
        texts = {columns.get(name, name).lower() for name in ("text", "text_pair")}
        self._columns = [_Column(name, is_text=name.lower() in texts) for name in names]
        self._scan(self._tally)
        if not header:
            self._name_the_text(columns)
        self._check_names()
        for column in self._columns:
            column.notify_of_spoiling_cell()
        if self._length > 1 and _TOTAL.fullmatch(str(next(iter(self[-1].values()), ""))):
            notify(f"the last row of {path.name!r} is read as a sample; remove it if it is a total")

    def _head(self) -> list[_Line]:
        usual = "\t" if self._path.suffix.lower() == ".tsv" else ","
        separators, head = f"{usual}\t;,|", []
        for text in self._lines():
            if self._line == 1 and (stated := re.match(r'"?sep=(.)"?[\r\n]', text)):
                separators = stated[1]  # As Excel takes it.
                continue
            bare = re.sub(r'"[^"]*"', "", text)
            separator = next((own for own in separators if own in bare), separators[0])
            is_spaced = bare.count(f"{separator} ") == bare.count(separator) > 0
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=is_spaced), [])
            if text.count('"') % 2 and separator == "\t":
                cells = text.split(separator)
            line = _Line(self._line, [cell.strip() for cell in cells], separator, is_spaced)
            if line.filled:
                head.append(line)
            if len(head) == _LINES_TO_FIND_HEADER:
                break
        return head

    def _settle_quoting(self) -> None:
        """Many TSV files, such as GLUE's, quote nothing, so a quote in them is only a character.

        Two such quotes would make one cell of all the rows between them. That is so if each line
        is a whole row as it stands: a line break that is really inside a cell leaves short lines.
        """
        separator, stray = self._dialect["delimiter"], 0
        for line in self._lines():
            cells = line.rstrip("\r\n").split(separator)
            if len(cells) != self._width and "".join(cells).strip():
                return
            if not stray and '"' in line and any(map(_has_stray_quote, cells)):
                stray = self._line
        if not stray:
            return
        place = f"the quote on line {stray} of {self._path.name!r}"
        is_valid_as_quoted = False
        if separator != "\t" or self._width == 1:
            with suppress(InputError):
                self._scan()
                is_valid_as_quoted = True
        if separator == "\t" and is_valid_as_quoted:
            raise InputError(
                f"{place} may be text, or may open a cell of several lines",
                "Name the file .txt for one text on each line, or .csv for quoted cells.",
            )
        if separator == "\t":
            self._dialect["quoting"] = csv.QUOTE_NONE
            notify(f"took the quotes for text, since {place} encloses no cell")
        elif is_valid_as_quoted and self._width > 1:
            notify(f"{place} makes one cell of several lines that look like rows. {_QUOTING}")

    def _records(self, lines: Iterator[str]) -> Iterator[list[str]]:
        try:
            for row in csv.reader(lines, strict=True, **self._dialect):
                if not "".join(row).strip():
                    continue
                if len(row) != self._width:
                    raise InputError(
                        f"line {self._line} of {self._path.name!r} has {len(row)} cells, but the "
                        f"table has {self._width} columns",
                        _QUOTING,
                    )
                yield row
        except csv.Error as error:
            raise InputError(
                f"can't read line {self._line} of {self._path.name!r}: {error}", _QUOTING
            ) from None

    def _tally(self, row: list[str]) -> None:
        for column, cell in zip(self._columns, row, strict=True):
            column.add(cell, self._line)

    def _name_the_text(self, columns: Mapping[str, str]) -> None:
        """With no header, columns go by their position. A lone column of words is the text."""
        words = [column for column in self._columns if column.reader() is str]
        if len(words) == 1 and words[0].name not in columns.values():
            words[0].name = "text"
        names = ", ".join(column.name for column in self._columns)
        notify(f"{self._path.name!r} has no header, so its columns are called {names}")

    def _check_names(self) -> None:
        name = self._path.name
        for place, column in enumerate(self._columns):
            if place and not column.name and column.is_filled:  # The first may be an index.
                raise InputError(f"column {place + 1} of {name!r} has no name", "Give it one.")
        for own, count in Counter(column.name for column in self._columns).items():
            if own and count > 1:
                raise InputError(f"{name!r} has two columns named {own!r}", "Rename one.")

    def _sample(self, record: list[str], line: int) -> object:
        cells = zip(self._columns, record, strict=True)
        return {column.name: column.reader()(cell) for column, cell in cells if column.name}


def _has_stray_quote(cell: str) -> bool:
    return cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell)


def _header_among(head: list[_Line], wanted: set[str], named: Collection[str]) -> _Line | None:
    """The line that names the columns, or None if the first is a row like the others."""
    first = head[0]
    for place, line in enumerate(head):
        if wanted.isdisjoint(cell.lower() for cell in line.cells if not cell.isdecimal()):
            continue
        # A cell of data may be a wanted word too, but then the lines above it are rows as well.
        below = head[min(place + 1, len(head) - 1)]
        are_titles = all(own.filled == 1 or not own.is_like(below) for own in head[:place])
        if line is first or (line.has_only_words and are_titles):
            return line
    if len(head) > 1 and not first.is_like(head[1]) and first.filled > 1:
        return first
    if not first.has_only_words and (len(head) == 1 or first.is_like(head[1])):
        return None
    if named and all(name.isdecimal() for name in named) and first.is_like(head[-1]):
        return None  # All cells are words, and the user asks for columns by their position.
    wide = next((line for line in head if line.filled > 1), first)
    return wide if wide.has_only_words else first


def _plain(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    return cell.strip().lower()


def _sort_of(cell: str) -> str:
    """`number`, `list`, or nothing for words."""
    plain = _plain(cell)
    if _LIKE_A_NUMBER.fullmatch(plain) or _FLOAT.fullmatch(plain):
        return "number"
    return "list" if re.match(r"\[[\[\s]*[-0-9.]", plain) else ""


class _Column:
    """Numbers, or JSON lists, if every cell is one. A code such as 007 is no number."""

    def __init__(self, name: str, *, is_text: bool) -> None:
        self.name = name
        self.is_filled = False
        self._is_text = is_text
        self._cells = self._integers = self._floats = self._lists = 0
        self._figures = 0  # cells that a person would call numbers
        self._codes = 0
        self._spoiler: tuple[int, str] | None = None

    def add(self, cell: str, line: int) -> None:
        if self._is_text:
            return
        plain = _plain(cell)
        self._cells += 1
        self.is_filled = self.is_filled or bool(plain)
        if _INTEGER.fullmatch(plain):
            self._integers += 1
        elif _FLOAT.fullmatch(plain):
            self._floats += 1
        elif plain.startswith("["):
            with suppress(ValueError, RecursionError):
                json.loads(cell)
                self._lists += 1
        else:
            self._figures += bool(_LIKE_A_NUMBER.fullmatch(plain))
            self._codes += plain.isdecimal()
            self._spoiler = self._spoiler or (line, cell)

    def reader(self) -> Callable[[str], object]:
        if self._is_text:
            return str
        if self._integers == self._cells:
            return lambda cell: int(_plain(cell))
        if self._integers + self._floats == self._cells:
            return lambda cell: float(_plain(cell))
        return json.loads if self._lists == self._cells else str

    def notify_of_spoiling_cell(self) -> None:
        """Nothing is guessed of 1,234 or n/a. In a column of mostly figures, it is named."""
        is_mostly_figures = 2 * (self._integers + self._floats + self._figures) >= self._cells
        is_all_digits = self._integers + self._codes == self._cells
        if self.name and self._spoiler and is_mostly_figures and not is_all_digits:
            line, cell = self._spoiler
            notify(
                f"read the column {self.name!r} as text, since line {line} has {cell!r}; write "
                "numbers like -1234.5"
            )
