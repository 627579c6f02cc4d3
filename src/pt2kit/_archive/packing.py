"""Decides which blob holds each weight, across all the programs of an archive."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct, structs

from pt2kit._archive.blobs import Blob
from pt2kit._archive.manifest import Home, Notes
from pt2kit._errors import InputError
from pt2kit._ir.graph.state import layout_sensitive_weights, mutated_weights
from pt2kit._ir.program import Program
from pt2kit._ir.spec import ITEM_SIZES, Spec, contiguous_strides
from pt2kit._ir.weights import BytesStorage, Storage, Weight

_STEMS = {
    "weights": "weight",
    "constants": "tensor",
    "script": "custom_obj",
    "pickle": "opaque_obj",
}


class Placement(Struct, frozen=True):
    """A weight as the stock format lists it."""

    member: str
    spec: Spec


class _Use(Struct, frozen=True):
    program: str
    name: str
    weight: Weight


class _Written(Struct):
    member: str
    blob: Blob
    programs: set[str]
    copies: int = 0


class Packing:
    """`blobs` by member, and for each program its `placements` by weight and its `notes`."""

    def __init__(self, programs: Mapping[str, Program]) -> None:
        """Group the weights that must share a member, across programs, and place each group."""
        self.blobs: dict[str, Blob] = {}
        self.placements: dict[str, dict[str, Placement]] = {name: {} for name in programs}
        self.notes = {name: Notes() for name in programs}
        self.unused_bytes = 0
        self._mutated = {name: mutated_weights(p) for name, p in programs.items()}
        self._sensitive = {name: layout_sensitive_weights(p) for name, p in programs.items()}
        self._mergeable: dict[object, list[_Written]] = defaultdict(list)
        groups: dict[object, list[_Use]] = defaultdict(list)
        for program_name, program in programs.items():
            for name, weight in program.weights.items():
                _check_writable(name, weight)
                use = _Use(program_name, name, weight)
                if weight.pickled:
                    groups[weight.pickled.storage, weight.persistent].append(use)
                elif not weight.has_data:
                    groups[program_name, weight.identity, weight.persistent].append(use)
                elif 0 in weight.spec.shape:
                    groups[program_name, name].append(use)
                else:
                    # The format has no sign flags, so such a view gets values of its own.
                    groups[weight.storage, weight.conjugate, weight.negative].append(use)
        for uses in groups.values():
            first = uses[0].weight
            if first.pickled:
                self._place_pickled(first.pickled.storage, first.pickled.format, uses)
            elif not first.has_data or 0 in first.spec.shape:
                self._place_empty(uses)
            else:
                self._place(first.storage, uses)
        self._check_signs(groups)

    def _add(self, blob: Blob, weight: Weight, stem: str = "") -> str:
        folder = "weights" if weight.persistent else "constants"
        member = f"data/{folder}/{_STEMS.get(stem) or _STEMS[folder]}_{len(self.blobs)}"
        self.blobs[member] = blob
        return member

    def _place_pickled(self, storage: Storage, form: str, uses: list[_Use]) -> None:
        member = self._add(Blob(storage, [], whole=True), uses[0].weight, form)
        for use in uses:
            self.placements[use.program][use.name] = Placement(member, use.weight.spec)

    def _place_empty(self, uses: list[_Use]) -> None:
        """Each gets a member of its own, since stock torch sizes one by its first weight."""
        for use in uses:
            spec = use.weight.spec
            # Stock torch would read an empty member for the CPU as zeros.
            device = spec.device if use.weight.has_data else "meta"
            spec = structs.replace(
                spec, stride=contiguous_strides(spec.sizes), storage_offset=0, device=device
            )
            member = self._add(Blob(BytesStorage(), []), use.weight)
            self.placements[use.program][use.name] = Placement(member, spec)
            if use is not uses[0]:
                self.notes[use.program].ties[use.name] = uses[0].name

    def _place(self, storage: Storage, uses: list[_Use]) -> None:
        """Give one storage a member, and each weight that uses it a place there.

        The widest dtype gets the main member. A view of another dtype or folder gets a copy, and
        a note of its home, so that our reader can tie it again. Only a storage that is not mutated
        and has no such views may be merged with an equal one of another program.
        """
        is_mutated = any(use.name in self._mutated[use.program] for use in uses)
        whole = any(use.name in self._sensitive[use.program] for use in uses)
        # Stock torch gives a member one dtype and one folder, so other views get a copy.
        parts: dict[tuple[int, str, bool], list[_Use]] = defaultdict(list)
        for use in uses:
            dtype = use.weight.spec.dtype
            parts[-ITEM_SIZES[dtype], dtype, not use.weight.persistent].append(use)
        main, *others = (parts[key] for key in sorted(parts))
        blob = Blob(
            storage,
            [use.weight for use in uses],
            whole=whole,
            gather=not (is_mutated or whole or others),
        )
        blob.nbytes += -blob.nbytes % ITEM_SIZES[main[0].weight.spec.dtype]
        programs = {use.program for use in uses}
        self.unused_bytes += max(0, storage.nbytes - blob.nbytes)
        member = (
            self._add(blob, main[0].weight)
            if is_mutated or others
            else self._merged(blob, main[0].weight, programs)
        )
        for use in main:
            self.placements[use.program][use.name] = _placed(member, blob, use.weight)
        for part in others:
            copy = Blob(storage, [use.weight for use in part], whole=whole)
            own = self._add(copy, part[0].weight)
            for use in part:
                self.placements[use.program][use.name] = _placed(own, copy, use.weight)
                self.notes[use.program].homes[use.name] = Home(
                    member, blob.specs[use.weight.identity].offset
                )

    def _merged(self, blob: Blob, weight: Weight, programs: set[str]) -> str:
        """A member with the same bytes that only other programs use, or else a new one."""
        if len(programs) == len(self.placements):
            return self._add(blob, weight)
        key = (blob.nbytes, weight.spec.dtype, weight.persistent, blob.crc)
        for written in self._mergeable[key]:
            if written.programs.isdisjoint(programs) and written.blob.equals(blob):
                written.programs |= programs
                written.copies += 1
                for program in programs:
                    self.notes[program].copies[written.member] = written.copies
                return written.member
        self._mergeable[key].append(_Written(self._add(blob, weight), blob, programs))
        return self._mergeable[key][-1].member

    def _check_signs(self, groups: Mapping[object, list[_Use]]) -> None:
        uses = [use for group in groups.values() for use in group]
        written = {use.weight.storage for use in uses if use.name in self._mutated[use.program]}
        for use in uses:
            weight = use.weight
            is_signed = weight.conjugate or weight.negative
            if is_signed and weight.storage in written and (weight.storage, False, False) in groups:
                raise InputError(
                    f"a .pt2 can't hold {use.name!r}, a conjugate view of mutated state",
                    "Take the conjugate inside forward.",
                )


def _placed(member: str, blob: Blob, weight: Weight) -> Placement:
    spec = blob.specs[weight.identity]
    return Placement(
        member, structs.replace(weight.spec, stride=spec.stride, storage_offset=spec.storage_offset)
    )


def _check_writable(name: str, weight: Weight) -> None:
    if weight.pickled and weight.pickled.key is not None:
        raise InputError(
            f"can't write {name!r}: this {weight.pickled.class_name} is in an old file's pickle",
            "Load and save the file with stock torch 2.9 or later first, if you trust it.",
        )
    if weight.live is not None:
        kind = weight.spec.layout if weight.spec.layout != "strided" else type(weight.live).__name__
        raise InputError(
            f"the .pt2 format can't hold {name!r}, a {kind} tensor", "Make it a plain, dense one."
        )
