"""One export of a model, with a set of fixes in place for as long as it takes."""

import operator
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from msgspec import Struct
from torch.export import Dim, ShapesCollection

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.case import Case
from pt2kit._export.repair import source
from pt2kit._export.repair.plain_containers import plain
from pt2kit._export.repair.rewrites import FixPlan
from pt2kit._export.repair.state import KeptState
from pt2kit._export.repair.tracer import Assumption, RepairingTracer
from pt2kit._runtime.bridge.frames import Place
from pt2kit._torch import live_graph, tracing
from pt2kit._torch.containers import declared_sizes, flatten, unflatten
from pt2kit._torch.tracing import SYMBOLIC


class Attempt(Struct):
    """`exported` is the program, or else the exception that the export ended in."""

    plan: FixPlan
    exported: Any
    assumptions: list[Assumption] = []
    swaps: list[tuple[Place, str]] = []
    kept: list[KeptState] = []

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
        args, kwargs, shapes = _inputs(case, may_narrow=may_narrow)
        tracer = RepairingTracer(case, kept, plan, undo)
        with tracer.following(), live_graph.dividing_symbols():
            exported = subject.export_as_is(args, kwargs, shapes)
    return Attempt(plan, exported, tracer.assumptions, list(tracer.swaps), kept)


def _kept_state(case: Case, faults: list[Fault]) -> list[KeptState]:
    """All that `forward` changes on each module whose state was found to matter."""
    names = {fault.details["name"] for fault in faults if fault.cause == "state"}
    owners = {change.cell.owner for change in case.eager.changes if change.name in names}
    return [
        KeptState(change, case.subject.model)
        for change in case.eager.changes
        if change.cell.owner in owners and KeptState.can_hold(change, case.subject.model)
    ]


def _inputs(case: Case, *, may_narrow: bool) -> tuple[Any, Any, Any]:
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


def _nodes(exported: torch.export.ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in exported.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from list(module.graph.nodes)


def escape_names(exported: torch.export.ExportedProgram, names: set[str]) -> None:
    """Respell these names of submodules in each node's module stack. Weights keep theirs."""

    def escaped(text: str) -> str:
        for name in names:
            text = text.replace(name, re.sub(r"\W", "_", name))
        return text

    for node in _nodes(exported):
        if stack := node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = {
                escaped(key): (escaped(path), kind) for key, (path, kind) in stack.items()
            }


def give_blocks_results(exported: torch.export.ExportedProgram) -> None:
    """Make each no_grad or autocast block that returns nothing return a zero.

    Such a block can't just go, since it may write to a buffer.
    """
    for node in _nodes(exported):
        is_block = getattr(node.target, "__name__", "").startswith("wrap_with_")
        if not is_block or node.users or node.meta.get("val"):
            continue
        owner: Any = node.graph.owning_module
        body = getattr(
            owner, next(str(n.target) for n in node.all_input_nodes if n.op == "get_attr")
        )
        output = body.graph.output_node()
        with body.graph.inserting_before(output):
            zero = body.graph.call_function(torch.ops.aten.zeros.default, ([],))
        values: list[Any] = [each.meta.get("val") for each in _nodes(exported)]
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
    for node in _nodes(exported):
        is_read = node.target is torch.ops.aten.item.default and not node.users
        if is_read and not isinstance(node.meta.get("val"), SYMBOLIC):
            owner: Any = node.graph.owning_module
            node.graph.erase_node(node)
            owner.recompile()
