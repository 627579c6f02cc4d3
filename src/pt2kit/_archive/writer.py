"""Programs to an archive in the layout that stock torch 2.9 and later load."""

import dataclasses
import io
import pickle
import re
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, cast

import msgspec
from msgspec import structs

from pt2kit._archive import manifest, torch_save
from pt2kit._archive.blobs import Blob
from pt2kit._archive.container import Chunk, ZipWriter
from pt2kit._archive.encode_graph import GraphEncoder, keep_unknown
from pt2kit._archive.encode_program import encode_program, original
from pt2kit._archive.packing import Packing, Placement
from pt2kit._errors import InputError
from pt2kit._ir import tree as trees
from pt2kit._ir.calls import call_records
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.spec import Spec
from pt2kit._ir.tree import Tree
from pt2kit._ir.weights import BytesStorage, Role, Storage, Weight
from pt2kit._notices import notify

_TOP = "archive/"
_MARKERS = {
    "archive_format": b"pt2",
    "archive_version": b"0",
    ".data/version": b"6\n",
    "byteorder": b"little",
}
_NAME = re.compile(r"\w[\w+=@-]{0,99}")
_TEXT_SHARE = 30
_LEAST_DEFLATED, _MOST_DEFLATED = 1 << 18, 1 << 30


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
    documents: dict[str, Chunk] = {**members, **_MARKERS}
    documents |= {member: storage.view() for member, storage in extras.items()}
    deflated = _worth_deflating(documents, sum(blob.nbytes for blob in packing.blobs.values()))
    for member, data in documents.items():
        add = archive.add_deflated if member in deflated else archive.add
        add(_TOP + member, data)
    archive.close()
    for program in programs.values():
        program.check_unchanged()
    return packing


def archive_size(programs: Mapping[str, Program]) -> int:
    """The bytes that `write_archive` would write."""
    with tempfile.TemporaryFile() as file:
        write_archive(programs, cast(BinaryIO, file))
        return file.tell()


def _worth_deflating(documents: Mapping[str, Chunk], weight_bytes: int) -> set[str]:
    """Inflating slows every load, so it must save a good share, as it does beside 4-bit weights.

    With less weight than text, a reader might take the file for a zip bomb.
    """
    large = {
        member
        for member, data in documents.items()
        if member.endswith(".json") and _LEAST_DEFLATED < len(data) < _MOST_DEFLATED
    }
    text_bytes = sum(len(documents[member]) for member in large)
    return large if weight_bytes / _TEXT_SHARE < text_bytes < weight_bytes else set()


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


_STORAGE_CLASSES = {dtype: name for name, dtype in torch_save.STORAGE_DTYPES.items()}
_LARGEST_DENSE_PLACEHOLDER = 256 << 20


def placeholders(program: Program) -> list[object]:
    """Zeros of the sizes seen at export. Without sample inputs, stock torch skips its guards."""
    constraints = Constraints.of(program)
    return [
        _zeros(s) if s.kind == "tensor" else s.value
        for s in constraints.specs_at(constraints.example_sizes())
    ]


def _zeros(spec: Spec) -> Weight:
    spec = structs.replace(spec, storage_offset=0)
    if spec.extent > _LARGEST_DENSE_PLACEHOLDER or spec.layout != "strided":
        spec = structs.replace(spec, stride=(0,) * len(spec.shape), layout="strided")
    return Weight(spec, BytesStorage(bytes(spec.extent)))


def samples_file(tree: Tree, leaves: Sequence[object]) -> bytes:
    blobs: list[Blob] = []
    data = pickle.PROTO + b"\x02" + _container(tree, iter(leaves), blobs) + pickle.STOP
    archive = ZipWriter(buffer := io.BytesIO())
    archive.add("archive/data.pkl", data)
    archive.add("archive/byteorder", b"little")
    for key, blob in enumerate(blobs):
        archive.stream(f"archive/data/{key}", blob.chunks(), blob.nbytes)
    archive.add("archive/version", b"3\n")
    archive.close()
    return buffer.getvalue()


def _container(tree: Tree, leaves: Iterator[object], blobs: list[Blob]) -> bytes:
    if tree.type is None:
        leaf = next(leaves)
        return _tensor(leaf, blobs) if isinstance(leaf, Weight) else _literal(leaf)
    children = [_container(child, leaves, blobs) for child in tree.children]
    if tree.keys is None:
        as_list = pickle.EMPTY_LIST + pickle.MARK + b"".join(children) + pickle.APPENDS
        return as_list if tree.type == trees.LIST else _tuple(*children)
    empty = _call(trees.ORDERED_DICT) if tree.type == trees.ORDERED_DICT else pickle.EMPTY_DICT
    pairs = zip(map(trees.literal_key, tree.keys), children, strict=True)
    items = (_literal(key) + child for key, child in pairs)
    return empty + pickle.MARK + b"".join(items) + pickle.SETITEMS


def _tensor(weight: Weight, blobs: list[Blob]) -> bytes:
    blob = Blob(weight.storage, [weight], gather=True)
    spec = blob.specs[weight.identity]
    typed = _STORAGE_CLASSES.get(spec.dtype)
    count = blob.nbytes // (Spec(dtype=spec.dtype).nbytes if typed else 1)
    fields = (_literal(str(len(blobs))), _literal(spec.device), _literal(count))
    blobs.append(blob)
    storage = _tuple(_literal("storage"), _global(typed or torch_save.UNTYPED_STORAGE), *fields)
    geometry = map(_literal, (spec.offset, spec.shape, spec.stride, spec.requires_grad))
    arguments = (storage + pickle.BINPERSID, *geometry, _call("collections.OrderedDict"))
    if typed:
        return _call(torch_save.TENSOR_V2, *arguments)
    return _call(torch_save.TENSOR_V3, *arguments, _global(f"torch.{spec.dtype}"))


def _literal(value: object) -> bytes:
    if isinstance(value, tuple):
        return _tuple(*map(_literal, value))
    if isinstance(value, int | float | None):
        return pickle.dumps(value, 2)[2:-1]
    text = str(getattr(value, "name", value)).encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _global(name: str) -> bytes:
    return pickle.GLOBAL + "{}\n{}\n".format(*name.rsplit(".", 1)).encode()


def _call(name: str, *arguments: bytes) -> bytes:
    return _global(name) + _tuple(*arguments) + pickle.REDUCE
