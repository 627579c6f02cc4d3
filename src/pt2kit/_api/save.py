"""pt2kit.save and pt2kit.pack, and pt2kit.with_weights and pt2kit.save_weights"""

import dataclasses
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from msgspec import structs

from pt2kit._api.load import load, load_all
from pt2kit._api.program_set import Loadables, OneOrMore, ProgramSet, typed_by_source
from pt2kit._archive import safetensors_file
from pt2kit._archive.atomic import replacing
from pt2kit._archive.description import with_description
from pt2kit._archive.packing import Packing
from pt2kit._archive.reader import DEFAULT_NAME, Archive
from pt2kit._archive.source import Loadable, Source
from pt2kit._archive.writer import write_archive
from pt2kit._edit import portability as shipping
from pt2kit._edit import weights as swapping
from pt2kit._errors import InputError, listing
from pt2kit._ir.allocation import paused_collection
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Storage
from pt2kit._notices import notify
from pt2kit._report.results.edits import Packed

if TYPE_CHECKING:
    import numpy as np
    import torch


PathLike = str | os.PathLike[str]


def save(
    programs: Loadable | Mapping[str, Loadable],
    file: str | os.PathLike[str] | BinaryIO,
    *,
    strip: bool = False,
    weights: bool = True,
    device: "str | torch.device | None" = None,
    plain_outputs: bool = False,
    drop_unused: bool = False,
) -> None:
    """Write an archive that stock torch 2.9 and later load. A failure leaves the old file whole.

    Args:
        programs: Anything that `load` takes, or `{name: program}`. Of an archive, every
            program is written.
        file: A path or a binary file.
        strip: Remove source text, absolute paths and sample values.
        weights: If False, leave out the weights' data.
        device: Retarget the programs to this device.
        plain_outputs: Make them return dicts and tuples in place of other classes.
        drop_unused: Leave out the weights that no node reads.

    Raises:
        InputError: The file can't be written, or the format can't hold a program.

    Example:
        pt2kit.save("model.pt2", "public.pt2", strip=True)
    """
    named: Mapping[str, Loadable] = (
        programs if isinstance(programs, Mapping) else load_all(programs)
    )
    if len(named) == 1 and named is not programs:
        named = {DEFAULT_NAME: next(iter(named.values()))}
    _saved(
        {name: load(source) for name, source in named.items()},
        file,
        strip=strip,
        weights=weights,
        device=None if device is None else str(device),
        plain_outputs=plain_outputs,
        drop_unused=drop_unused,
    )


def pack(
    files: Sequence[PathLike | tuple[str, PathLike]],
    out: PathLike | None,
    *,
    name: str | None = None,
    strip: bool = False,
    weights: bool = True,
    device: str | None = None,
    plain_outputs: bool = False,
    drop_unused: bool = False,
    processor: str | None = None,
    load_weights: PathLike | None = None,
    save_weights: PathLike | None = None,
) -> Packed:
    """Write the programs of several archives into one, and say where the bytes went.

    Args:
        files: Paths, or `(name, path)` pairs. A program with no name of its own takes its file's.
        out: The archive to write, which may be one of `files`. None writes only `save_weights`.
        name: Which program to take from an archive of several. By default, all.
        strip: As for `save`.
        weights: As for `save`.
        device: As for `save`.
        plain_outputs: As for `save`.
        drop_unused: As for `save`.
        processor: `hf:ID` or a folder, whose labels and processor are stored.
        load_weights: A safetensors checkpoint to swap in, as `with_weights` does.
        save_weights: Where to write the weights that the program came with, as safetensors.

    Returns:
        The sizes before and after, and the bytes that each cause saved.

    Raises:
        InputError: Two programs would have one name, or a file can't be written.

    Example:
        print(pt2kit.pack([("a", "model.pt2"), ("b", "model.pt2")], "both.pt2").savings)
    """
    programs, paths = _gathered([files] if isinstance(files, str | os.PathLike) else files, name)
    before = sum(map(os.path.getsize, paths))
    if save_weights is not None:
        if len(programs) > 1:
            raise InputError(
                "--save-weights takes one program", "Choose it with --program (name=)."
            )
        safetensors_file.save_weights(next(iter(programs.values())), save_weights)
    if out is None:
        if save_weights is None:
            raise InputError("there is nothing to write", "Give out, or save_weights.")
        path = os.fspath(save_weights)
        return Packed(path, tuple(programs), before, os.path.getsize(path), {})
    if load_weights is not None:
        programs = with_weights(programs, load_weights)
    if processor:
        from pt2kit._data.processors.describe import describe

        description = describe(processor)
        programs = {own: with_description(p, description) for own, p in programs.items()}
    ready, packing = _saved(
        programs,
        out,
        strip=strip,
        weights=weights,
        device=device,
        plain_outputs=plain_outputs,
        drop_unused=drop_unused,
    )
    after = os.path.getsize(out)

    held = _storages(programs)
    unread = held - _storages(ready) if drop_unused and weights else set()
    savings = _savings(packing, sum(storage.nbytes for storage in held - unread), weights)
    savings["weights that no node reads"] = sum(storage.nbytes for storage in unread)
    rest = "graphs, samples and padding"
    if strip:
        rest = f"source text, {rest}"
    if name:
        rest = f"other programs, {rest}"
    savings[rest] = before - after - sum(savings.values())
    savings = {cause: count for cause, count in savings.items() if count}
    return Packed(os.fspath(out), tuple(programs), before, after, savings)


def _storages(programs: Mapping[str, Program]) -> set[Storage]:
    return {weight.storage for own in programs.values() for weight in own.weights.values()}


def _gathered(
    files: Sequence[PathLike | tuple[str, PathLike]], wanted: str | None
) -> tuple[dict[str, Program], set[str]]:
    """A lone program is called `model`, as torch.export.load needs. Several go by their files."""
    programs: dict[str, Program] = {}
    archives: dict[str, Archive] = {}
    for entry in files:
        label, file = entry if isinstance(entry, tuple) else ("", entry)
        path = os.fspath(file)
        archive = archives.get(path) or archives.setdefault(path, Archive(path))
        is_picked = wanted is not None and (len(files) == 1 or len(archive.names) > 1)
        if is_picked:
            names = [archive.pick(wanted)]
        elif label or len(archive.names) < 2:
            names = [archive.pick(None)]
        else:
            names = archive.names
        if archive.compiled:
            notify(f"left out the compiled library in {path}, which would no longer match")
        for name in names:
            if label:
                own = label
            elif len(names) == 1 and len(files) == 1:
                own = DEFAULT_NAME
            elif len(names) == 1 and name == DEFAULT_NAME:
                own = re.sub(r"\W", "_", Path(path).stem)
            else:
                own = name
            if own in programs:
                raise InputError(
                    f"two programs would be named {own!r}",
                    f"Name them, as in NAME={path}. There are {listing(programs)}.",
                )
            programs[own] = archive.program(name)
    return programs, set(archives)


def _savings(packing: Packing, held: int, has_weights: bool) -> dict[str, int]:
    removed = held - sum(blob.nbytes for blob in packing.blobs.values())
    if not has_weights:
        return {"weights left out": removed}
    return {
        "weights that several programs have, stored once": max(0, removed - packing.unused_bytes),
        "bytes of storages that no weight reads": packing.unused_bytes,
    }


@paused_collection()
def _saved(
    programs: Mapping[str, Program],
    file: PathLike | BinaryIO,
    *,
    strip: bool,
    weights: bool,
    device: str | None,
    plain_outputs: bool,
    drop_unused: bool,
) -> tuple[dict[str, Program], Packing]:
    """Write the programs under the options of `save`. Gives them as written, and where they lie."""
    ready = {}
    for name, program in programs.items():
        if drop_unused:
            program = shipping.without_unused_weights(program)
        if strip:
            program = shipping.stripped(program)
        if not weights:
            program = shipping.without_weights(program)
        if device is not None:
            program = shipping.retargeted(program, device)
        if plain_outputs:
            program = shipping.with_plain_outputs(program)
        if any(weight.live is not None for weight in program.weights.values()):
            from pt2kit._runtime.bridge.from_exported import pickled

            stored = {key: pickled(weight) for key, weight in program.weights.items()}
            program = dataclasses.replace(program, weights=stored)
        ready[name] = program
    return ready, _write(ready, file)


def _write(programs: Mapping[str, Program], file: str | os.PathLike[str] | BinaryIO) -> Packing:
    if isinstance(file, str | os.PathLike):
        with replacing(file) as partial, partial.open("wb") as opened:
            return write_archive(programs, opened)
    if not hasattr(file, "write"):
        raise InputError(f"can't save to a {type(file).__name__}", "Give a path or a binary file.")
    if file.seekable() and file.tell() == 0:
        return write_archive(programs, file)
    packing = write_archive(programs, buffer := io.BytesIO())
    file.write(buffer.getbuffer())
    return packing


@typed_by_source
def with_weights(
    program: Loadables,
    weights: "Mapping[str, torch.Tensor | np.ndarray] | str | os.PathLike[str]",
    *,
    name: str | None = None,
) -> OneOrMore:
    """Swap in other values for the weights. Of tied weights, one is enough, and all change.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        weights: Tensors or arrays by name, for some or all of the weights. They are copied. Or
            the path of a safetensors checkpoint, which must have every parameter and persistent
            buffer. That is mapped, and needs no torch.
        name: Which of several programs to edit. By default, all.

    Returns:
        A new `Program`. Several come as a dict, and each has taken the weights that are its own.

    Raises:
        InputError: A name, shape or dtype doesn't fit, or tied weights are given unlike values.
        ArchiveError: The checkpoint is missing or damaged.

    Example:
        program = pt2kit.load("model.pt2")
        halved = program.weights["head.weight"].tensor() / 2
        changed = pt2kit.with_weights(program, {"head.weight": halved})
    """
    programs = ProgramSet(program, name)
    is_whole = isinstance(weights, str | os.PathLike)
    checks: tuple[Callable[[], None], ...] = ()
    if isinstance(weights, str | os.PathLike):
        source = Source(weights)
        given, label = safetensors_file.weights_in(source), f"the checkpoint {source.label}"
        checks = (source.check,)
    elif isinstance(weights, Mapping):
        from pt2kit._runtime.tensors import copied_weight

        given = {key: copied_weight(key, value) for key, value in weights.items()}
        label = "the dict of weights"
    else:
        raise InputError(
            f"can't take weights from a {type(weights).__name__}",
            "Give a dict of tensors by name, such as model.state_dict(), or a safetensors path.",
        )
    known = {key for own in programs.picked.values() for key in own.weights}

    def swapped(own: Program) -> Program:
        # A name that no program has goes to each, which then refuses it.
        share = {key: new for key, new in given.items() if key in own.weights or key not in known}
        result = swapping.with_values(own, share, label, is_whole=is_whole)
        origin = structs.replace(result.origin, checks=(*result.origin.checks, *checks))
        return dataclasses.replace(result, origin=origin)

    return programs.edited(swapped)


def save_weights(program: Loadable, path: str | os.PathLike[str]) -> None:
    """Write every parameter and persistent buffer, as `state_dict()` has them, without torch.

    Args:
        program: A `Program`, or anything that `load` takes.
        path: The safetensors file to write.

    Raises:
        InputError: A weight has no data or isn't a plain tensor, or `path` is the program's file.

    Example:
        pt2kit.save_weights("model.pt2", "weights.safetensors")
    """
    only, *others = ProgramSet(program).all.values()
    if others:
        raise InputError(
            "a checkpoint holds the weights of one program", "Choose it with load(path, name=...)."
        )
    safetensors_file.save_weights(only, path)
