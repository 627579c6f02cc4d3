"""A program's description, which lies in a member that is named after its content.

The program points to that member, so that programs of different models can share an archive.
"""

import dataclasses

import msgspec
import xxhash
from msgspec import structs

from pt2kit._archive.description import POINTER, Description, read_description
from pt2kit._ir.program import Program
from pt2kit._ir.weights import BytesStorage


def description_of(program: Program) -> Description | None:
    return program.memo("description", lambda: read_description(program))


def with_description(program: Program, description: Description) -> Program:
    data = msgspec.json.encode(description)
    member = f"extra/pt2kit-description-{xxhash.xxh64_hexdigest(data)}.json"
    origin = program.origin
    old = origin.metadata.get(POINTER)
    extras = {name: storage for name, storage in origin.extras.items() if name != old}
    origin = structs.replace(
        origin,
        extras={**extras, member: BytesStorage(data)},
        metadata={**origin.metadata, POINTER: member},
    )
    return dataclasses.replace(program, origin=origin)
