"""A program as data that can be pickled: no map, no open file, no closure and no cache."""

import dataclasses
from functools import cache
from types import MappingProxyType
from typing import Any

from msgspec import structs

from pt2kit._ir.program import Program
from pt2kit._ir.weights import BytesStorage, Storage, Weight


def portable_fields(program: Program) -> dict[str, Any]:
    """The program's fields for `restored`. Storages that were one stay one, which keeps ties."""

    @cache
    def held(storage: Storage) -> BytesStorage:
        return BytesStorage(storage.view())

    def portable(weight: Weight) -> Weight:
        pickled = weight.pickled
        return structs.replace(
            weight,
            storage=held(weight.storage),
            pickled=pickled and structs.replace(pickled, storage=held(pickled.storage)),
            parts={name: portable(part) for name, part in weight.parts.items()},
        )

    program.check_unchanged()
    samples = program.read_samples()
    if samples is not None:
        samples = tuple(portable(leaf) if isinstance(leaf, Weight) else leaf for leaf in samples)
    extras = {name: held(storage) for name, storage in program.origin.extras.items()}
    fields = {field.name: getattr(program, field.name) for field in dataclasses.fields(program)}
    return fields | {
        "weights": {name: portable(weight) for name, weight in program.weights.items()},
        "read_samples": samples,
        "origin": structs.replace(program.origin, extras=extras, checks=()),
    }


def restored(fields: dict[str, Any]) -> Program:
    samples = fields["read_samples"]
    fields["read_samples"] = lambda: samples
    fields["weights"] = MappingProxyType(fields["weights"])
    return Program(**fields)
