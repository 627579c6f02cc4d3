"""An archive: its layout, its programs, and where their weights lie."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection
from functools import partial
from typing import Any

from msgspec import structs

from pt2kit._archive import limits, manifest, wire
from pt2kit._archive.container import Member, is_zip, read_members
from pt2kit._archive.decode_graph import decode_spec
from pt2kit._archive.decode_program import decode_program
from pt2kit._archive.manifest import Notes, read_manifest
from pt2kit._archive.source import Readable, Source
from pt2kit._errors import ArchiveError, NotFoundError, damaged, did_you_mean, listing
from pt2kit._ir.calls import call_records
from pt2kit._ir.graph.validate import check_geometry
from pt2kit._ir.program import Origin, Program
from pt2kit._ir.spec import Spec
from pt2kit._ir.tree import Tree
from pt2kit._ir.weights import BytesStorage, Pickled, Role, Storage, Weight

DEFAULT_NAME = "model"
COMPILED = "data/aotinductor/"
_OWN = (
    *("models/", "data/weights/", "data/constants/", "data/sample_inputs/", COMPILED),
    *(".data/", "archive_format", "archive_version", "byteorder", manifest.MEMBER),
)
_FLAT_PROGRAM = "serialized_exported_program.json"
_FLAT_PICKLES = {
    "weights": "serialized_state_dict",
    "constants": "serialized_constants",
    "sample_inputs": "serialized_example_inputs",
}


class Archive:
    """`members` is keyed by path below the archive's top folder."""

    def __init__(self, readable: Readable) -> None:
        """The shallowest marker file gives the top folder, whatever that was named."""
        self.source = source = Source(readable)
        if not is_zip(source):
            raise not_a_zip(source.label, bytes(source.view()[:512]))
        members = read_members(source)
        markers = [n for n in members if n.rpartition("/")[2] in ("archive_format", _FLAT_PROGRAM)]
        if not markers:
            raise other_zip(source.label, members)
        marker = min(markers, key=lambda name: name.count("/"))
        top = marker[: marker.rfind("/") + 1]
        self.is_flat = marker.endswith(_FLAT_PROGRAM)
        self.all_members = list(members.values())
        self.members = {n[len(top) :]: member for n, member in members.items() if n.startswith(top)}
        self.names = [DEFAULT_NAME] if self.is_flat else self._between("models/", ".json")
        self.compiled = sorted({name.partition("/")[0] for name in self._between(COMPILED, "")})
        self._notes = read_manifest(self.members.get(manifest.MEMBER)).programs
        self._copies: dict[tuple[str, int], Member] = {}
        self._fitting: set[tuple[Spec, int]] = set()  # Layers repeat, so each is checked once.
        order = self.members.get("byteorder")
        if order and order.read(limits.PICKLE_BYTES).strip() == b"big":
            raise ArchiveError(
                f"{source.label} is big-endian", "Export it on a little-endian machine."
            )

    def pick(self, name: str | None) -> str:
        """The program's name. Without one: the only program, or the one called `model`."""
        if not self.names:
            if self.compiled:
                raise ArchiveError(
                    f"{self.source.label} is a compiled AOTInductor package, with no graph",
                    "pt2kit never loads its library. Use the .pt2 that torch.export.save wrote.",
                )
            raise damaged("it holds no program, as when torch.export.save has failed partway")
        if name is None and len(self.names) == 1:
            return self.names[0]
        if (name or DEFAULT_NAME) in self.names:
            return name or DEFAULT_NAME
        problem = f"has no program {name!r}" if name else "holds several programs"
        raise NotFoundError(
            f"{self.source.label} {problem}",
            f"{did_you_mean(name or '', self.names)}Choose from {listing(self.names)} "
            "with --program, or name= in Python.",
        )

    def program(self, name: str | None = None, *, trust: bool = False) -> Program:
        """Decode one program. Its weights stay in the file."""
        name = self.pick(name)
        path = _FLAT_PROGRAM if self.is_flat else f"models/{name}.json"
        configs = {
            kind: config.read(limits.JSON_BYTES)
            for kind in ("weights", "constants")
            if (config := self.members.get(f"data/{kind}/{name}_{kind}_config.json"))
        }
        notes = self._notes.get(name, Notes())
        recorded = {call_records.DOCUMENT: bytes(notes.calls)} if notes.calls else {}
        rooted = "rooted-raw" if configs else "rooted-pickle"
        origin = Origin(
            self.source.path,
            layout="flat" if self.is_flat else rooted,
            extras=self._extras(),
            documents=configs | recorded,
            trusted=trust,
            checks=(self.source.check,),
        )
        program = decode_program(
            name,
            self.members[path].read(limits.JSON_BYTES),
            partial(self._weights, name, configs, notes),
            (lambda _: None) if notes.placeholder_samples else partial(self._samples, name),
            origin,
        )
        return (
            dataclasses.replace(program, output_names=notes.output_names)
            if notes.output_names
            else program
        )

    def compiled_metadata(self) -> dict[str, dict[str, str]]:
        """For each AOTInductor library, the device and platform that it was built for."""
        found: dict[str, dict[str, str]] = {name: {} for name in self.compiled}
        for name in self._between(COMPILED, "_metadata.json"):
            data = self.members[f"{COMPILED}{name}_metadata.json"].read(limits.JSON_BYTES)
            fields = wire.decode(data, dict[str, Any], "the compiled package's metadata")
            found[name.partition("/")[0]] |= {key: str(value) for key, value in fields.items()}
        return found

    def pickle_member(self, kind: str, name: str) -> Member | None:
        """The `torch.save` file with a program's `weights`, `constants` or `sample_inputs`."""
        if self.is_flat:
            stem = _FLAT_PICKLES[kind]
            return self.members.get(f"{stem}.pt") or self.members.get(f"{stem}.json")
        return self.members.get(f"data/{kind}/{name}.pt")

    def _between(self, prefix: str, suffix: str) -> list[str]:
        names = (n for n in self.members if n.startswith(prefix) and n.endswith(suffix))
        return [name.removeprefix(prefix).removesuffix(suffix) for name in names]

    def _extras(self) -> dict[str, Storage]:
        if self.is_flat:
            names = self._between("extra_files/", "")
            return {f"extra/{name}": self.members[f"extra_files/{name}"] for name in names}
        return {name: member for name, member in self.members.items() if not name.startswith(_OWN)}

    def _samples(self, name: str, tree: Tree) -> tuple[object, ...] | None:
        from pt2kit._archive.torch_save import read_samples

        return read_samples(self.pickle_member("sample_inputs", name), tree)

    def _weights(self, name: str, configs: dict[str, bytes], notes: Notes) -> dict[str, Weight]:
        """From one pickle for each kind in older files, and else from the list of raw members."""
        weights = {}
        for kind, role in (("weights", Role.BUFFER), ("constants", Role.CONSTANT)):
            member = self.pickle_member(kind, name)
            if member is not None and member.nbytes:
                from pt2kit._archive.torch_save import SavedFile

                for key, weight in SavedFile(member).entries().items():
                    own = Role.PARAMETER if weight.role is Role.PARAMETER else role
                    weights[key] = structs.replace(weight, role=own, persistent=kind == "weights")
            elif kind in configs:
                config = wire.decode(
                    configs[kind], wire.PayloadConfig, f"the list of {kind}"
                ).config
                for key, payload in config.items():
                    weights[key] = self._payload(key, payload, kind, role, notes)
        for key, first in notes.ties.items():
            if key in weights and first in weights and not weights[first].has_data:
                weights[key] = structs.replace(weights[key], storage=weights[first].storage)
        return weights

    def _payload(
        self, name: str, payload: wire.Payload, kind: str, role: Role, notes: Notes
    ) -> Weight:
        """One listed weight: a custom object, a pickled tensor, or a view of a member's bytes.

        `notes` restores the ties and the copies that the format can't express.
        """
        home = notes.homes.get(name)
        path = home.member if home else f"data/{kind}/{payload.path_name}"
        member = self.members.get(path)
        if member and path in notes.copies:  # The same bytes as another program's, but not tied.
            member = self._copies.setdefault((path, notes.copies[path]), copy.copy(member))
        if member is None:
            raise damaged(f"the data of {name!r} ({payload.path_name!r}) is not in the file")
        role = Role.PARAMETER if payload.is_param else role
        if kind == "constants" and payload.path_name.startswith(("custom_obj_", "opaque_obj_")):
            form = "script" if payload.path_name.startswith("custom") else "pickle"
            pickled = Pickled("custom object", member, form)
            return Weight(Spec(kind="object"), BytesStorage(), Role.CUSTOM_OBJECT, False, pickled)
        if payload.use_pickle:
            from pt2kit._archive.torch_save import SavedFile

            saved = SavedFile(member)
            weight = saved.weight(saved.value, name)
            return structs.replace(weight, role=role, persistent=kind == "weights")
        spec = decode_spec("tensor", bytes(payload.tensor_meta))
        spec = structs.replace(spec, storage_offset=home.storage_offset) if home else spec
        if (spec, member.nbytes) not in self._fitting:
            check_geometry(name, spec, member)
            self._fitting.add((spec, member.nbytes))
        # Tensors without data share one empty member, but they aren't tied.
        storage: Storage = member if member.nbytes else BytesStorage()
        return Weight(spec, storage, role, kind == "weights")


_EXPORT = "Load the model in PyTorch, then torch.export.export and torch.export.save it."
_TORCH_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


def not_a_zip(label: str, head: bytes) -> ArchiveError:
    """An error that says what the file is instead, judged by its first bytes."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        sort = "empty", "Download or export it again."
    elif text.startswith(b"version https://git-lfs"):
        sort = "a Git LFS pointer", "Run `git lfs pull` to fetch the file itself."
    elif text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<body")):
        sort = "an HTML page", "The download fetched a web page. Use the link to the raw file."
    elif head[8:9] == b"{" and head[4:8] == bytes(4):
        sort = "a safetensors file", f"It holds weights but no graph. {_EXPORT}"
    elif _TORCH_MAGIC in head[:32]:
        sort = "a torch.save checkpoint in the legacy format", _EXPORT
    elif head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05":
        sort = "a Python pickle", _EXPORT
    elif head[4:6] == b"ET":
        sort = "an ExecuTorch program (.pte)", "Use the .pt2 that it was lowered from."
    elif head.startswith(b"GGUF"):
        sort = "a GGUF file", _EXPORT
    elif head.startswith(b"\x1f\x8b"):
        sort = "a gzip file", "Decompress it first."
    elif head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x3a", b"B"):
        sort = "an ONNX model", "Open it with ONNX tools, or export the original model to .pt2."
    else:
        sort = "of an unknown format", "A .pt2 is the zip file that torch.export.save writes."
    return _wrong_sort(label, *sort)


def other_zip(label: str, names: Collection[str]) -> ArchiveError:
    bases = {name.rpartition("/")[2] for name in names}
    if "constants.pkl" in bases:
        return _wrong_sort(label, "a TorchScript model", _EXPORT)
    if "data.pkl" in bases:
        return _wrong_sort(label, "a torch.save checkpoint", f"It holds no graph. {_EXPORT}")
    if any(name.endswith(".pt2") for name in names):
        return _wrong_sort(label, "a zip with a .pt2 inside", "Unzip it first.")
    if bases and all(name.endswith(".npy") for name in bases):
        return _wrong_sort(label, "a NumPy .npz file", "Pass it with --input.")
    return _wrong_sort(label, "a zip with no exported program", "Check where it came from.")


def _wrong_sort(label: str, sort: str, hint: str) -> ArchiveError:
    return ArchiveError(f"{label} is {sort}, not a .pt2 archive", hint)
