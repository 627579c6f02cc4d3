"""Sample inputs as a `torch.save` file, written without torch. It names no class of the user's."""

import io
import pickle
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import structs

from pt2kit._archive import torch_save
from pt2kit._archive.blobs import Blob
from pt2kit._archive.zip_writer import ZipWriter
from pt2kit._ir import tree as trees
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.spec import Spec
from pt2kit._ir.tree import Tree
from pt2kit._ir.weights import BytesStorage, Weight

_STORAGE_CLASSES = {dtype: name for name, dtype in torch_save.STORAGE_DTYPES.items()}
_LARGEST_DENSE_PLACEHOLDER = 256 << 20


def placeholders(program: Program) -> list[Any]:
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


def samples_file(tree: Tree, leaves: Sequence[Any]) -> bytes:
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


def _container(tree: Tree, leaves: Iterator[Any], blobs: list[Blob]) -> bytes:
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


def _literal(value: Any) -> bytes:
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
