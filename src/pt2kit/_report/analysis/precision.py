"""How coarse the numbers are that flow into each output of a program."""

from collections.abc import Iterable

from msgspec import Struct, structs

from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS, written_operands
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Weight

_REAL_PARTS = {"complex128": "float64", "complex64": "float32", "complex32": "float16"}
_FINE_TO_COARSE = ("", "float64", "float32", "float16", "bfloat16")
_MOVES_VALUES = PASS_THROUGH | VIEWS | {"embedding", "clone", "_to_copy", "index_select"}


class Precision(Struct, frozen=True):
    """`stored` is the coarsest float dtype of any value, and `computed` that of any result.

    Only results differ between two kernels, so a weight that is just upcast isn't `computed`.
    `quantizers` has a bit for each node or weight that quantises. A dtype is "" if there is none.
    """

    stored: str = ""
    computed: str = ""
    quantizers: int = 0

    def __or__(self, other: "Precision") -> "Precision":
        if other is self:
            return self
        return Precision(
            stored=coarser(self.stored, other.stored),
            computed=coarser(self.computed, other.computed),
            quantizers=self.quantizers | other.quantizers,
        )

    @property
    def half(self) -> str:
        """The 16-bit float that some value is held in, or ""."""
        return self.stored if self.stored in ("float16", "bfloat16") else ""


def coarser(first: str, second: str) -> str:
    return max(first, second, key=_FINE_TO_COARSE.index)


def joined(precisions: Iterable[Precision]) -> Precision:
    whole = Precision()
    for precision in precisions:
        whole |= precision
    return whole


def precision_of(dtype: str, *, is_computed: bool = True) -> Precision:
    """That of one tensor, by torch's name for its dtype. Eight-bit floats count as quantised."""
    dtype = _REAL_PARTS.get(dtype, dtype)
    if dtype.startswith(("float8", "float4", "qint", "quint")):
        return Precision(quantizers=1)
    if dtype not in _FINE_TO_COARSE:
        return Precision()
    return Precision(stored=dtype, computed=dtype if is_computed else "")


def reads_only_shapes(op: str) -> bool:
    return op.startswith(("sym_", "new_")) or op.endswith("_like")


def output_precisions(program: Program) -> dict[str, Precision]:
    """By the output's name. A weight or a node that no output depends on counts for nothing."""
    return program.memo("precisions", lambda: _Propagation(program).outputs())


class _Propagation:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._flow = flow = program.flow
        self._group = program.calls.memory.group
        self._values: dict[str, Precision] = {}
        self._written: dict[str, Precision] = {}  # by the memory that a node wrote to
        self._quantizers = 0
        for name, value in flow.values.items():
            if value.step is None:
                self._values[name] = self._of_input(name)
        for step in flow.steps:
            self._add(step)

    def outputs(self) -> dict[str, Precision]:
        names = self._flow.root.names
        return {
            name: self._read(names[value.name]) if isinstance(value, Ref) else Precision()
            for name, value in self._program.user_outputs.items()
        }

    def _of_input(self, name: str) -> Precision:
        own = precision_of(self._flow.spec(name).dtype, is_computed=False)
        weight = self._program.weights.get(self._program.weight_inputs.get(name, ""))
        return self._quantized(own) if weight and _holds_integers(weight) else own

    def _quantized(self, precision: Precision) -> Precision:
        self._quantizers += 1
        return structs.replace(precision, quantizers=precision.quantizers | 1 << self._quantizers)

    def _read(self, name: str) -> Precision:
        own = self._values[name]
        return own | self._written.get(self._group(name), own)

    def _add(self, step: Step) -> None:
        op, reads = step.node.op, step.reads
        if reads_only_shapes(op):
            reads = ()
        elif op in ("type_as", "view_as", "expand_as", "reshape_as"):
            reads = reads[:1]
        given = joined(map(self._read, reads))
        if "quantize" in step.node.target:
            given = self._quantized(given)
        source_dtype = self._flow.spec(reads[0]).dtype if reads else ""
        for name in step.defines:
            dtype = self._flow.spec(name).dtype
            is_moved = op in _MOVES_VALUES and op != "einsum" and dtype == source_dtype
            self._values[name] = given | precision_of(dtype, is_computed=not is_moved)
        for name in step.scope.resolve(written_operands(step.node)):
            self._written[self._group(name)] = given | self._read(name)


def _holds_integers(weight: Weight) -> bool:
    """Whether it is a quantised weight: an int8 matrix, or a subclass that wraps narrow numbers."""
    if weight.live is not None:
        return wraps_integers(weight.live)
    if weight.parts:
        return any(_is_narrow(part.spec.dtype) for part in weight.leaves())
    return weight.spec.dtype == "int8" and len(weight.spec.shape) > 1


def wraps_integers(tensor: object) -> bool:
    """Whether it is a tensor subclass with quantised numbers inside."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    if flatten is None or getattr(tensor, "is_nested", False):
        return False
    inner = [getattr(tensor, name) for name in flatten()[0]]
    return any(
        wraps_integers(part) or _is_narrow(str(part.dtype).removeprefix("torch.")) for part in inner
    )


def _is_narrow(dtype: str) -> bool:
    return dtype.startswith(("int8", "uint", "int32", "float8", "float4"))
