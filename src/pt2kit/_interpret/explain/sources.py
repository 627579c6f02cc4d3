"""The inputs that hold a model's data, and where each first has a gradient."""

from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from msgspec import Struct

from pt2kit._errors import InputError
from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.addresses import Address, value_address
from pt2kit._ir.select.selector import parse_selector
from pt2kit._runtime.masks import padding_masks
from pt2kit._runtime.probes.patch import patch_doubt

_NOT_DATA = ("mask", "position", "token_type", "past", "cache")
_KEEP_IDS = PASS_THROUGH | VIEWS | {"clone", "_to_copy"}
_MOST_COLOURS = 4


class DataInput(Struct, frozen=True):
    """An input, at its `place` among the program's.

    `addresses` are where it first has a gradient: the input itself, or each embedding of its ids.
    `lookups` then has the address of the ids as each embedding is given them.
    """

    name: str
    place: int
    kind: Literal["tokens", "image", "features"]
    addresses: tuple[str, ...]
    lookups: tuple[str, ...] = ()


def data_inputs(program: Program, leaves: Sequence[object]) -> list[DataInput]:
    """Masks, positions and caches count only if there is nothing else."""
    found = list(_differentiable(program, leaves))
    if not found:
        raise InputError(
            "the program has no float input with a batch axis, and no ids that it embeds",
            "Export it with inputs of the shape [rows, ...].",
        )
    data = [own for own in found if own.name not in padding_masks(program)]
    return [own for own in data if not any(word in own.name for word in _NOT_DATA)] or found


def _differentiable(program: Program, leaves: Sequence[object]) -> Iterator[DataInput]:
    for place, (name, value) in enumerate(program.user_inputs.items()):
        leaf = leaves[place]
        if not (isinstance(value, Ref) and isinstance(leaf, torch.Tensor) and leaf.dim() >= 2):
            continue
        if leaf.is_floating_point():
            yield DataInput(
                name=name,
                place=place,
                kind="image" if _is_image(leaf) else "features",
                addresses=(str(Address("input", name)),),
            )
        elif leaf.dim() == 2 and (lookups := dict(_embeddings(program, value.name))):
            yield DataInput(
                name=name,
                place=place,
                kind="tokens",
                addresses=tuple(_embedded_at(program, step) for step in lookups),
                lookups=tuple(map(value_address, lookups.values())),
            )


def _embedded_at(program: Program, lookup: Step) -> str:
    """The embedding module, which may scale what it looks up, or else the lookup itself."""
    call, flow = program.calls.owners[lookup.index], program.flow
    if call.parent and not call.children and call.short_class.endswith("Embedding"):
        for target in selection.call_targets(program, call, parse_selector(call.address)):
            is_alike = flow.spec(target.value).shape == flow.spec(lookup.name).shape
            if is_alike and not patch_doubt(program, target):
                return target.address
    return value_address(lookup.name)


def _is_image(leaf: torch.Tensor) -> bool:
    """Whether it is `[rows, channels, height, width]`."""
    return leaf.dim() == 4 and not leaf.shape[3] <= _MOST_COLOURS < leaf.shape[1]


def _embeddings(program: Program, ids: str) -> Iterator[tuple[Step, str]]:
    """Each embedding of the ids or of a view of them, with the value that it looks up."""
    for step in program.flow.users[ids]:
        if step.node.op == "embedding":
            yield step, ids
        elif step.node.op in _KEEP_IDS and step.reads[0] == ids:
            for view in step.defines:
                yield from _embeddings(program, view)
