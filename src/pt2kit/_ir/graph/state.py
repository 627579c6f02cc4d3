"""What a program does to its weights, beyond reading their values."""

from collections.abc import Iterable

from pt2kit._ir.graph import policy
from pt2kit._ir.graph.flow import Flow
from pt2kit._ir.program import Program
from pt2kit._ir.weights import MUTATION_ROLES, Role

_PURE_NAMESPACES = ("quantized_decomposed.", "quantized.", "torchao.")
_LAYOUT_OPS = ("as_strided", "resize", "sym_stride", "sym_storage_offset", "sym_is_contiguous")


def unused_weights(program: Program) -> list[str]:
    """Those that no node reads, writes or returns, under their own name or that of a tie."""
    flow = program.flow
    read = {
        program.weights[name].identity
        for value, name in program.weight_inputs.items()
        if flow.users[flow.root.names[value]] or flow.root.names[value] in flow.outputs
    }
    targets = {binding.target for binding in program.output_bindings}
    return [n for n, w in program.weights.items() if w.identity not in read and n not in targets]


def mutated_weights(program: Program) -> set[str]:
    """Those that it may write to, which includes any buffer given to a custom operator."""
    memory = program.calls.memory
    names = {name for value, name in program.weight_inputs.items() if memory.writers(value)}
    names |= {
        binding.target for binding in program.output_bindings if binding.role in MUTATION_ROLES
    }
    custom = (
        step.reads
        for step in program.flow.steps
        if policy.is_custom(step.node.target) and not step.node.target.startswith(_PURE_NAMESPACES)
    )
    return names | {
        n for n in _reached(program, custom) if program.weights[n].role is not Role.PARAMETER
    }


def is_state(program: Program, value: str) -> bool:
    """Whether the value is the contents, old or new, of a buffer that the program updates."""
    return value in program.memo("state values", lambda: _state_values(program))


def _state_values(program: Program) -> set[str]:
    flow, memory = program.flow, program.calls.memory
    groups = {memory.group(value) for value in program.weight_inputs if memory.writers(value)}
    found = {name for name in flow.values if memory.group(name) in groups} if groups else set()
    buffers = {name: flow.root.names[value] for value, name in program.weight_inputs.items()}
    for binding, output in zip(program.output_bindings, program.graph.outputs, strict=True):
        if binding.role in MUTATION_ROLES and binding.target in buffers:
            found |= _versions(flow, buffers[binding.target], flow.root.names[output.name])
    return found


def _versions(flow: Flow, buffer: str, last: str) -> set[str]:
    """In a functional graph, the values of the buffer's shape on the way to its last contents."""
    shape = flow.spec(buffer).shape
    later, pending = {buffer}, [buffer]
    while pending:
        for step in flow.users[pending.pop()]:
            alike = [name for name in step.defines if flow.spec(name).shape == shape]
            pending += [name for name in alike if name not in later]
            later.update(alike)
    found, pending = {buffer, last}, [last]
    while pending:
        if maker := flow.values[pending.pop()].step:
            pending += [name for name in maker.reads if name in later and name not in found]
            found.update(pending)
    return found


def is_training(program: Program) -> bool:
    """The mode that is baked into the graph. Without a sign of training, it is taken for eval."""

    def find() -> bool:
        nodes = (step.node for step in program.flow.steps)
        return any(
            node.argument("train") is True or node.argument("training") is True for node in nodes
        )

    return program.memo("training", find)


def layout_sensitive_weights(program: Program) -> set[str]:
    """Those whose strides or offset the graph can see."""
    reads = (
        step.reads[:1]
        for step in program.flow.steps
        if step.node.op.startswith(_LAYOUT_OPS)
        or (step.node.op == "_assert_tensor_metadata" and step.node.argument("stride"))
    )
    wrapped = (step.reads for step in program.flow.steps if step.node.target in policy.WRAPPERS)
    return _reached(program, (*reads, *wrapped))


def _reached(program: Program, reads: Iterable[tuple[str, ...]]) -> set[str]:
    memory = program.calls.memory
    groups = {memory.group(value) for values in reads for value in values}
    return {name for value, name in program.weight_inputs.items() if memory.group(value) in groups}
