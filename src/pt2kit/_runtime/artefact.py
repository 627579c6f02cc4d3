"""A delivered file as a program, and what `lower` writes into the file to make that possible.

The file's metadata has two entries of JSON: its signature, and its model's description. Both are as
untrusted as an archive. This module imports no torch.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta, Struct

from pt2kit._archive.limits import enforce
from pt2kit._archive.manifest import DESCRIPTION
from pt2kit._archive.trees import decode_tree, encode_tree
from pt2kit._errors import InputError, damaged
from pt2kit._ir.graph.nodes import Graph, Operand, Ref
from pt2kit._ir.graph.state import mutated_weights
from pt2kit._ir.program import Binding, Origin, Program
from pt2kit._ir.sizes import expressions
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import InputProperty, Term, leaves
from pt2kit._ir.spec import Spec
from pt2kit._ir.tree import NAMED_TUPLE, Tree
from pt2kit._ir.weights import BytesStorage, Role
from pt2kit._runtime.arrays import Mask, TensorOrArray, is_array, is_tensor, numpy_dtype, to_array

SIGNATURE = "pt2kit_signature"
VERSION = 1
_MOST_BYTES = 16 << 20
_MOST_ELEMENTS = 2**32
_MOST_PORTS = Meta(max_length=2**14)

# From the flat inputs to the flat results, both with those that export fixed.
Call: TypeAlias = Callable[[list[Any]], list[Any]]


class _Value(Struct, frozen=True, omit_defaults=True):
    """An input or output. If export fixed it, it has a `value`, and the file leaves it out."""

    name: str
    kind: str = "tensor"
    dtype: str = ""
    shape: Annotated[tuple[int | str, ...], Meta(max_length=64)] = ()
    is_fixed: bool = False
    value: bool | int | float | str | None = None


class StoredSignature(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`others` names the programs in the files beside this one. docs/formats.md has the rest."""

    version: int
    name: str
    inputs: Annotated[tuple[_Value, ...], _MOST_PORTS]
    outputs: Annotated[tuple[_Value, ...], _MOST_PORTS]
    in_tree: str
    out_tree: str
    fields: dict[str, tuple[str, ...]] = {}
    arguments: tuple[str, ...] | None = None
    ranges: Annotated[dict[str, tuple[int | None, int | None]], _MOST_PORTS] = {}
    guards: Annotated[tuple[str, ...], _MOST_PORTS] = ()
    masks: tuple[Mask, ...] = ()
    probabilities: tuple[str, ...] = ()
    has_state: bool = False
    others: Annotated[tuple[str, ...], Meta(max_length=64)] = ()


class _Version(Struct):
    version: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Artefact(Program):
    """It has a signature and no nodes. `stored` is None for a file from another pipeline.

    `run` makes one call. `steps` gives a function for calls of which each takes the last one's
    cache, which a runtime may then keep in place.
    """

    stored: StoredSignature | None
    run: Call
    steps: Callable[[], Call]

    def checked(self, given: Sequence[object]) -> list[object]:
        """The flat inputs as arrays. A runtime would take sizes that make its result wrong."""
        values = [to_array(value) if is_tensor(value) else value for value in given]
        if self.stored is None:
            return values
        specs = []
        for own, port, value in zip(self.stored.inputs, self.inputs, values, strict=True):
            actual = Spec.of_literal(value)
            if isinstance(value, np.ndarray | np.generic):
                actual = Spec(shape=value.shape, dtype=value.dtype.name)
            if own.is_fixed and (is_array(value) or value != own.value):
                raise InputError(f"input {own.name!r} must be {own.value!r}, as at export")
            if not own.is_fixed and (actual.kind, actual.dtype) != (own.kind, own.dtype):
                shown = actual if actual.dtype else f"a {type(value).__name__}"
                raise InputError(f"input {own.name!r} must be {port.spec}, but is {shown}")
            specs.append(actual)
        Constraints.of(self).check(specs)
        return values


def as_input(program: Program, value: TensorOrArray, dtype: str = "") -> TensorOrArray:
    """An array or tensor as the program takes it: an array for an artefact, and else a tensor."""
    if isinstance(program, Artefact):
        array = to_array(value)
        return array.astype(numpy_dtype(dtype), copy=False) if dtype else array
    from pt2kit._runtime.tensors import from_numpy, torch_constant

    tensor = value if is_tensor(value) else from_numpy(np.asarray(value))
    return tensor.to(torch_constant(dtype)) if dtype else tensor


def probability_outputs(program: Program) -> tuple[str, ...]:
    """The outputs that are probabilities already, and no logits."""
    if isinstance(program, Artefact):
        return program.stored.probabilities if program.stored else ()
    flow, names = program.flow, []
    for name, value in program.user_outputs.items():
        maker = flow.values[flow.root.names[value.name]].step if isinstance(value, Ref) else None
        if maker is not None and maker.node.op in ("softmax", "_softmax", "sigmoid"):
            names.append(name)
    return tuple(names)


def metadata_of(program: Program, masks: Sequence[Mask], others: Sequence[str]) -> dict[str, str]:
    """The entries for the metadata of the program's artefact."""
    constraints = Constraints.of(program)
    guards = zip(constraints.guards_by_position(), constraints.guards, strict=True)
    trees = (*program.in_tree.walk(), *program.out_tree.walk())
    signature = StoredSignature(
        version=VERSION,
        name=program.name,
        inputs=_values(program, program.user_inputs),
        outputs=_values(program, program.user_outputs),
        in_tree=encode_tree(program.in_tree),
        out_tree=encode_tree(program.out_tree),
        fields={str(t.context): t.keys for t in trees if t.type == NAMED_TUPLE and t.keys},
        arguments=program.argument_names,
        ranges=dict(program.ranges),
        guards=tuple(text for text, guard in guards if not _is_about_layout(guard)),
        masks=tuple(masks),
        probabilities=probability_outputs(program),
        has_state=bool(mutated_weights(program)),
        others=tuple(others),
    )
    entries = {SIGNATURE: msgspec.json.encode(signature).decode()}
    if member := program.origin.extras.get(program.origin.metadata.get(DESCRIPTION, "")):
        entries[DESCRIPTION] = bytes(member.view()).decode(errors="replace")
    return entries


def _values(program: Program, ports: Mapping[str, Operand]) -> tuple[_Value, ...]:
    values = []
    for name, operand in ports.items():
        if not isinstance(operand, Ref):
            values.append(_Value(name=name, is_fixed=True, value=operand))
            continue
        spec = program.graph.spec_of(operand)
        shape = tuple(size if isinstance(size, int) else str(size) for size in spec.shape)
        formula = None if spec.value is None else str(spec.value)
        values.append(
            _Value(name=name, kind=spec.kind, dtype=spec.dtype, shape=shape, value=formula)
        )
    return tuple(values)


def _is_about_layout(guard: Term) -> bool:
    properties = (leaf for leaf in leaves(guard) if isinstance(leaf, InputProperty))
    return any(leaf.kind in ("stride", "storage_offset") for leaf in properties)


def read_signature(text: str) -> StoredSignature:
    enforce("the size of its signature", len(text), _MOST_BYTES)
    try:
        version = msgspec.json.decode(text, type=_Version).version
        if not 1 <= version <= VERSION:
            raise InputError(
                f"the file has its signature in version {version} of that format",
                "Upgrade pt2kit, or lower the archive again.",
            )
        return msgspec.json.decode(text, type=StoredSignature)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(f"its signature can't be read: {error}") from error


def program_of(stored: StoredSignature, description: str) -> Program:
    """A program that has the stored signature and description, and no nodes."""
    in_tree, out_tree = (decode_tree(t, stored.fields) for t in (stored.in_tree, stored.out_tree))
    _check_trees(stored, in_tree, out_tree)
    inputs = tuple(own.value if own.is_fixed else Ref(own.name) for own in stored.inputs)
    specs = {own.name: _spec(own) for own in stored.inputs if not own.is_fixed}
    origin = Origin()
    if description:
        member = BytesStorage(description.encode())
        origin = Origin(metadata={DESCRIPTION: DESCRIPTION}, extras={DESCRIPTION: member})
    program = Program(
        name=stored.name,
        graph=Graph(inputs, (), (None,) * len(stored.outputs), specs),
        input_bindings=tuple(Binding(Role.USER_INPUT, own.name) for own in stored.inputs),
        output_bindings=(Binding(Role.USER_OUTPUT),) * len(stored.outputs),
        weights={},
        in_tree=in_tree,
        out_tree=out_tree,
        argument_names=stored.arguments,
        ranges=stored.ranges,
        guards=stored.guards,
        origin=origin,
    )
    if len(program.input_paths) != len(inputs):
        raise damaged("its signature names one argument twice")
    if any(mask.name not in specs or mask.name not in program.user_inputs for mask in stored.masks):
        raise damaged("its signature has a mask that is no input")
    renamed = zip(program.user_outputs, (own.name for own in stored.outputs), strict=True)
    return dataclasses.replace(program, output_names=dict(renamed))


def _check_trees(stored: StoredSignature, in_tree: Tree, out_tree: Tree) -> None:
    is_call = len(in_tree.children) == 2 and all(part.type for part in in_tree.children)
    counts = len(in_tree.paths()), len(out_tree.paths())
    if not is_call or counts != (len(stored.inputs), len(stored.outputs)):
        raise damaged("its signature's containers don't fit its inputs and outputs")


def _spec(value: _Value) -> Spec:
    if value.kind != "tensor":
        formula = None if value.value is None else expressions.parse(str(value.value))
        return Spec(kind=value.kind, value=formula)
    numpy_dtype(value.dtype)
    if any(isinstance(size, int) and size < 0 for size in value.shape):
        raise damaged(f"its signature has a negative size for {value.name[:100]!r}")
    elements = math.prod(max(size, 1) for size in value.shape if isinstance(size, int))
    enforce("the number of an input's elements", elements, _MOST_ELEMENTS)
    shape = (size if isinstance(size, int) else expressions.parse(size) for size in value.shape)
    return Spec(shape=tuple(shape), dtype=value.dtype)
