"""A program's nodes, as plain data."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from pt2kit._ir.spec import Spec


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
