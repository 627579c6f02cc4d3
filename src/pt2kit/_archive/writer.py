"""Programs to an archive in the layout that stock torch 2.9 and later load."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, BinaryIO

import msgspec
from msgspec import structs

from pt2kit._archive import manifest
from pt2kit._archive.encode_graph import GraphEncoder
from pt2kit._archive.encode_program import encode_program, original
from pt2kit._archive.packing import Packing, Placement
from pt2kit._archive.part_archive_sample_writer import placeholders
from pt2kit._archive.part_archive_sample_writer import samples_file
from pt2kit._archive.unknown_fields import keep_unknown
from pt2kit._archive.zip_writer import ZipWriter
from pt2kit._errors import InputError
from pt2kit._ir.calls import call_records
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Role, Storage, Weight
from pt2kit._notices import notify

_TOP = "archive/"
_MARKERS = {
    "archive_format": b"pt2",
    "archive_version": b"0",
    ".data/version": b"6\n",
    "byteorder": b"little",
}
_NAME = re.compile(r"\w[\w+=@-]{0,99}")


def write_archive(programs: Mapping[str, Program], file: BinaryIO) -> Packing:
    """`file` must be empty and seekable."""
    _check_names(programs)
    packing = Packing(programs)
    members: dict[str, bytes] = {}
    for name, program in programs.items():
        placements, notes = packing.placements[name], packing.notes[name]
        members[f"models/{name}.json"] = encode_program(_as_placed(program, placements))
        for folder in ("weights", "constants"):
            members[f"data/{folder}/{name}_{folder}_config.json"] = _config(
                program, placements, folder
            )
        samples = program.read_samples()
        usable = samples is not None and all(s.is_plain for s in samples if isinstance(s, Weight))
        if samples is not None and not usable:
            notify("saved without the sample inputs, since they aren't all plain, dense tensors")
        leaves = samples if samples is not None and usable else placeholders(program)
        members[f"data/sample_inputs/{name}.pt"] = samples_file(program.in_tree, leaves)
        notes.placeholder_samples, notes.output_names = not usable, dict(program.output_names)
        if calls := program.origin.documents.get(call_records.DOCUMENT):
            notes.calls = msgspec.Raw(calls)
    members[manifest.MEMBER] = msgspec.json.encode(
        manifest.ArchiveManifest(programs=packing.notes), order="deterministic"
    )
    extras = _extras(programs)
    archive = ZipWriter(file)
    for member, blob in packing.blobs.items():
        archive.stream(_TOP + member, blob.chunks(), blob.nbytes, blob.known_crc)
    for member, data in (members | _MARKERS).items():
        archive.add(_TOP + member, data)
    for member, storage in extras.items():
        archive.add(_TOP + member, storage.view())
    archive.close()
    for program in programs.values():
        program.check_unchanged()
    return packing


def _check_names(programs: Mapping[str, Program]) -> None:
    if not programs:
        raise InputError("there is no program to write")
    for name in programs:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InputError(f"{name!r} can't name a program", "Use letters, digits, '_' and '-'.")
    if len({name.casefold() for name in programs}) < len(programs):
        raise InputError(
            "two programs' names differ only in case", "Stock torch would mix them up."
        )


def _as_placed(program: Program, placements: Mapping[str, Placement]) -> Program:
    """The program with its graph's inputs describing the weights as they are written."""
    moved = {}
    for value, name in program.weight_inputs.items():
        before, after = program.weights[name].spec, placements[name].spec
        if (before.stride, before.offset) != (
            after.stride,
            after.offset,
        ) and value in program.graph.specs:
            spec = program.graph.specs[value]
            moved[value] = structs.replace(spec, stride=after.stride, storage_offset=after.offset)
    if not moved:
        return program
    graph = structs.replace(program.graph, specs={**program.graph.specs, **moved})
    return dataclasses.replace(program, graph=graph)


def _config(program: Program, placements: Mapping[str, Placement], folder: str) -> bytes:
    encoder = GraphEncoder({})
    config: dict[str, Any] = {}
    for name, weight in program.weights.items():
        member, spec = placements[name].member, placements[name].spec
        if member.startswith(f"data/{folder}/"):
            config[name] = {
                "path_name": member.rpartition("/")[2],
                "is_param": weight.role is Role.PARAMETER,
                "use_pickle": weight.pickled is not None,
                "tensor_meta": encoder.tensor_meta(spec) if spec.kind == "tensor" else None,
            }
    return msgspec.json.encode(keep_unknown({"config": config}, original(program, folder)))


def _extras(programs: Mapping[str, Program]) -> dict[str, Storage]:
    extras: dict[str, Storage] = {}
    for program in programs.values():
        for member, storage in program.origin.extras.items():
            if ".." in member.split("/") or member.startswith("/"):
                raise InputError(
                    f"refused to write the extra file {member!r}, which leaves its folder"
                )
            if extras.setdefault(member, storage).view() != storage.view():
                raise InputError(
                    f"two programs have different extra files named {member!r}",
                    "An archive has one set of extra files. Pack the programs separately.",
                )
    return extras
