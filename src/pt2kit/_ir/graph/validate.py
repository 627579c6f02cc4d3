"""The checks that make a program safe to analyse. Files and edits both pass through them."""

from pt2kit._errors import DamageError, Error, damaged, unsupported
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.spec import ITEM_SIZES, Spec
from pt2kit._ir.tree import DICT, TUPLE
from pt2kit._ir.weights import RESULT_ROLES, WEIGHT_ROLES, Role, Storage


def validate(program: Program) -> Program:
    """Give the program back if its graph, signature, trees and weights agree, and else raise."""
    graph = program.graph
    if len(program.input_bindings) != len(graph.inputs):
        raise damaged("the signature and the graph differ in their number of inputs")
    if len(program.output_bindings) != len(graph.outputs):
        raise damaged("the signature and the graph differ in their number of outputs")
    if [child.type for child in program.in_tree.children] != [TUPLE, DICT]:
        raise damaged("the inputs are not described as (args, kwargs)")
    given = sum(binding.role is Role.USER_INPUT for binding in program.input_bindings)
    if not given == len(program.input_paths) == len(program.in_tree.paths()):
        raise damaged("the signature and the call structure differ in their number of inputs")
    returned = sum(binding.role in RESULT_ROLES for binding in program.output_bindings)
    if returned != len(program.out_tree.paths()):
        raise damaged("the signature and the call structure differ in their number of outputs")
    for binding, value in zip(program.input_bindings, graph.inputs, strict=True):
        is_literal = value is None or isinstance(value, int | float | str)
        if not isinstance(value, Ref) and not (is_literal and binding.role is Role.USER_INPUT):
            raise damaged(f"the graph's input {binding.target!r} is not a value")
        if binding.role in WEIGHT_ROLES and binding.target not in program.weights:
            raise damaged(f"the {binding.role} {binding.target!r} is not in the file")
    program.flow  # noqa: B018 (building it checks every name)
    return program


def validate_edit(program: Program) -> Program:
    """`validate`, for a program that we made from one that had passed it."""
    try:
        return validate(program)
    except DamageError as error:
        raise Error(
            f"pt2kit's edit gave an invalid program: {error.detail}",
            "The original is sound and unchanged. This is a fault in pt2kit: please report it.",
        ) from error


def check_geometry(name: str, spec: Spec, storage: Storage) -> None:
    """Refuse a tensor that reaches outside its storage. An empty storage means no data."""
    if spec.dtype not in ITEM_SIZES:
        raise unsupported(f"the dtype of the tensor {name!r} ({spec.dtype or 'unknown'})")
    numbers = (*spec.shape, *spec.stride, spec.storage_offset)
    valid = all(type(number) is int and 0 <= number < 2**63 for number in numbers)
    if not valid or len(spec.shape) != len(spec.stride):
        raise damaged(f"the tensor {name!r} has an impossible shape, stride or offset")
    if len(spec.shape) > 64 or (spec.numel or 0) >= 2**63 or spec.extent >= 2**63:
        raise damaged(f"the tensor {name!r} is impossibly large")
    if 0 < storage.nbytes < spec.extent:
        raise damaged(
            f"the tensor {name!r} ({spec}) needs {spec.extent} bytes, "
            f"but its storage has {storage.nbytes}"
        )
