"""The archive's JSON, typed. A union is a dict with one key, and `Raw` is decoded on demand."""

from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from pt2kit._errors import ArchiveError, UnsupportedError, damaged

T = TypeVar("T")
Union = dict[str, Raw]

SCHEMA = (8, 20)
DTYPES = {
    **dict(enumerate("uint8 int8 int16 int32 int64 float16 float32 float64".split(), 1)),
    **dict(enumerate("complex32 complex64 complex128 bool bfloat16".split(), 9)),
    **dict(enumerate("uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz".split(), 28)),
    **dict(enumerate("float8_e5m2fnuz float8_e8m0fnu uint32 uint64".split(), 32)),
}
LAYOUTS = dict(
    enumerate("sparse_coo sparse_csr sparse_csc sparse_bsr sparse_bsc _mkldnn strided".split(), 1)
)
MEMORY_FORMATS = dict(
    enumerate("contiguous_format channels_last channels_last_3d preserve_format".split(), 1)
)


class Named(Struct, gc=False):
    name: str


class Device(Struct, gc=False):
    type: str
    index: int | None = None


class SymExpr(Struct, gc=False):
    expr_str: str
    hint: dict[str, int | float | bool | str] | None = None


class Sym(Struct, gc=False):
    as_int: int | None = None
    as_float: float | str | None = None
    as_bool: bool | None = None
    as_expr: SymExpr | None = None


class SymArgument(Struct, gc=False):
    as_name: str | None = None
    as_int: int | None = None
    as_float: float | str | None = None
    as_bool: bool | None = None


class TensorMeta(Struct, gc=False):
    dtype: int
    sizes: list[Sym]
    strides: list[Sym]
    storage_offset: Sym
    device: Device
    layout: int
    requires_grad: bool


class Complex(Struct, gc=False):
    real: float | str
    imag: float | str


class CustomObject(Struct, gc=False):
    name: str
    class_fqn: str = ""


class NamedArgument(Struct, gc=False):
    name: str
    arg: Union
    kind: int | None = None


class Node(Struct, gc=False):
    target: str
    inputs: list[NamedArgument]
    outputs: list[Union]
    metadata: Raw = Raw(b"{}")
    is_hop_single_tensor_return: bool | None = None
    name: str | None = None


class Graph(Struct):
    inputs: list[Union]
    outputs: list[Union]
    nodes: list[Node]
    tensor_values: dict[str, Raw]
    sym_int_values: dict[str, Raw] = {}
    sym_bool_values: dict[str, Raw] = {}
    sym_float_values: dict[str, Raw] = {}
    custom_obj_values: dict[str, Raw] = {}
    is_single_tensor_return: bool = False


class Subgraph(Struct):
    name: str
    graph: Graph


class PortSpec(Struct, gc=False):
    """The fields of every kind of input and output spec together."""

    name: str | None = None
    parameter_name: str | None = None
    buffer_name: str | None = None
    tensor_constant_name: str | None = None
    custom_obj_name: str | None = None
    user_input_name: str | None = None
    persistent: bool = True


class Signature(Struct):
    input_specs: list[dict[str, PortSpec]]
    output_specs: list[dict[str, PortSpec]]


class CallSignature(Struct):
    inputs: list[Union]
    outputs: list[Union]
    in_spec: str
    out_spec: str
    forward_arg_names: list[str] | None = None


class CallEntry(Struct, gc=False):
    fqn: str
    signature: CallSignature | None = None


class NamedTupleFields(Struct):
    field_names: list[str]


class GraphModule(Struct):
    graph: Graph
    signature: Signature
    module_call_graph: list[CallEntry]
    metadata: dict[str, str] = {}
    treespec_namedtuple_fields: dict[str, NamedTupleFields] = {}


class Range(Struct):
    min_val: int | str | None = None  # a string is an infinity
    max_val: int | str | None = None


class Version(Struct):
    major: int
    minor: int


class ExportedProgram(Struct):
    graph_module: GraphModule
    schema_version: Version
    range_constraints: dict[str, Range] = {}
    opset_version: dict[str, int] = {}
    verifiers: list[str] = []
    torch_version: str = ""
    guards_code: list[str] = []


class Payload(Struct, gc=False):
    path_name: str
    use_pickle: bool = False
    is_param: bool = False
    tensor_meta: Raw = Raw(b"null")


class PayloadConfig(Struct):
    config: dict[str, Payload]


_DECODERS: dict[Any, msgspec.json.Decoder[Any]] = {}


def decode(data: bytes | Raw, kind: type[T], what: str = "the program's JSON") -> T:
    decoder = _DECODERS.get(kind) or _DECODERS.setdefault(kind, msgspec.json.Decoder(kind))
    try:
        return decoder.decode(data)  # type: ignore[no-any-return]
    except (msgspec.DecodeError, UnicodeError) as error:
        raise damaged(f"{what} is not as expected: {error}") from None
    except RecursionError:
        raise damaged(f"{what} is nested too deeply") from None


def too_new(what: str) -> ArchiveError:
    return UnsupportedError(
        f"the archive has {what}, which pt2kit doesn't know",
        "If a newer torch wrote it, upgrade pt2kit.",
    )
