"""Puts a form in the place of some steps, and tidies up after it."""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import fx

from pt2kit._deliver.forms.table import Form
from pt2kit._edit.surgery import Surgery, is_in_reach, reachable_steps
from pt2kit._errors import Error, RunError, first_line
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Graph, Subgraph, refs
from pt2kit._ir.program import Binding, Program
from pt2kit._ir.select.selection import Target
from pt2kit._ir.tree import LEAF, dict_of, tuple_of
from pt2kit._ir.weights import Role
from pt2kit._judge.backend_faults.trial import draws, is_uninitialised
from pt2kit._judge.trial_inputs import Trial
from pt2kit._notices import quiet_logs
from pt2kit._runtime.bridge.from_exported import from_exported
from pt2kit._runtime.bridge.to_exported import as_exported
from pt2kit._runtime.executor.operators import writes
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.probes.capture import values_at
from pt2kit._runtime.tensors import weight_of
from pt2kit._torch.live_graph import trace_in_place_of

_PROVENANCE = ("nn_module_stack", "stack_trace", "source_fn_stack", "custom")


def rewritten(program: Program, steps: Sequence[Step], form: Form) -> Program:
    """The new nodes have the module and source line of the old, and its results keep their names.

    Raises RunError if the form can't stand for one of the steps.
    """
    surgery = Surgery(program)
    for step in reachable_steps(program):
        if step in steps:
            _replace(surgery, step, form)
        for position, argument in enumerate(step.node.arguments):
            if isinstance(argument.value, Subgraph):
                body = _rewritten_body(program, argument.value.graph, steps, form)
                surgery.change(step, position, Subgraph(argument.value.name, body))
    return surgery.finish()


def _replace(surgery: Surgery, step: Step, form: Form) -> None:
    traced = traced_form(surgery.program, step, form)
    operands = dict.fromkeys(refs(step.node.operands))
    inputs = {
        own.name: surgery.operand(step, operand)
        for own, operand in zip(refs(traced.inputs), operands, strict=True)
    }
    provenance = {key: step.node.metadata[key] for key in _PROVENANCE if key in step.node.metadata}
    surgery.drop(step)
    surgery.inline(step, traced, inputs, step.defines, lambda _: provenance)


def _rewritten_body(program: Program, body: Graph, steps: Sequence[Step], form: Form) -> Graph:
    """Surgery treats a branch or a loop as one step, so its body is edited as a program."""
    nodes = {id(s.node) for s in steps if any(scope.graph is body for scope in s.scope.lineage())}
    if not nodes:
        return body
    inner = _as_program(program, body)
    return rewritten(inner, [s for s in inner.flow.steps if id(s.node) in nodes], form).graph


def traced_form(program: Program, step: Step, form: Form) -> Graph:
    """A graph from the step's operands to its results, with the same symbols for their sizes."""
    exported = as_exported(_alone(program, step), None, copy=False)
    graph = exported.graph
    node = next(own for own in graph.nodes if own.op == "call_function")
    given = _literals(node)
    try:
        with quiet_logs(logging.ERROR):  # Torch logs each form that does not fit.
            traced = trace_in_place_of(node, form.function, decomposes=form.decomposes)
        with graph.inserting_before(node):
            placeholders = traced.graph.find_nodes(op="placeholder")
            sources = dict(zip(placeholders, node.all_input_nodes, strict=True))
            _redirect_users(node, graph.graph_copy(traced.graph, sources))
        outputs = graph.output_node().args[0]
        for spec, output in zip(exported.graph_signature.output_specs, outputs, strict=True):
            spec.arg.name = output.name
        result = from_exported(exported).graph
    except Error:
        raise
    except Exception as error:
        raise RunError(f"the form doesn't fit {step.node.target}: {first_line(error)}") from error
    made = set(refs(tuple(own.results for own in result.nodes)))
    if not made.issuperset(result.outputs) or len(set(result.outputs)) < len(result.outputs):
        raise RunError(f"the form doesn't make every result of {step.node.target} anew")
    if [own.target for own in result.nodes] == [step.node.target] and _is_same_call(given, traced):
        raise RunError(f"the form is {step.node.target} itself")
    return result


def _is_same_call(given: tuple[object, ...], traced: fx.GraphModule) -> bool:
    """A trace leaves out the last arguments where they are the defaults."""
    call = next(own for own in traced.graph.nodes if own.op == "call_function")
    return _literals(call) == given[: len(call.args)]


def _literals(node: fx.Node) -> tuple[object, ...]:
    return tuple(fx.node.map_arg(node.args, lambda _: None))


def _redirect_users(node: fx.Node, results: Any) -> None:
    """Put the results in the node's place. Several are each read through a `getitem`."""
    if isinstance(results, fx.Node):
        node.replace_all_uses_with(results)
    else:
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            node.graph.erase_node(user)
    node.graph.erase_node(node)


def _alone(program: Program, step: Step) -> Program:
    """The step as a program, with every operand as an input under its own name."""
    node, around = step.node, step.scope.graph
    inputs = tuple(dict.fromkeys(refs(node.operands)))
    outputs = tuple(refs(node.results))
    specs = {ref.name: around.spec_of(ref) for ref in (*inputs, *outputs)}
    return _as_program(program, Graph(inputs=inputs, nodes=(node,), outputs=outputs, specs=specs))


def _as_program(program: Program, graph: Graph) -> Program:
    """A graph that has no weights, with the size symbols of the program that it is from."""
    inputs, outputs = refs(graph.inputs), graph.outputs
    return dataclasses.replace(
        program,
        graph=graph,
        input_bindings=tuple(Binding(Role.USER_INPUT, ref.name) for ref in inputs),
        output_bindings=(Binding(Role.USER_OUTPUT),) * len(outputs),
        weights={},
        in_tree=tuple_of(tuple_of(*[LEAF] * len(inputs)), dict_of({})),
        out_tree=tuple_of(*[LEAF] * len(outputs)),
        argument_names=tuple(ref.name for ref in inputs),
        output_names={},
        guards=(),
        modules={},
        read_samples=lambda: None,
    )


def constant_steps(program: Program) -> set[Step]:
    """The steps whose results follow from weights alone, which nothing writes to."""
    flow, memory = program.flow, memory_of(program)
    written = {binding.target for binding in program.output_bindings}
    known = {
        value
        for value, name in program.weight_inputs.items()
        if name not in written and not memory.writers(value)
    }
    found = set()
    for step in filter(is_in_reach, flow.steps):
        is_fixed = not (step.control or draws(program, step) or is_uninitialised(step))
        is_kept = all(flow.is_tensor(own) and not memory.writers(own) for own in step.defines)
        if is_fixed and is_kept and known.issuperset(step.reads):
            known.update(step.defines)
            found.add(step)
    return found


def folded(program: Program, steps: Sequence[Step], case: Trial) -> Program:
    """The program with a weight in the place of each result of these constant steps."""
    targets = [Target(value, value, step.index) for step in steps for value in step.defines]
    values = values_at(program, targets, case.leaves)
    surgery = Surgery(program)
    for name, tensor in values.items():
        weight = weight_of(tensor.clone(), Role.BUFFER)
        surgery.redirect(name, surgery.add_weight(f"folded_{name.replace('/', '_')}", weight))
    _drop(surgery, steps)
    return surgery.finish()


def without_complex_views(program: Program) -> Program:
    """The program less each real view of a complex view."""
    flow, surgery = program.flow, Surgery(program)
    cancelled: dict[Step, str] = {}
    for step in reachable_steps(program):
        maker = flow.values[step.reads[0]].step if step.node.op == "view_as_real" else None
        if maker and maker.node.op == "view_as_complex":
            surgery.redirect(step.name, surgery.read(maker.reads[0]))
            cancelled[step] = maker.reads[0]
    if not cancelled:
        return program
    _drop(surgery, cancelled, cancelled.values())
    return surgery.finish()


def _drop(surgery: Surgery, steps: Iterable[Step], kept: Collection[str] = ()) -> None:
    """Drop the steps, and those that only they needed. The `kept` values have new readers."""
    flow, gone = surgery.program.flow, set(steps)
    for step in reversed(list(reachable_steps(surgery.program))):
        users = {user for value in step.defines for user in flow.users[value]}
        is_needed = any(value in flow.outputs or value in kept for value in step.defines)
        is_pure = step.index not in writes(surgery.program) and not draws(surgery.program, step)
        if step in gone or (users and users <= gone and is_pure and not is_needed):
            gone.add(step)
            surgery.drop(step)
