"""The JSON of a store: its manifest, and the note inside each shard. See docs/datasets.md."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from pt2kit._archive.atomic import replacing
from pt2kit._errors import InputError, first_line

FORMAT = "pt2kit.store"
VERSION = 1
MANIFEST = "manifest.json"
Count = Annotated[int, Meta(ge=0)]


class Recipe(Struct, frozen=True):
    """All that decides a store's contents. A job resumes only with an equal recipe."""

    program: str
    selection: tuple[str, ...]
    grad_of: str | None
    through_no_grad: bool
    pool: str | None
    mask: str | None
    token_axes: tuple[int, ...]
    dtype: str | None
    stats: bool
    keep: tuple[str, ...]
    seed: int
    batch_size: int | None
    dataset_size: int | None
    first_sample: str


class Entry(Struct, frozen=True):
    """One recorded name. Shape and dtype are those of its first item; later shapes may differ."""

    per: Literal["row", "batch"]
    dtype: str
    shape: tuple[int, ...]
    remark: str = ""


class Skipped(Struct, frozen=True):
    sample: Count
    reason: str


class Shard(Struct, frozen=True):
    file: Annotated[str, Meta(pattern=r"^shard-\d+\.safetensors\Z")]
    rows: Count
    batches: Count


class ShardNote(Struct, frozen=True):
    """`recipe` and `data` are hashes. `columns` has the kept values that aren't numbers."""

    recipe: str
    data: str
    rows: Count
    batches: Count
    skipped: tuple[Skipped, ...]
    columns: dict[str, list[Any]]


class StoreManifest(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    complete: bool = False
    select: tuple[str, ...]
    skip: tuple[str, ...]
    recipe: Recipe
    items_per_shard: Annotated[int, Meta(ge=1)]
    entries: dict[str, Entry]
    shards: tuple[Shard, ...] = ()
    skipped: tuple[Skipped, ...] = ()


def read_manifest(folder: Path) -> StoreManifest:
    """The store's manifest. Its format and version are checked before its fields."""
    path = folder / MANIFEST
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise InputError(
                f"{str(folder)!r} is not a store: its {MANIFEST} belongs to something else",
                "Choose another folder.",
            )
        if document.get("version") != VERSION:
            raise InputError(
                f"the store {str(folder)!r} has format version {document.get('version')!r}",
                f"This release reads version {VERSION}. Upgrade pt2kit.",
            )
        return msgspec.convert(document, StoreManifest)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{str(folder)!r} is not a store: it has no {MANIFEST}",
            "Give the folder that `pt2kit.record` or `pt2 capture --dataset` wrote.",
        ) from None
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(
            f"can't read {str(path)!r}: {first_line(error)}", "Copy or record the store again."
        ) from None


def write_manifest(folder: Path, manifest: StoreManifest) -> None:
    write_durably(folder / MANIFEST, json.dumps(msgspec.to_builtins(manifest), indent=1).encode())


def write_durably(path: Path, data: bytes) -> None:
    """A file that has its name counts as done, so its bytes must reach the disk first."""
    # A store sweeps its folder once, when it is complete.
    with replacing(path, sweep=False) as partial, partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
