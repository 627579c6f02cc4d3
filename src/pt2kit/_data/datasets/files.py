"""Datasets on disk, as sequences that read one item at a time."""

import array
import io
import json
import os
import re
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from safetensors import SafetensorError, safe_open

from pt2kit._data.datasets.delimited import Samples, delimited, text_lines
from pt2kit._data.tensor_files import SUFFIXES, parse_json, read_tensors
from pt2kit._errors import Error, InputError, first_line, listing
from pt2kit._notices import notify
from pt2kit._torch.provenance import our_imports

_LINES_PER_BOOKMARK = 64


class Indexed(Protocol):
    """Something whose items are read by index, such as a torch `Dataset`. It needs a length too."""

    def __getitem__(self, index: Any, /) -> Any: ...


Dataset: TypeAlias = str | os.PathLike[str] | Indexed | Iterable[Any]


def open_dataset(path: Path) -> Any:
    """A file or folder as a sequence of samples. A file's ending says what format it has."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"the dataset {str(path)!r} doesn't exist", "Check the path.")
    try:
        if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
            return saved_dataset(path)
        if (path / "dataset_dict.json").is_file():
            splits = sorted(entry.name for entry in path.iterdir() if entry.is_dir())
            raise InputError(
                f"{str(path)!r} has the splits {listing(splits)}", "Give the folder of one."
            )
        if path.is_dir():
            has_tensors = any(entry.suffix.lower() in SUFFIXES for entry in path.iterdir())
            return Folder(path) if has_tensors else media_files(path) or Folder(path)
        if suffix in (".csv", ".tsv"):
            return delimited(path)
        if suffix == ".txt":
            return text_lines(path)
        if suffix == ".parquet":
            return parquet(path)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return JsonLines(path)
        if suffix == ".npy":
            return np.lib.format.open_memmap(path, mode="r")
        if suffix == ".safetensors":
            return Table(_mapped_columns(path))
    except InputError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"can't read {str(path)!r}: {first_line(error)}") from None
    if suffix in SUFFIXES:
        content = read_tensors(path)
        return Table(dict(enumerate(content)), tuple) if isinstance(content, tuple) else content
    raise InputError(
        f"can't tell the format of the dataset {str(path)!r}",
        "Give a folder of tensor files, images or sounds, a .csv, .tsv, .parquet, .txt, .npy, "
        ".safetensors or .jsonl file, or script.py:func.",
    )


def _mapped_columns(path: Path) -> Mapping[str, Any]:
    try:
        file = safe_open(path, "pt")
    except SafetensorError:  # Our own reader takes more, or else names the cause.
        columns: Mapping[str, Any] = read_tensors(path)
        return columns
    return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118


class Table:
    """Columns of equal length. A sample is one row of each."""

    def __init__(self, columns: Mapping[Any, Any], form: type = dict) -> None:
        self._columns = columns
        self._form = form
        lengths = {name: _length(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1 or None in lengths.values():
            raise InputError(
                "the dataset's columns must have one row for each sample, but have "
                + listing(f"{name}: {length}" for name, length in lengths.items()),
                "If these are a dataset's splits, pick one.",
            )
        self._length = next(iter(lengths.values())) or 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        row = {name: column[index : index + 1][0] for name, column in self._columns.items()}
        return row if self._form is dict else tuple(row.values())


def _length(column: Any) -> int | None:
    if isinstance(column, list | tuple):
        return len(column)
    shape: Any = (
        column.get_shape() if hasattr(column, "get_shape") else getattr(column, "shape", ())
    )
    return shape[0] if len(shape) and not hasattr(column, "column_names") else None


class Folder:
    """Its tensor files, in natural order: `2.npy` comes before `10.npy`."""

    def __init__(self, path: Path) -> None:
        def natural(name: str) -> tuple[list[Any], str]:
            parts = re.split(r"([0-9]+)", name)
            return [int(part) if i % 2 else part for i, part in enumerate(parts)], name

        self._path = path
        entries = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
        folders = {entry.name for entry in entries if entry.is_dir()}
        names = {entry.name for entry in entries if entry.suffix.lower() in SUFFIXES}
        self._names = sorted(names - folders, key=natural)
        if not self._names or (path / "dataset_info.json").exists():
            raise InputError(
                f"the folder {str(path)!r} has no tensor files ({', '.join(SUFFIXES)}), "
                "images or sounds",
                "Subfolders aren't searched for tensors. Load anything else in script.py:func.",
            )
        if skipped := sorted(folders - {"__pycache__"}):
            notify(
                f"skipped the subfolders of {str(path)!r}: {listing(skipped)}. Only the "
                f"{len(self._names):,} tensor files directly in it are samples"
            )

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Any:
        return read_tensors(self._path / self._names[index])


class JsonLines:
    """One JSON value on each line that isn't blank. Lines are read when they are indexed.

    Asking a text stream for its place is slow, so only one line in several has a bookmark.
    """

    def __init__(self, path: Path) -> None:
        self._name = path.name
        data = path.open("rb")
        # Bytes that aren't text are carried along, so that they spoil only their own line.
        self._file = io.TextIOWrapper(data, json.detect_encoding(data.peek()), "surrogateescape")
        weakref.finalize(self, self._file.close)
        self._bookmarks = [0]
        self._numbers = array.array("q")
        for number, line in enumerate(iter(self._file.readline, ""), 1):
            if line.strip("\ufeff \t\n\x1a"):
                self._numbers.append(number)
            if number % _LINES_PER_BOOKMARK == 0:
                self._bookmarks.append(self._file.tell())
        self._file.seek(0)
        self._lines_read = 0
        if path.suffix.lower() == ".json" and len(self) == 1:
            raise InputError(
                f"{str(path)!r} is one JSON document", "Write JSON Lines: one sample on each line."
            )

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Any:
        try:
            return parse_json(self._line(self._numbers[index]).encode(errors="surrogateescape"))
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"line {self._numbers[index]} of {self._name!r} isn't JSON: "
                f"{getattr(error, 'msg', None) or first_line(error)}",
                "JSON Lines has one whole sample on each line, in UTF-8.",
            ) from None

    def _line(self, number: int) -> str:
        """Read on from the last line or from a bookmark, whichever is nearer."""
        bookmark = (number - 1) // _LINES_PER_BOOKMARK
        if not bookmark * _LINES_PER_BOOKMARK <= self._lines_read < number:
            self._file.seek(self._bookmarks[bookmark])
            self._lines_read = bookmark * _LINES_PER_BOOKMARK
        for _ in range(number - self._lines_read):
            line = self._file.readline()
        self._lines_read = number
        return line


_MEDIA = {
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"), "image"),
    ".wav": "audio",
}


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


def saved_dataset(folder: Path) -> Any:
    """What `save_to_disk` of Hugging Face's datasets wrote. It is mapped, not loaded."""
    try:
        with our_imports():
            from datasets import load_from_disk
    except ImportError as error:
        raise Error("this needs datasets", "Install it with `pip install datasets`.") from error
    return load_from_disk(str(folder.absolute()))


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
