"""What `inspect` and `nodes` say of a program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct

from pt2kit._ir.program import Port
from pt2kit._ir.spec import Spec
from pt2kit._report.results.report import Report


class ModuleSummary(Struct, frozen=True):
    """A module with all inside it, over all its calls. `output` is of the first call."""

    path: str
    class_name: str
    calls: int
    output: Spec | None
    parameters: int
    bytes: int
    flops: int
    children: tuple[ModuleSummary, ...]


class OperatorSummary(Struct, frozen=True):
    """`set` is `core`, `aten` (outside Core ATen), `custom` or `other`. No formula, no `flops`."""

    target: str
    count: int
    set: str
    flops: int | None


class WeightSummary(Struct, frozen=True):
    """One weight. `tied_to` has the same elements, and `shares_storage_with` other views."""

    name: str
    role: str
    spec: Spec
    bytes: int
    has_data: bool
    tied_to: tuple[str, ...]
    shares_storage_with: tuple[str, ...]
    class_name: str = ""


class SizeRange(Struct, frozen=True):
    """A dynamic size, the input axes that have it, and the value that the figures assume."""

    symbol: str
    axes: tuple[str, ...]
    min: int | None
    max: int | None
    value: int | None


class CodeLine(Struct, frozen=True):
    """One node. `depth` counts the subgraphs around it."""

    code: str
    module: str
    source: str
    depth: int


class Summary(Report, frozen=True):
    """`modules` is the tree below the root, or the selected modules.

    `unused_weights` are those that no node reads. `others` describe the archive's other programs.
    """

    unprinted: ClassVar[tuple[str, ...]] = ("sections", "depth")

    path: str
    name: str
    programs: tuple[str, ...] = ()
    compiled: dict[str, dict[str, str]] = {}
    has_graph: bool = False
    class_name: str = ""
    torch_version: str = ""
    schema: str = ""
    dialect: str = ""
    nodes: int = 0
    parameters: int = 0
    weight_bytes: int = 0
    flops: int = 0
    uncounted: tuple[str, ...] = ()
    peak_activation_bytes: int = 0
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    sizes: tuple[SizeRange, ...] = ()
    guards: tuple[str, ...] = ()
    modules: tuple[ModuleSummary, ...] = ()
    operators: tuple[OperatorSummary, ...] = ()
    weights: tuple[WeightSummary, ...] = ()
    code: tuple[CodeLine, ...] = ()
    sections: tuple[str, ...] = ()
    depth: int | None = None
    unused_weights: tuple[str, ...] = ()
    unused_bytes: int = 0
    others: tuple[Summary, ...] = ()


class NodeValue(Struct, frozen=True, kw_only=True):
    """Something that a node reads or makes. It prints as its `address`, which `capture` takes.

    `weight` is its key in `program.weights`, if it is a weight.
    """

    name: str
    address: str
    spec: Spec
    weight: str | None = None

    def __str__(self) -> str:
        return self.address


class NodeInfo(Struct, frozen=True, kw_only=True):
    """One operator call. `operator` is a full name, such as `aten.linear.default`.

    `module` is the path of the innermost module around it ("" for the root), and `call` the
    address of that call, such as `act@1`. `arguments` goes by the names in the operator's schema,
    or else by position, and may leave out those at their default. Each is a `NodeValue`, a literal
    or a tuple of those; a dtype, device or subgraph is given by its name. `source` is the model's
    line as text, from `file` and `line`. They are empty if the archive doesn't say.
    """

    name: str
    operator: str
    module: str
    call: str
    inputs: tuple[NodeValue, ...]
    outputs: tuple[NodeValue, ...]
    arguments: Mapping[str, Any]
    source: str
    file: str
    line: int
