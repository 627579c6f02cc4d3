"""Readies programs for an archive, and writes them to a path or a file object."""

import dataclasses
import io
import os
from collections.abc import Mapping
from typing import BinaryIO

from pt2kit._archive.atomic import replacing
from pt2kit._archive.packing import Packing
from pt2kit._archive.writer import write_archive
from pt2kit._edit import portability as shipping
from pt2kit._errors import InputError
from pt2kit._ir.allocation import paused_collection
from pt2kit._ir.program import Program


@paused_collection()
def prepared(
    program: Program,
    *,
    strip: bool,
    weights: bool,
    device: str | None,
    plain_outputs: bool,
    drop_unused: bool,
) -> Program:
    """The program after the options of `pt2kit.save`, with no live object among its weights."""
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

        program = dataclasses.replace(
            program, weights={name: pickled(weight) for name, weight in program.weights.items()}
        )
    return program


@paused_collection()
def write(programs: Mapping[str, Program], file: str | os.PathLike[str] | BinaryIO) -> Packing:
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
