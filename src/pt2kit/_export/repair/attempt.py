"""One export of a model, with a set of fixes in place for as long as it takes."""

import inspect
import math
import operator
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from msgspec import Struct
from torch.export import Dim, ShapesCollection

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.case import Case
from pt2kit._export.check.guards import Cut
from pt2kit._export.repair import source
from pt2kit._export.repair.plain_containers import plain
from pt2kit._export.repair.rewrites import AskingSite, FixPlan
from pt2kit._export.repair.state import KeptState
from pt2kit._export.repair.tracer import Assumption, RepairingTracer
from pt2kit._ir.sizes.expressions import SOURCE_LINE
from pt2kit._runtime.bridge.frames import Place
from pt2kit._torch import live_graph, subgraphs, tracing
from pt2kit._torch.containers import Args, Kwargs, declared_sizes, flatten, unflatten
from pt2kit._torch.subgraphs import all_nodes
from pt2kit._torch.tracing import SYMBOLIC


class Attempt(Struct):
    """`exported` is the program, or else the exception that the export ended in."""

    plan: FixPlan
    exported: Any
    assumptions: list[Assumption] = []
    swaps: list[tuple[Place, str]] = []
    kept: list[KeptState] = []
    refusals: dict[str, str] = {}  # what to say when a test of each symbol fails
    stuck: AskingSite | None = None  # where a branch or a loop of the graph needed a value
    waived: list[Cut] = []  # the guards that `allows_one` left out

    @property
    def failed(self) -> bool:
        return isinstance(self.exported, Exception)


def attempt(case: Case, faults: list[Fault], plan: FixPlan) -> Attempt:
    """Export with the sizes as declared. If torch objects to them, let it narrow them."""
    result = _export(case, faults, plan, may_narrow=False)
    if result.failed and tracing.is_about_sizes(result.exported):
        result = _export(case, faults, plan, may_narrow=True)
    if not result.failed:
        names = {fault.details["name"] for fault in faults if fault.cause == "module-name"}
        escape_names(result.exported, names)
        drop_constant_reads(result.exported)
        give_blocks_results(result.exported)
        expand_sums(result.exported)
        expand_roundings(result.exported)
        reword_assertions(result.exported, result.refusals)
    return result


def _export(case: Case, faults: list[Fault], plan: FixPlan, *, may_narrow: bool) -> Attempt:
    subject = case.subject
    subject.reset()
    with ExitStack() as undo:
        undo.callback(subject.reset)
        try:
            undo.enter_context(source.in_use(plan.rewrites))
        except (SyntaxError, ValueError, StopIteration) as error:  # The rewrite doesn't fit here.
            return Attempt(plan, error)
        kept = _kept_state(case, faults)
        for each in kept:
            each.install()
        if any(fault.cause == "wrapped-forward" for fault in faults):
            subject.model.forward = _as_function(subject.model.forward)
        args, kwargs, shapes = _inputs(case, may_narrow=may_narrow)
        tracer = RepairingTracer(case, kept, plan, undo, {fault.cause for fault in faults})
        undo.enter_context(live_graph.dividing_symbols())
        undo.enter_context(subgraphs.counts_from_zero())
        undo.enter_context(subgraphs.without_layout_guards())
        with tracer.following():
            exported = subject.export_as_is(args, kwargs, shapes)
    return Attempt(
        plan=plan,
        exported=exported,
        assumptions=tracer.assumptions,
        swaps=list(tracer.swaps),
        kept=kept,
        refusals=tracer.refusals,
        stuck=tracer.stuck,
        waived=tracer.waived,
    )


def _as_function(forward: Callable[..., object]) -> Callable[..., object]:
    """Export reads the code and the signature of `forward`, and a partial has neither right."""

    def function(*args: object, **kwargs: object) -> object:
        return forward(*args, **kwargs)

    vars(function)["__signature__"] = inspect.signature(forward, follow_wrapped=False)
    return function


def _kept_state(case: Case, faults: list[Fault]) -> list[KeptState]:
    """All that `forward` changes on each module whose state was found to matter."""
    names = {fault.details["name"] for fault in faults if fault.cause == "state"}
    owners = {change.cell.owner for change in case.eager.changes if change.name in names}
    return [
        KeptState(change, case.subject.model)
        for change in case.eager.changes
        if change.cell.owner in owners and KeptState.can_hold(change, case.subject.model)
    ]


def _inputs(case: Case, *, may_narrow: bool) -> tuple[Args, Kwargs, object]:
    """The example in plain containers with no tensor in it twice, and its dynamic sizes."""
    model = case.subject.model
    leaves, structure = flatten(case.eager.inputs.copied())
    leaves = [_own_copy(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    given = unflatten(leaves, structure)
    args, kwargs = plain(given)
    if not case.shapes or (flatten((args, kwargs))[1] == structure and not may_narrow):
        return args, kwargs, case.shapes
    shapes = ShapesCollection()
    for tensor, entry in declared_sizes(model, given[0], given[1], case.shapes):
        axes = entry if isinstance(entry, dict) else dict(enumerate(entry or ()))
        shapes[tensor] = {axis: _open(dim) if may_narrow else dim for axis, dim in axes.items()}
    return args, kwargs, shapes.dynamic_shapes(model, args, kwargs)


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A slice may keep a stride that no size explains, and stock torch can't load its symbol."""
    is_plain = tensor.layout is torch.strided and tensor.is_contiguous()
    return tensor.clone(memory_format=torch.contiguous_format) if is_plain else tensor.clone()


def _open(dim: Any) -> object:
    """The same range, which torch may narrow as the model needs."""
    if dim is None or isinstance(dim, int) or dim == Dim.STATIC:
        return dim
    return Dim.AUTO(min=dim.min, max=dim.max if isinstance(dim.max, int) else None)


def escape_names(exported: torch.export.ExportedProgram, names: set[str]) -> None:
    """Respell these names of submodules in each node's module stack. Weights keep theirs."""

    def escaped(text: str) -> str:
        for name in names:
            text = text.replace(name, re.sub(r"\W", "_", name))
        return text

    for node in all_nodes(exported):
        if stack := node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = {
                escaped(key): (escaped(path), kind) for key, (path, kind) in stack.items()
            }


def give_blocks_results(exported: torch.export.ExportedProgram) -> None:
    """Make each no_grad or autocast block that returns nothing return a zero.

    Such a block can't just go, since it may write to a buffer.
    """
    for node in filter(subgraphs.is_idle_block, all_nodes(exported)):
        owner: Any = node.graph.owning_module
        body = getattr(
            owner, next(str(n.target) for n in node.all_input_nodes if n.op == "get_attr")
        )
        output = body.graph.output_node()
        with body.graph.inserting_before(output):
            zero = body.graph.call_function(torch.ops.aten.zeros.default, ([],))
        values: list[Any] = [each.meta.get("val") for each in all_nodes(exported)]
        with next(value.fake_mode for value in values if hasattr(value, "fake_mode")):
            value = torch.zeros(())
        output.args = ((zero,),)
        with node.graph.inserting_after(node):
            result = node.graph.call_function(operator.getitem, (node, 0))
        zero.name = result.name = f"{node.name}_result"
        zero.meta, result.meta = node.meta | {"val": value}, node.meta | {"val": value}
        node.meta["val"] = (value,)
        body.recompile()
        owner.recompile()


def drop_constant_reads(exported: torch.export.ExportedProgram) -> None:
    """Remove each `.item()` of a literal. Tracing used its value, and left a node with none."""
    for node in all_nodes(exported):
        is_read = node.target is torch.ops.aten.item.default and not node.users
        if is_read and not isinstance(node.meta.get("val"), SYMBOLIC):
            owner: Any = node.graph.owning_module
            node.graph.erase_node(node)
            owner.recompile()


def expand_sums(exported: torch.export.ExportedProgram) -> None:
    """Torch writes a sum of three sizes with an operator that it can't save."""
    for node in all_nodes(exported):
        if node.target is not torch.sym_sum:
            continue
        terms: Any = node.args[0]
        total, *rest = sorted(terms, key=lambda term: not isinstance(term, torch.fx.Node))
        with node.graph.inserting_before(node):
            for term in rest:
                value = total.meta["val"] + (term if isinstance(term, int) else term.meta["val"])
                total = node.graph.call_function(operator.add, (total, term))
                total.meta = node.meta | {"val": value}
        _replace(node, total)


def expand_roundings(exported: torch.export.ExportedProgram) -> None:
    """Nor can it save `math.floor` or `math.ceil`, which are `x // 1` and `-(-x // 1)`."""
    floor: list[tuple[Any, ...]] = [(operator.floordiv, 1.0), (math.trunc,)]
    steps: dict[object, list[tuple[Any, ...]]] = {
        math.floor: floor,
        math.ceil: [(operator.neg,), *floor, (operator.neg,)],
    }
    for node in all_nodes(exported):
        if node.op != "call_function" or node.target not in steps:
            continue
        last: Any = node.args[0]
        with node.graph.inserting_before(node):
            for function, *rest in steps[node.target]:
                value = function(last.meta["val"], *rest)
                last = node.graph.call_function(function, (last, *rest))
                last.meta = node.meta | {"val": value}
        last.meta = node.meta
        _replace(node, last)


def _replace(node: torch.fx.Node, new: torch.fx.Node) -> None:
    node.replace_all_uses_with(new)
    owner: Any = node.graph.owning_module
    node.graph.erase_node(node)
    owner.recompile()


def reword_assertions(exported: torch.export.ExportedProgram, refusals: dict[str, str]) -> None:
    """Put the model's own line and terms before a message such as "u0 <= 4 on node 'le_1'"."""
    changed: set[Any] = set()
    for node in all_nodes(exported):
        if node.target is torch.ops.aten._assert_scalar.default:
            message = str(node.args[1])
            test = message.partition("for expression ")[2].partition(" on node")[0]
            symbols = re.findall(r"\bz?uf?\d+\b", test)
            if own := dict.fromkeys(refusals[name] for name in symbols if name in refusals):
                node.update_arg(1, f"{'. '.join(own)} [{test}]")
                changed.add(node.graph.owning_module)
    for owner in changed:
        owner.recompile()


def cite_lines(exported: torch.export.ExportedProgram, guards: list[Assumption]) -> None:
    """The same for the guards on sizes. Later ones go first, as they narrowed the ranges last."""
    for each in reversed(guards):
        name = re.sub(r"[^\w.-]", "_", os.path.basename(each.site.file), flags=re.ASCII)
        line = f"{name}:{each.site.line}"
        if each.cut and each.size_guard and SOURCE_LINE.fullmatch(line):
            size = each.cut.size
            low = size.axes[0].length(max(size.low, 2))
            high = size.axes[0].length(size.high) if size.is_bounded else None
            tracing.cite(exported, each.size_guard, line, low, high)
