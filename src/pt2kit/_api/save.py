"""pt2kit.save"""

import dataclasses
import io
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

from pt2kit._api.load import load
from pt2kit._archive.atomic import replacing
from pt2kit._archive.packing import Packing
from pt2kit._archive.reader import DEFAULT_NAME
from pt2kit._archive.writer import write_archive
from pt2kit._edit import shipping
from pt2kit._errors import InputError
from pt2kit._ir.program import Program


def save(
    programs: Any,
    file: str | os.PathLike[str] | BinaryIO,
    *,
    strip: bool = False,
    weights: bool = True,
    device: Any = None,
    plain_outputs: bool = False,
) -> None:
    """Write a program, or `{name: program}`, as an archive that stock torch 2.9 and later load.

    `strip` removes source text, absolute paths and sample values. `weights=False` leaves out the
    weights' data. `device` retargets the programs, and `plain_outputs` makes them return dicts and
    tuples in place of other classes. A failure leaves the old file whole.
    """
    named = programs if isinstance(programs, Mapping) else {DEFAULT_NAME: programs}
    write(
        {n: prepared(load(p), strip, weights, device, plain_outputs) for n, p in named.items()},
        file,
    )


def prepared(
    program: Program, strip: bool, weights: bool, device: Any, plain_outputs: bool
) -> Program:
    program = shipping.stripped(program) if strip else program
    program = program if weights else shipping.without_weights(program)
    program = program if device is None else shipping.retargeted(program, str(device))
    program = shipping.with_plain_outputs(program) if plain_outputs else program
    if any(weight.live is not None for weight in program.weights.values()):
        from pt2kit._bridge.from_exported import pickled

        program = dataclasses.replace(
            program, weights={n: pickled(w) for n, w in program.weights.items()}
        )
    return program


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
