"""The signature that a program has in an artefact, where only tensors and sizes go in and out."""

import dataclasses

from msgspec import structs

from pt2kit._edit.portability import plain_tree
from pt2kit._edit.portability import with_plain_outputs
from pt2kit._ir.graph.nodes import Operand
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Binding, Program
from pt2kit._ir.tree import LEAF, dict_of, tuple_of
from pt2kit._ir.weights import RESULT_ROLES, Role


def with_plain_containers(program: Program) -> Program:
    """With dicts and tuples for all containers, so that another process needs no class."""
    return dataclasses.replace(with_plain_outputs(program), in_tree=plain_tree(program.in_tree))


def flattened(program: Program) -> Program:
    """With flat inputs and outputs, less the constants, which each converter treats its own way."""
    inputs = _without_constants(program.input_bindings, program.graph.inputs)
    outputs = _without_constants(program.output_bindings, program.graph.outputs)
    given = [binding.target for binding, _ in inputs if binding.role is Role.USER_INPUT]
    returned = sum(binding.role in RESULT_ROLES for binding, _ in outputs)
    samples = program.read_samples()
    if samples is not None:
        pairs = zip(samples, program.user_inputs.values(), strict=True)
        samples = tuple(sample for sample, value in pairs if isinstance(value, Ref))
    return dataclasses.replace(
        program,
        graph=structs.replace(
            program.graph,
            inputs=tuple(value for _, value in inputs),
            outputs=tuple(value for _, value in outputs),
        ),
        input_bindings=tuple(binding for binding, _ in inputs),
        output_bindings=tuple(binding for binding, _ in outputs),
        in_tree=tuple_of(tuple_of(*[LEAF] * len(given)), dict_of({})),
        out_tree=tuple_of(*[LEAF] * returned),
        argument_names=tuple(given),
        output_names={},
        guards=(),  # They name inputs by their old places, and no artefact checks them.
        modules=dict.fromkeys(program.modules),
        read_samples=lambda: samples,
    )


def variable_names(ports: dict[str, Operand]) -> tuple[str, ...]:
    """The names of the inputs or outputs that `flattened` keeps."""
    return tuple(name for name, value in ports.items() if isinstance(value, Ref))


def _without_constants(
    bindings: tuple[Binding, ...], values: tuple[Operand, ...]
) -> list[tuple[Binding, Operand]]:
    return [pair for pair in zip(bindings, values, strict=True) if isinstance(pair[1], Ref)]
