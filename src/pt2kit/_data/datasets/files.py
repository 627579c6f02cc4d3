"""Datasets on disk, as sequences that read one item at a time."""

import bisect
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from msgspec import Struct
from safetensors import SafetensorError, safe_open

from pt2kit._data.datasets.rows import column_named
from pt2kit._data.datasets.text_files import Delimited, JsonLines, TextLines
from pt2kit._data.tensor_files import SUFFIXES, read_tensors
from pt2kit._errors import Error, InputError, first_line, listing
from pt2kit._notices import notify
from pt2kit._torch.provenance import our_imports

if TYPE_CHECKING:
    import pyarrow


_MEDIA = {
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"), "image"),
    ".wav": "audio",
}
_DIGITS_OF_A_FLOAT = 15
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# The words that Hugging Face's datasets knows each split by.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


class Indexed(Protocol):
    """Something whose items are read by index, such as a torch `Dataset`. It needs a length too."""

    def __getitem__(self, index: Any, /) -> Any: ...


class Dataset(Struct, frozen=True):
    """A source of samples, with how to read it. Every function that takes a dataset takes one.

    Args:
        source: A path, an iterable, a dict of columns, or something with a length and items.
        columns: Maps a name that is wanted to the column that has it: `{"text": "sentence"}`.
        truncate: Cut a text that is too long for the program or its tokenizer.

    Example:
        rows = [{"ids": [1, 2, 3]}, {"ids": [4, 5, 6]}]
        data = pt2kit.Dataset(rows, columns={"input_ids": "ids"})
        same = pt2kit.compare("model.pt2", "model.pt2", dataset=data)
    """

    source: str | os.PathLike[str] | Indexed | Iterable[Any]
    columns: Mapping[str, str] = {}
    truncate: bool = False

    def __post_init__(self) -> None:
        is_mapping = isinstance(self.columns, Mapping)
        if not is_mapping or not all(isinstance(own, str) for own in self.columns.values()):
            raise InputError(
                f"columns can't be {self.columns!r:.60}", "Give a dict, as {'text': 'sentence'}."
            )


DatasetLike: TypeAlias = Dataset | str | os.PathLike[str] | Indexed | Iterable[Any]


def open_dataset(path: Path, inputs: Collection[str] = (), columns: Mapping[str, str] = {}) -> Any:
    """A file or folder as a sequence of samples. A file's ending says what format it has.

    A table's header is known by the program's `inputs` and the user's `columns`.
    """
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"the dataset {str(path)!r} doesn't exist", "Check the path.")
    try:
        if path.is_dir():
            return _open_folder(path)
        if suffix in (".csv", ".tsv"):
            return Delimited(path, inputs, columns)
        if suffix == ".txt":
            return TextLines(path)
        if suffix == ".parquet":
            return Parquet(path.parent, [Path(path.name)])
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


def _open_folder(folder: Path) -> object:
    """The sort of file that it has most of are its samples, so a stray one changes nothing."""
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return _saved_dataset(folder)
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(entry.name for entry in folder.iterdir() if entry.is_dir())
        raise InputError(
            f"{str(folder)!r} has the splits {listing(splits)}", "Give the folder of one."
        )
    files = sorted(_files_under(folder, Path(), ()))
    media = [name for name in files if name.suffix.lower() in _MEDIA]
    data = [name for name in files if name.name.lower() not in _METADATA]
    parts = [name for name in data if name.suffix.lower() == ".parquet" and not _is_sparks(name)]
    direct = [name for name in files if len(name.parts) == 1]
    arrays = [name for name in direct if name.suffix.lower() in set(SUFFIXES) - {".json"}]
    # JSON is often about the samples, with one file beside each, so it counts least.
    stems = {name.stem for name in media}
    documents = [own for own in direct if own.suffix.lower() == ".json" and own.stem not in stems]
    most = max(arrays, media, parts, documents, key=len)
    if most and most is media:
        if others := sorted(set(data) - set(media)):
            notify(
                f"skipped {len(others):,} files that are no image or WAV file, as "
                f"{str(others[0])!r}"
            )
        return _media_samples(folder, media, sorted(set(files) - set(data)))
    if most and most is parts:
        return Parquet(folder, parts)
    tables = [own.as_posix() for own in data if own.suffix.lower() in (".csv", ".tsv", ".jsonl")]
    if len(tables) > len(most) and not arrays:
        raise InputError(f"{str(folder)!r} has the tables {listing(tables)}", "Give one of them.")
    return Folder(folder)


def _is_sparks(name: Path) -> bool:
    """Spark and its kin keep their logs and unfinished parts under names such as `_temporary`."""
    return any(part.startswith("_") for part in name.parts)


def _files_under(root: Path, inside: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """The visible files, from the root. A link is followed, unless it leads back up."""
    real = (root / inside).resolve()
    if real in above:
        return
    for entry in os.scandir(root / inside):
        if not _is_visible(entry.name):
            continue
        if entry.is_dir():
            yield from _files_under(root, inside / entry.name, (*above, real))
        else:
            yield inside / entry.name


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "__pycache__"))


def _split_in(name: str) -> str | None:
    """The split that a folder's or a file's name says, as `train2017` or `val-00001.parquet`."""
    words = re.split(r"[-._ 0-9]+", name.lower())
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _splits_of(folder: Path, names: Sequence[str]) -> list[str] | None:
    """The split of each name, if all have one: a class may be called `train` too."""
    splits = list(filter(None, map(_split_in, names)))
    if len(splits) < len(names):
        return None
    if len(set(splits)) > 1:
        notify(
            f"read all the splits of {str(folder)!r}: {listing(sorted(set(splits)))}. The column "
            "'split' tells them apart"
        )
    return splits


def _mapped_columns(path: Path) -> Mapping[str, object]:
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

    def __getitem__(self, index: int) -> object:
        row = {name: column[index : index + 1][0] for name, column in self._columns.items()}
        return row if self._form is dict else tuple(row.values())


def _length(column: object) -> int | None:
    if isinstance(column, list | tuple):
        return len(column)
    shape: Any = (
        column.get_shape() if hasattr(column, "get_shape") else getattr(column, "shape", ())
    )
    return shape[0] if len(shape) and not hasattr(column, "column_names") else None


class Folder:
    """Its tensor files, in natural order: `2.npy` comes before `10.npy`."""

    def __init__(self, path: Path) -> None:
        def natural(name: str) -> tuple[list[object], str]:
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
                "Parquet files, images or sounds",
                "Subfolders aren't searched for tensors. Load anything else in script.py:func.",
            )
        if skipped := sorted(folders - {"__pycache__"}):
            notify(
                f"skipped the subfolders of {str(path)!r}: {listing(skipped)}. Only the "
                f"{len(self._names):,} tensor files directly in it are samples"
            )

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> object:
        return read_tensors(self._path / self._names[index])


class Parquet:
    """The rows of one file, or of a folder's parts. One row group is in memory at a time."""

    def __init__(self, folder: Path, parts: Sequence[Path]) -> None:
        try:
            import pyarrow.dataset
        except ImportError as error:
            raise Error("this needs pyarrow", "Install pt2kit with its `parquet` extra.") from error
        self._arrow = pyarrow
        paths = [(folder / part).absolute().as_posix() for part in parts]
        splits = _splits_of(folder, [" ".join(part.parts) for part in parts])
        self._split_of = dict(zip(paths, splits, strict=True)) if splits and parts[1:] else {}
        try:
            # A folder such as `year=2020` is a column of the rows inside it.
            whole = pyarrow.dataset.dataset(
                paths, partitioning="hive", partition_base_dir=folder.absolute().as_posix()
            )
            files = list(whole.get_fragments())
            # One part may lack a column, or have only nulls in it.
            schemas = [whole.schema, *(file.physical_schema for file in files)]
            self._schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
            self._groups = [group for file in files for group in file.split_by_row_group()]
        except pyarrow.ArrowException as error:
            raise ValueError(first_line(error)) from None
        sizes = (group.row_groups[0].num_rows for group in self._groups)
        self._starts = [0, *itertools.accumulate(sizes)]
        self._loaded: tuple[int, Any] = (-1, None)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, object]:
        number = bisect.bisect_right(self._starts, range(len(self))[index]) - 1
        group = self._groups[number]
        if number != self._loaded[0]:
            self._loaded = number, group.to_table(schema=self._schema)
        row = self._loaded[1].slice(index - self._starts[number], 1)
        sample = {name: self._cell(row[name].combine_chunks()) for name in row.column_names}
        if split := self._split_of.get(group.path):
            sample.setdefault("split", split)
        return sample

    def _cell(self, array: "pyarrow.Array") -> object:
        """The one value of an Arrow array, as a number, a text, a tensor, a list or a dict."""
        if array.null_count:
            return None
        if isinstance(array.type, self._arrow.FixedShapeTensorType):
            return array.to_numpy_ndarray()[0].copy()
        if self._arrow.types.is_temporal(array.type):
            array = array.cast("string")  # Python's own times have no nanoseconds.
        value = array[0].as_py()
        if isinstance(value, Decimal):
            return float(value) if array.type.precision <= _DIGITS_OF_A_FLOAT else str(value)
        return value


def _saved_dataset(folder: Path) -> object:
    """What `save_to_disk` of Hugging Face's datasets wrote. It is mapped, not loaded."""
    try:
        with our_imports():
            from datasets import load_from_disk
    except ImportError as error:
        raise Error("this needs datasets", "Install it with `pip install datasets`.") from error
    return load_from_disk(str(folder.absolute()))


def _media_samples(folder: Path, media: list[Path], tables: list[Path]) -> list[dict[str, object]]:
    """Images or sounds, by path, with the columns that their tables or their folders give them."""
    samples: dict[Path, dict[str, Any]] = {}
    for name in media:
        samples[name] = {_MEDIA[name.suffix.lower()]: str(folder / name), "file": name.as_posix()}
    # The splits may lie under a folder that holds everything, as in `data/train/cat`.
    folders = [name.parent.parts for name in media]
    for depth in range(min(map(len, folders))):
        level = [own[depth] for own in folders]
        if splits := _splits_of(folder, level):
            for sample, split in zip(samples.values(), splits, strict=True):
                sample["split"] = split
            folders = [own[depth + 1 :] for own in folders]
        if splits or len(set(level)) > 1:
            break
    if tables:
        return _described(folder, samples, tables)
    if all(folders):
        classes = _classes(folders)
        # An empty folder keeps its number, so that the others' are those of the whole dataset.
        empty = {own.name for own in (folder / media[0]).parent.parent.iterdir() if _is_empty(own)}
        numbers = {name: number for number, name in enumerate(sorted({*classes, *empty}))}
        for sample, own in zip(samples.values(), classes, strict=True):
            sample.update({"label": numbers[own], "class": own})
    elif any(folders):
        loose = media[folders.index(())]
        notify(f"the samples have no classes, since {str(loose)!r} lies beside the class folders")
    return list(samples.values())


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and _is_visible(folder.name) and not os.listdir(folder)


def _classes(folders: list[tuple[str, ...]]) -> list[str]:
    """Each file's own folder, as in datasets. Where that can't be its class, the outermost one."""
    innermost = [own[-1] for own in folders]
    is_level = len(set(map(len, folders))) == 1
    if is_level and len(set(innermost)) == len(set(folders)):  # Not so in `cat/images`.
        return innermost
    return [own[0] for own in folders]


def _described(
    folder: Path, samples: Mapping[Path, dict[str, object]], tables: list[Path]
) -> list[dict[str, object]]:
    """A sample for each row of the tables, whose `file_name` leads from the table's own folder."""
    described, listed = [], set()
    for table in tables:
        for row in open_dataset(folder / table):
            key = column_named("file_name", row) if isinstance(row, dict) else None
            if key is None:
                raise InputError(
                    f"{str(folder / table)!r} has no column 'file_name'",
                    "Add one, with the path of each image or sound.",
                )
            name = Path(os.path.normpath(table.parent / str(row.pop(key)).replace("\\", "/")))
            if name not in samples:
                raise InputError(
                    f"{str(table)!r} lists {str(name)!r}, but there is no such image or sound",
                    "Correct its file_name, or remove the row.",
                )
            listed.add(name)
            described.append(samples[name] | row)
    if unlisted := sorted(samples.keys() - listed):
        notify(f"skipped {len(unlisted):,} files that no metadata lists, as {str(unlisted[0])!r}")
    return described
