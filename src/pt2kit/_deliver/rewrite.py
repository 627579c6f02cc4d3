"""Replaces operators or module calls with what the user's function computes."""

from collections.abc import Callable, Sequence

from msgspec import Struct, structs

from pt2kit._deliver.replacement import Replacement, TracedFunction
from pt2kit._edit.rebuild import map_operands
from pt2kit._edit.surgery import Surgery, is_in_reach
from pt2kit._errors import InputError
from pt2kit._ir.calls.ambiguity import input_doubt, notify_of_guesses, output_doubt
from pt2kit._ir.calls.boundary import inputs_of, outputs_of, weight_derived
from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.calls.stacks import stack_down_to
from pt2kit._ir.graph import policy
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Node, Operand, Ref
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.addresses import parse_selector
from pt2kit._ir.select.selection import Selectors
from pt2kit._ir.spec import Spec
from pt2kit._runtime.executor.plan import memory_of


class Replaced(Struct):
    """Steps to replace. `operands` are all that the function may take, with values by flow name."""

    address: str
    call: Call
    steps: Sequence[Step]
    operands: dict[str | int, Operand]
    results: tuple[str, ...]
    is_call: bool


def sites_of(program: Program, selectors: Selectors) -> list[Replaced]:
    """In order of execution. Of two that are nested, only the outer counts."""
    sites: list[Replaced] = []
    for text in selection.as_tuple(selectors):
        selector = parse_selector(text)
        if selector.kind in selection.CALL_KINDS:
            sites += [_call_site(program, c) for c in selection.select_calls(program, selector)]
        else:
            steps = (program.flow.values[t.value].step for t in selection.select(program, text))
            sites += [_operator_site(program, step) for step in steps if step]
    taken: set[int] = set()
    outermost = []
    for site in sorted(sites, key=lambda site: (-len(site.steps), not site.is_call)):
        if taken.isdisjoint(indices := {step.index for step in site.steps}):
            if not is_in_reach(site.steps[-1]):
                raise InputError(f"can't rewrite {site.address!r}: it is inside a branch or loop")
            taken |= indices
            outermost.append(site)
    if not outermost:
        raise InputError("the selector picks no operator or module call")
    return sorted(outermost, key=lambda site: site.steps[-1].index)


def _call_site(program: Program, call: Call) -> Replaced:
    doubts = (input_doubt(program, call), output_doubt(program, call))
    given = [v for v in inputs_of(program, call).values if v not in weight_derived(program)]
    # Tensors that differ in shape or dtype can't be swapped unnoticed.
    for doubt, values in zip(doubts, (given, outputs_of(program, call).values), strict=True):
        specs = [str(program.flow.spec(value)) for value in values]
        if doubt and len(set(specs)) < len(specs):
            raise InputError(
                f"can't rewrite {call.address!r}: it takes or returns tensors that are alike, and "
                "the file doesn't settle their order",
                "Rewrite its operators, or export with preserve_module_call_signature.",
            )
    notify_of_guesses("rewriting", [(call.address, next(filter(None, doubts), None))])
    operands: dict[str | int, Operand] = {
        place: Ref(value, program.flow.values[value].ref.kind) for place, value in enumerate(given)
    }
    return Replaced(
        call.address, call, call.steps, operands, outputs_of(program, call).values, True
    )


def _operator_site(program: Program, step: Step) -> Replaced:
    def by_flow_name(leaf: Operand) -> Operand:
        return Ref(step.scope.names[leaf.name], leaf.kind) if type(leaf) is Ref else leaf

    operands: dict[str | int, Operand] = {
        argument.name if argument.positional is False else place: argument.value
        for place, argument in enumerate(map_operands(step.node, by_flow_name).arguments)
    }
    owner = program.calls.owners[step.index]
    return Replaced(f"%{step.name}", owner, [step], operands, step.defines, False)


def rewritten(
    program: Program, sites: Sequence[Replaced], function: Callable[..., object]
) -> Program:
    """Its specs are still to be inferred."""
    surgery, replacement = Surgery(program), Replacement(program, function)
    dropped = [step for site in sites for step in _droppable(program, site)]
    for step in dropped:
        surgery.drop(step)
    # A module's weights go with it, so that its replacement's can have their names.
    _forget_weights(
        surgery,
        {step.index for site in sites if site.is_call for step in site.steps}
        & {step.index for step in dropped},
    )
    _untie_weights(surgery, sites)
    weights: dict[tuple[str, str], Ref] = {}
    for site in sites:
        traced = replacement.traced(
            site.address, site.operands, site.results, site.steps[0].index - 1
        )
        results = _inlined(surgery, site, traced, weights)
        _hand_over(surgery, site, results)
    return surgery.finish()


def _droppable(program: Program, site: Replaced) -> list[Step]:
    """All but the steps that read a size for others, which export leaves where it is first used."""
    flow, own = program.flow, {step.index for step in site.steps}
    staying: set[int] = set()
    for step in reversed(site.steps):
        for name in set(step.defines).difference(site.results):
            readers = {user.index for user in flow.users[name]}
            if name in flow.outputs or not readers <= own - staying:
                is_size = step.node.target in policy.SCALAR_FUNCTIONS or step.node.op == "sym_size"
                if not is_size and name not in weight_derived(program):
                    raise InputError(
                        f"can't rewrite {site.address!r}: %{name} is made inside it, and is read "
                        "outside though it isn't returned",
                        "Rewrite the module around both, or single operators.",
                    )
                staying.add(step.index)
    return [step for step in site.steps if step.index not in staying]


def _forget_weights(surgery: Surgery, dropped: set[int]) -> None:
    program, flow = surgery.program, surgery.program.flow
    written = {binding.target for binding in program.output_bindings}
    for value, name in program.weight_inputs.items():
        users = flow.users[flow.root.names[value]]
        is_result = name in written or flow.root.names[value] in flow.outputs
        if users and not is_result and all(user.index in dropped for user in users):
            surgery.forget_weight(name)


def _untie_weights(surgery: Surgery, sites: Sequence[Replaced]) -> None:
    """A replaced module gives up its name for a tied weight, which lives on under its other."""
    program = surgery.program
    replaced = {site.call for site in sites if site.is_call}
    paths = tuple(
        f"{call.path}."
        for call in replaced
        if replaced.issuperset(program.calls.by_path[call.path])
    )
    names = program.flow.root.names
    inputs = {ref: name for ref, name in program.weight_inputs.items() if surgery.has_weight(name)}
    heirs = {names[ref]: ref for ref, name in inputs.items() if not name.startswith(paths)}
    for ref, name in inputs.items():
        if name.startswith(paths) and names[ref] in heirs:
            surgery.redirect(names[ref], Ref(heirs[names[ref]]))
            surgery.forget_weight(name)


def _inlined(
    surgery: Surgery, site: Replaced, traced: TracedFunction, weights: dict[tuple[str, str], Ref]
) -> list[Operand]:
    """Put the traced nodes in the place of the site's last step, and give their results."""
    inner, last = traced.program, site.steps[-1]
    names: dict[str, Operand] = {
        own.name: surgery.read(value)
        for own, value in zip(inner.user_inputs.values(), traced.values, strict=True)
        if type(own) is Ref
    }
    prefix = ".".join(filter(None, (site.call.path, "" if site.is_call else "replacement")))
    for value, name in inner.weight_inputs.items():
        if (prefix, name) not in weights:
            own = f"{prefix}.{name.removeprefix('function.')}"
            weights[prefix, name] = surgery.add_weight(own, inner.weights[name])
        names[value] = weights[prefix, name]
    values = surgery.program.flow.values
    made = [
        name if values[name].step in site.steps and values[name].ref.kind == "tensor" else None
        for name in site.results
    ]
    stacks = (step.node.metadata.get("nn_module_stack", "") for step in site.steps)
    stack = stack_down_to(max(stacks, key=len), site.call.depth)

    def metadata(node: Node) -> dict[str, str]:
        """The site's module, and the line of the user's function."""
        own = {
            key: node.metadata[key] for key in ("stack_trace", "torch_fn") if key in node.metadata
        }
        return {"nn_module_stack": stack, **own} if stack else own

    # The function was traced with sizes of its own, so its specs don't hold here.
    return surgery.inline(last, structs.replace(inner.graph, specs={}), names, made, metadata)


def _hand_over(surgery: Surgery, site: Replaced, results: list[Operand]) -> None:
    program, flow = surgery.program, surgery.program.flow
    own = {step.index for step in site.steps}
    for value in site.results[len(results) :]:
        if value in flow.outputs or any(user.index not in own for user in flow.users[value]):
            specs = ", ".join(str(flow.spec(name)) for name in site.results)
            raise InputError(
                f"the replacement for {site.address!r} returns {len(results)} values, but the "
                f"program reads more",
                f"Return a tuple of {specs}.",
            )
    memory = memory_of(program)
    written = {name for index in own for name in memory.writes.get(index, ())}
    for value, result in zip(site.results, results, strict=False):
        if type(result) is not Ref or result.kind != flow.values[value].ref.kind:
            raise InputError(f"the replacement for {site.address!r} must return {flow.spec(value)}")
        # A write in place must still reach those who hold the tensor under another name.
        target = next((name for name in written if memory.group(name) == memory.group(value)), None)
        if target and target not in site.results and _is_seen_later(program, target, site):
            arguments = {"self": surgery.read(target), "src": result}
            copy = surgery.fresh("copy_", Spec())
            result = surgery.call_before(site.steps[-1], "aten.copy_.default", arguments, copy)
        if flow.values[value].step in site.steps:
            surgery.redirect(value, result)
        elif result != surgery.read(value):
            raise InputError(
                f"can't rewrite {site.address!r}: it returns a tensor that it was given, and the "
                "file doesn't say which later reads are of its result"
            )


def _is_seen_later(program: Program, target: str, site: Replaced) -> bool:
    """Whether the target was there before the site, and is state or is read after it."""
    flow, memory = program.flow, memory_of(program)
    if flow.values[target].step in site.steps:
        return False
    first, last = site.steps[0].index, site.steps[-1].index
    for name, value in flow.values.items():
        if memory.group(name) != memory.group(target):
            continue
        if value.step is None:  # An input or a weight, which outlasts the run.
            return True
        is_read_later = name in flow.outputs or any(u.index > last for u in flow.users[name])
        if value.step.index < first and is_read_later:
            return True
    return False
