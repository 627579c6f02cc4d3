"""A store's folder and its JSON.

A shard appears by one rename, so writers need no lock and no messages.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import xxhash
from msgspec import Meta, Struct, structs
from safetensors import SafetensorError, safe_open

from pt2kit._archive.atomic import replacing
from pt2kit._archive.source import is_utf8
from pt2kit._errors import Error, InputError, first_line, listing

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


NOTE_KEY = "pt2kit"
START_OVER = "Resume as it was started, or record to another folder."


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:06}.safetensors"


def recipe_hash(recipe: Recipe) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(msgspec.to_builtins(recipe)).encode())


def existing_manifest(folder: Path) -> StoreManifest | None:
    """None for a folder that is absent or empty. Raises for one that holds anything else."""
    try:
        names = sorted(name for name in os.listdir(folder) if not _is_partial(name))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(
            f"can't record to {str(folder)!r}: {error.strerror}", "A store is a folder."
        ) from None
    if names and not (folder / MANIFEST).exists():
        raise InputError(
            f"the folder {str(folder)!r} is not a store, and holds {listing(names, 3)}",
            "Record to a new or empty folder.",
        )
    return read_manifest(folder) if names else None


def claim(folder: Path, wanted: StoreManifest) -> StoreManifest:
    """Start a store, or join the one that is there if it has the same recipe."""
    found = existing_manifest(folder)
    if found is None:
        if not is_utf8(str(folder)):
            raise InputError(
                f"can't record to {str(folder)!r}: safetensors opens only paths that are UTF-8",
                "Choose another name.",
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"can't create {str(folder)!r}: {error.strerror}") from None
        _publish(folder, wanted)
        return wanted
    for field in Recipe.__struct_fields__:
        old, new = getattr(found.recipe, field), getattr(wanted.recipe, field)
        if old != new:
            old, new = (listing(v, 3) if isinstance(v, tuple) else repr(v) for v in (old, new))
            raise InputError(
                f"the store {str(folder)!r} was started with another {field.replace('_', ' ')}: "
                f"{old}, not {new}",
                START_OVER,
            )
    return found


@contextmanager
def opened(path: Path, framework: str = "numpy") -> Iterator[Any]:
    try:
        with safe_open(path, framework) as file:
            yield file
    except (OSError, SafetensorError, msgspec.ValidationError, json.JSONDecodeError) as error:
        raise damaged_shard(path, first_line(error)) from None


def damaged_shard(path: Path, detail: str) -> Error:
    return InputError(
        f"the shard {str(path)!r} is damaged or missing: {detail}",
        "Delete it if it is there, and run the job again to remake it.",
    )


def read_note(path: Path) -> ShardNote:
    with opened(path) as file:
        return msgspec.convert(json.loads((file.metadata() or {}).get(NOTE_KEY, "")), ShardNote)


def with_shards(folder: Path, manifest: StoreManifest, most: int | None = None) -> StoreManifest:
    """The manifest, listing the shards on disk up to the first that is missing."""
    shards: list[Shard] = []
    skipped: list[Skipped] = []
    recipe = recipe_hash(manifest.recipe)
    while len(shards) != most and (path := shard_path(folder, len(shards))).exists():
        note = read_note(path)
        if note.recipe != recipe:
            raise damaged_shard(path, "another job wrote it")
        shards.append(Shard(path.name, note.rows, note.batches))
        skipped += note.skipped
    return structs.replace(manifest, shards=tuple(shards), skipped=tuple(skipped))


def finish(folder: Path, manifest: StoreManifest, count: int) -> None:
    """Mark the store complete if it has all `count` shards. The last writer to end finds so."""
    if shard_path(folder, count).exists() or (manifest.complete and len(manifest.shards) != count):
        raise InputError(f"the store {str(folder)!r} was started with other data", START_OVER)
    listed = with_shards(folder, manifest, count)
    if len(listed.shards) == count:
        _publish(folder, structs.replace(listed, complete=True))
        for name in filter(_is_partial, os.listdir(folder)):
            with suppress(OSError):
                (folder / name).unlink()


def _publish(folder: Path, manifest: StoreManifest) -> None:
    try:
        write_manifest(folder, manifest)
    except Error:
        # Another writer may have finished first, and swept our temporary file away.
        found = existing_manifest(folder)
        if found is None or not found.complete or found.recipe != manifest.recipe:
            raise


def _is_partial(name: str) -> bool:
    return name.startswith((f".{MANIFEST}.", ".shard-")) and name.endswith(".partial")
