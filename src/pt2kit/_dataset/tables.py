"""Datasets as people keep them: tables, lines of text, and folders of images or sounds."""

import csv
import io
import json
from collections import Counter
from pathlib import Path
from typing import Any

from pt2kit._errors import Error, InputError, first_line
from pt2kit._notices import notify

Samples = list[dict[str, Any]]
_MEDIA = {
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"), "image"),
    ".wav": "audio",
}
_LONGEST_CELL = 2**31 - 1


def _text_of(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"line {line} of {path.name!r} isn't UTF-8", "Save the file in the UTF-8 encoding."
        ) from None


def text_lines(path: Path) -> Samples:
    """One text on each line that isn't blank."""
    lines = io.StringIO(_text_of(path), newline=None)
    return [{"text": line.removesuffix("\n")} for line in lines if line.strip()]


def delimited(path: Path) -> Samples:
    """A CSV or TSV file with a header. A column that holds only numbers is read as numbers."""
    lines = io.StringIO(_text_of(path).lstrip("\r\n"), newline="")
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    quoting = 'Put a cell in "quotes" if it holds a separator or a quote, and double its quotes.'
    rows = []
    try:
        header = [name.strip() for name in next(reader, [])]
        _check_header(path, header, delimiter)
        for row in reader:
            if not any(cell.strip() for cell in row):
                continue
            if len(row) != len(header):
                raise InputError(
                    f"line {reader.line_num} of {path.name!r} has {len(row)} cells, but the "
                    f"header has {len(header)}",
                    quoting,
                )
            rows.append(row)
    except csv.Error as error:
        raise InputError(
            f"can't read line {reader.line_num} of {path.name!r}: {error}", quoting
        ) from None
    columns = {
        name: cells if name == "text" else _typed(cells)
        for name, *cells in zip(header, *rows, strict=True)
        if name
    }
    return [{name: cells[n] for name, cells in columns.items()} for n in range(len(rows))]


def _check_header(path: Path, header: list[str], delimiter: str) -> None:
    if len(header) == 1 and (other := next((c for c in ",;\t|" if c in header[0]), None)):
        raise InputError(
            f"the columns of {path.name!r} seem to be separated by {other!r}, not {delimiter!r}",
            "Save it as .csv with commas, or as .tsv with tabs. Its first line names the columns.",
        )
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{path.name!r} has two columns named {twice[0]!r}", "Rename one.")


def _typed(cells: list[str]) -> list[Any]:
    """A code such as 007 is no number, and nor is a word that only Python takes for one."""
    try:
        values = [json.loads(cell, parse_constant=str) for cell in cells]
    except (ValueError, RecursionError):
        return cells
    if all(type(value) is int and abs(value) < 2**63 for value in values):
        return values
    if any(type(v) is float for v in values) and all(type(v) in (int, float) for v in values):
        return [float(value) for value in values]
    return values if all(type(value) is list for value in values) else cells


def parquet(path: Path) -> Samples:
    try:
        import pyarrow
        from pyarrow.parquet import read_table
    except ImportError as error:
        raise Error("this needs pyarrow", "Install pt2kit with its `parquet` extra.") from error
    try:
        return list(read_table(path).to_pylist())
    except pyarrow.ArrowException as error:
        raise InputError(f"can't read {str(path)!r}: {first_line(error)}") from None


def media_files(folder: Path) -> Samples:
    """Its images or sounds, by path. Each subfolder is a class, numbered in sorted order."""
    classes = sorted(e.name for e in folder.iterdir() if e.is_dir() and _is_visible(Path(e.name)))
    found = [*folder.iterdir(), *(file for name in classes for file in (folder / name).rglob("*"))]
    names = (file.relative_to(folder) for file in found if file.is_file())
    visible = sorted(filter(_is_visible, names))
    media = [name for name in visible if name.suffix.lower() in _MEDIA]
    if media and (others := [name for name in visible if name.suffix.lower() not in _MEDIA]):
        notify(
            f"skipped {len(others):,} files that are no image or WAV file, as {str(others[0])!r}"
        )
    loose = [name for name in media if len(name.parts) == 1]
    if loose and len(loose) < len(media):
        raise InputError(
            f"{str(loose[0])!r} lies beside the class folders of {str(folder)!r}",
            "Move it into its class's folder.",
        )
    samples: Samples = []
    for name in media:
        sample = {_MEDIA[name.suffix.lower()]: str(folder / name), "file": name.as_posix()}
        label = {} if loose else {"label": classes.index(name.parts[0]), "class": name.parts[0]}
        samples.append({**sample, **label})
    return samples


def _is_visible(name: Path) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in name.parts)
