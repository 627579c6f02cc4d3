"""Routes around faults, by putting an equivalent form in the place of the guilty nodes alone."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from msgspec import Struct
from torch import fx

from pt2kit._deliver.equivalent_forms import Form, forms_of
from pt2kit._edit.surgery import Surgery, reachable_steps
from pt2kit._errors import Error, RunError, first_line
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Graph, Subgraph, refs
from pt2kit._ir.program import Binding, Program
from pt2kit._ir.tree import LEAF, dict_of, tuple_of
from pt2kit._ir.weights import Role
from pt2kit._judge.backend_faults.search import MOST_TOGETHER, BackendFault
from pt2kit._judge.backend_faults.subgraphs import Cutter, is_work
from pt2kit._judge.backend_faults.trial import Trials, draws
from pt2kit._judge.trial_inputs import Trial
from pt2kit._runtime.bridge.from_exported import from_exported
from pt2kit._runtime.bridge.to_exported import as_exported
from pt2kit._runtime.executor.operators import writes
from pt2kit._torch.live_graph import trace_in_place_of


class Fixed(Struct, frozen=True, kw_only=True):
    program: Program
    operator: str
    form: str


class Fixer:
    """Steps are known by the names of their results, which a rewrite keeps."""

    def __init__(self, trials: Trials, original: Program, cases: Sequence[Trial]) -> None:
        self._trials = trials
        self._original = original
        self._cases = cases

    def fixed(
        self, program: Program, faults: Sequence[BackendFault], guilty: Collection[str]
    ) -> Fixed | None:
        """The program without one finding's faults. `guilty` names the nodes of all findings.

        A form is kept if the program still gives the original's outputs on our executor, and if
        the back end gets the new nodes right. The whole artefact is judged afterwards.
        """
        places = [[_step_named(program, step.name) for step in fault.steps] for fault in faults]
        if len(places[0]) > MOST_TOGETHER:
            return None
        for position in reversed(range(len(places[0]))):
            steps = list(dict.fromkeys(place[position] for place in places))
            if any(step.index in writes(program) or draws(program, step) for step in steps):
                continue  # No comparison of outputs would show that a form is the same.
            for form in forms_of(steps[0].node.target):
                if changed := self._tried(program, steps, form, places, guilty):
                    operator = steps[0].node.target
                    return Fixed(program=changed, operator=operator, form=form.description)
        return None

    def _tried(
        self,
        program: Program,
        steps: list[Step],
        form: Form,
        places: list[list[Step]],
        guilty: Collection[str],
    ) -> Program | None:
        try:
            changed = rewritten(program, steps, form.function)
            involved = {step.name for place in places for step in place}
            added = changed.flow.values.keys() - program.flow.values.keys()
            new_steps = [
                step
                for step in changed.flow.steps
                if is_work(changed.flow, step) and not (involved | added).isdisjoint(step.defines)
            ]
            others = {s.index for s in changed.flow.steps if s.name in set(guilty) - involved}
            piece = Cutter(changed, self._cases).piece(new_steps, others)
            is_good = (
                piece is not None
                and self._is_equivalent(changed)
                and self._trials.attempt(piece.program, piece.cases) is None
            )
        except Error:
            return None
        return changed if is_good else None

    def _is_equivalent(self, changed: Program) -> bool:
        return all(self._trials.agree(self._original, changed, case) for case in self._cases)


def _step_named(program: Program, value: str) -> Step:
    step = program.flow.values[value].step
    assert step is not None
    return step


_PROVENANCE = ("nn_module_stack", "stack_trace", "source_fn_stack", "custom")


def rewritten(program: Program, steps: Sequence[Step], function: Callable[..., object]) -> Program:
    """The new nodes have the module and source line of the old, and its results keep their names.

    Raises RunError if the function can't stand for one of the steps.
    """
    surgery = Surgery(program)
    for step in reachable_steps(program):
        if step in steps:
            _replace(surgery, step, function)
        for position, argument in enumerate(step.node.arguments):
            if isinstance(argument.value, Subgraph):
                body = _rewritten_body(program, argument.value.graph, steps, function)
                surgery.change(step, position, Subgraph(argument.value.name, body))
    return surgery.finish()


def _replace(surgery: Surgery, step: Step, function: Callable[..., object]) -> None:
    traced = _traced(surgery.program, step, function)
    operands = dict.fromkeys(refs(step.node.operands))
    inputs = {
        own.name: surgery.operand(step, operand)
        for own, operand in zip(refs(traced.inputs), operands, strict=True)
    }
    provenance = {key: step.node.metadata[key] for key in _PROVENANCE if key in step.node.metadata}
    surgery.drop(step)
    surgery.inline(step, traced, inputs, step.defines, lambda _: provenance)


def _rewritten_body(
    program: Program, body: Graph, steps: Sequence[Step], function: Callable[..., object]
) -> Graph:
    """Surgery treats a branch or a loop as one step, so its body is edited as a program."""
    nodes = {id(s.node) for s in steps if any(scope.graph is body for scope in s.scope.lineage())}
    if not nodes:
        return body
    inner = _as_program(program, body)
    return rewritten(inner, [s for s in inner.flow.steps if id(s.node) in nodes], function).graph


def _traced(program: Program, step: Step, function: Callable[..., object]) -> Graph:
    """A graph from the step's operands to its results, with the same symbols for their sizes."""
    exported = as_exported(_alone(program, step), None, copy=False)
    graph = exported.graph
    node = next(own for own in graph.nodes if own.op == "call_function")
    try:
        traced = trace_in_place_of(node, function)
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
    return result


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
