"""Parquet files, saved Hugging Face datasets, and folders of images or sounds."""

from pathlib import Path
from typing import Any

from pt2kit._data.datasets.delimited import Samples
from pt2kit._errors import Error, InputError, first_line
from pt2kit._notices import notify
from pt2kit._torch.provenance import our_imports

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
