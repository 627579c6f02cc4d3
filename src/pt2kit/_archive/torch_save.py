"""The allow-list reader for `torch.save` files and sample inputs: it knows tensors and containers,
and no more.
"""

import re

from msgspec import structs

from pt2kit._archive import limits
from pt2kit._archive.container import Member, is_zip, read_members
from pt2kit._archive.decode_graph import decode_spec
from pt2kit._archive.pickles import DICT, Global, Persistent, Record, read_pickle
from pt2kit._errors import (
    ArchiveError,
    UnsafeError,
    UnsupportedError,
    damaged,
    listing,
    unsupported,
)
from pt2kit._ir.graph.validate import check_geometry
from pt2kit._ir.spec import ITEM_SIZES, Spec
from pt2kit._ir.tree import Tree
from pt2kit._ir.weights import BytesStorage, Pickled, Role, Storage, Weight
from pt2kit._notices import notify

STORAGE_DTYPES = {
    f"torch.{name}Storage": dtype
    for name, dtype in {
        "Bool": "bool",
        "Byte": "uint8",
        "Char": "int8",
        "Short": "int16",
        "Int": "int32",
        "Long": "int64",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Float": "float32",
        "Double": "float64",
        "ComplexFloat": "complex64",
        "ComplexDouble": "complex128",
    }.items()
}
_UTILS = "torch._utils._rebuild_"
TENSOR_V2 = _UTILS + "tensor_v2"
TENSOR_V3 = _UTILS + "tensor_v3"
META = _UTILS + "meta_tensor_no_storage"
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first of the pickles in a file that isn't a zip
UNTYPED_STORAGE = "torch.storage.UntypedStorage"
_PARAMETERS = (_UTILS + "parameter", _UTILS + "parameter_with_state")
_WRAPPER = _UTILS + "wrapper_subclass"
_FROM_TYPE = "torch._tensor._rebuild_from_type_v2"
_FAKE = "torch._export.serde.serialize._reconstruct_fake_tensor"
_PLAIN_TYPES = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer")
_BUILT_IN_TYPES = "set frozenset complex list dict tuple int long float bool str unicode".split()
_DEVICE = re.compile(r"[a-z][a-z0-9_]{0,31}(:\d{1,3})?")

# What stock load may meet in a pickle without running anything but torch's own rebuilding.
HARMLESS_GLOBALS = frozenset(
    [
        *(TENSOR_V2, TENSOR_V3, META, UNTYPED_STORAGE, _WRAPPER, _FROM_TYPE, _FAKE),
        *(*_PARAMETERS, *_PLAIN_TYPES, *STORAGE_DTYPES),
        *(f"torch.{name}" for name in (*ITEM_SIZES, "device", "Size")),
        *(f"torch.{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
        *("torch.serialization._get_layout", "_codecs.encode", _UTILS + "sparse_tensor"),
        *(f"collections.{name}" for name in ("OrderedDict", "defaultdict", "deque", "Counter")),
        *(f"{module}.{name}" for module in ("builtins", "__builtin__") for name in _BUILT_IN_TYPES),
    ]
)


def find_pickle(storage: Storage) -> tuple[bytes, dict[str, Member]]:
    """A file's pickle, and its storages by key. A bare pickle has none."""
    if not is_zip(storage):
        limits.enforce("the size of a pickle", storage.nbytes, limits.PICKLE_BYTES)
        return bytes(storage.view()), {}
    members = read_members(storage)
    pickles = [name for name in members if name.partition("/")[2] == "data.pkl"]
    if len(pickles) != 1:
        raise damaged("a torch.save member doesn't hold exactly one pickle")
    prefix = pickles[0].removesuffix(".pkl") + "/"
    blobs = {name[len(prefix) :]: blob for name, blob in members.items() if name.startswith(prefix)}
    return members[pickles[0]].read(limits.PICKLE_BYTES), blobs


class SavedFile:
    """`value` is the inert content, whose tensors `weight` describes."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        data, self._blobs = find_pickle(storage)
        self.globals: list[str] = []
        self.value = read_pickle(data, self.globals)
        self._seen: dict[int, Weight] = {}

    def entries(self) -> dict[str, Weight]:
        """The weights of a saved state dict."""
        if not isinstance(self.value, Record) or self.value.maker not in _MAPPINGS:
            raise self.refusal("the weights are not a dict of tensors")
        fields = self.value.fields()
        return {
            str(name): self.weight(value, str(name), str(name)) for name, value in fields.items()
        }

    def weight(self, value: object, name: str, key: str | None = None, depth: int = 0) -> Weight:
        """A tensor, or else a note of the object that stands in its place."""
        limits.enforce("the nesting of tensor subclasses", depth, limits.NESTING)
        if id(value) not in self._seen:
            weight = self._tensor(value, name, key, depth)
            if weight is None:
                class_name = value.maker if isinstance(value, Record) else type(value).__name__
                pickled = Pickled(class_name, self._storage, key=key)
                weight = Weight(
                    Spec(kind="object", value=class_name), BytesStorage(), pickled=pickled
                )
            elif weight.spec.kind == "tensor":
                check_geometry(name, weight.spec, weight.storage)
            self._seen[id(value)] = weight
        return self._seen[id(value)]

    def refusal(self, problem: str) -> ArchiveError:
        odd = sorted(set(self.globals) - HARMLESS_GLOBALS)
        if not odd:
            return unsupported(f"this pickle: {problem}", "Save plain, dense tensors.")
        return UnsafeError(
            f"refused a pickle: {problem}. It would call {listing(odd)}",
            "`pt2 audit` lists what the file would run. Nothing has been run.",
        )

    def _tensor(self, value: object, name: str, key: str | None, depth: int) -> Weight | None:
        """The weight that a recorded call of torch's rebuild functions would make, or None."""
        match value:
            case Record(
                maker, (stored, int(offset), tuple(shape), tuple(stride), grad, _, *rest)
            ) if maker in (TENSOR_V2, TENSOR_V3):
                storage, dtype, device = self._persistent(stored)
                if maker == TENSOR_V3:
                    dtype, rest = _dtype(rest[0] if rest else None), rest[1:]
                flags = rest[0].fields() if rest and isinstance(rest[0], Record) else {}
                spec = Spec(
                    shape=shape,
                    dtype=dtype,
                    stride=stride,
                    storage_offset=offset,
                    device=device,
                    requires_grad=grad is True,
                )
                return Weight(spec, storage, conjugate="conj" in flags, negative="neg" in flags)
            case Record(maker, (inner, grad, *_)) if maker in _PARAMETERS:
                weight = self.weight(inner, name, key, depth + 1)
                spec = structs.replace(weight.spec, requires_grad=grad is True)
                return structs.replace(weight, spec=spec, role=Role.PARAMETER)
            case Record(maker, (dtype, tuple(shape), tuple(stride), grad)) if maker == META:
                return Weight(
                    Spec(
                        shape=shape,
                        dtype=_dtype(dtype),
                        stride=stride,
                        storage_offset=0,
                        device="meta",
                        requires_grad=grad is True,
                    ),
                    BytesStorage(),
                )
            case Record(maker, (Record("_codecs.encode", (str(text), _)), _)) if maker == _FAKE:
                return Weight(decode_spec("tensor", text.encode(errors="replace")), BytesStorage())
            case Record(maker, (Global(build), Global(kind), tuple(args), state)) if (
                maker == _FROM_TYPE
            ):
                return self._subclass(Record(build, args), kind, state, name, key, depth)
        return None

    def _subclass(
        self, base: Record, kind: str, state: object, name: str, key: str | None, depth: int
    ) -> Weight | None:
        """A subclass has either its own storage, or none and inner tensors among its attributes."""
        pickled = None if kind in _PLAIN_TYPES else Pickled(kind, self._storage, key=key)
        if base.maker != _WRAPPER:
            limits.enforce("the nesting of tensor subclasses", depth, limits.NESTING)
            weight = self._tensor(base, name, key, depth + 1)
            return weight and structs.replace(weight, pickled=pickled)
        match base.args:
            case (
                _,
                dtype,
                shape,
                tuple(stride),
                int(offset),
                _,
                Record(_, (str(device), *_)),
                grad,
            ):
                shape = shape.args[0] if isinstance(shape, Record) and shape.args else shape
                if not isinstance(shape, tuple) or not _DEVICE.fullmatch(device):
                    return None
                fields = state.fields() if isinstance(state, Record) else {}
                inner = {
                    str(field): self.weight(part, f"{name}.{field}", key, depth + 1)
                    for field, part in fields.items()
                    if isinstance(part, Record) and "._rebuild_" in part.maker
                }
                spec = Spec(
                    shape=shape,
                    dtype=_dtype(dtype),
                    stride=stride,
                    storage_offset=offset,
                    device=device,
                    requires_grad=grad is True,
                )
                pickled = Pickled(kind, self._storage, key=key)
                return Weight(spec, BytesStorage(), pickled=pickled, parts=inner)
        return None

    def _persistent(self, stored: object) -> tuple[Storage, str, str]:
        match stored:
            case Persistent(("storage", Global(kind), str(key), str(device), int())):
                if key not in self._blobs:
                    raise damaged(f"a pickled tensor's storage {key!r} is not in the file")
                if _DEVICE.fullmatch(device):
                    return self._blobs[key], STORAGE_DTYPES.get(kind, ""), device
        raise damaged("a pickled tensor has no storage")


_MAPPINGS = (DICT, "collections.OrderedDict")


def _dtype(value: object) -> str:
    return value.name.removeprefix("torch.") if isinstance(value, Global) else ""


# Sample inputs are a saved `(args, kwargs)`, flattened along the program's call structure.


def read_samples(storage: Storage | None, tree: Tree) -> tuple[object, ...] | None:
    """A Weight or a literal for each user input, or None if the file has no usable samples.

    Nothing needs them, so those that we can't read are left out, with a notice. Damage is raised.
    """
    if storage is None or storage.nbytes == 0:
        return None
    try:
        saved = SavedFile(storage)
        if saved.value is None:
            return None
        leaves = tuple(_leaves(saved, saved.value, tree))
    except (UnsafeError, UnsupportedError) as error:
        notify(f"went on without the archive's sample inputs: {error.message}")
        return None
    return leaves if all(leaf.has_data for leaf in leaves if isinstance(leaf, Weight)) else None


def _unreadable(value: object) -> UnsupportedError:
    maker = value.maker if isinstance(value, Record) else type(value).__name__
    return UnsupportedError(f"only unpickling could rebuild what they hold ({maker[:200]})")


def _leaves(saved: SavedFile, value: object, tree: Tree) -> list[object]:
    if tree.type is not None:
        children = zip(_children(value, tree), tree.children, strict=True)
        return [leaf for child, subtree in children for leaf in _leaves(saved, child, subtree)]
    if value is None or isinstance(value, int | float | str):
        return [value]
    weight = saved.weight(value, "sample input")
    if not weight.is_plain:
        raise _unreadable(value)
    return [weight]


def _children(value: object, tree: Tree) -> list[object]:
    count = len(tree.children)
    if count == 0:
        return []
    options = [value] if isinstance(value, list | tuple) else []
    if isinstance(value, Record):
        for holder in (value, value.state):
            fields = holder.fields() if isinstance(holder, Record) else {}
            if tree.keys is not None and fields.keys() >= set(tree.keys):
                options.append([fields[key] for key in tree.keys])
        if tree.keys is not None and not all(type(key) is str for key in tree.keys):
            options.append([item for _, item in value.pairs])
        if tree.type and tree.type.startswith("collections."):
            options += [value.items, value.args]
    for option in options:
        if len(option) == count:
            return list(option)
    raise _unreadable(value)
