"""Notes what each module call takes and returns while torch exports a model."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from msgspec import structs
from torch.fx.experimental.proxy_tensor import PythonKeyTracer

from pt2kit._ir.calls.call_records import CallRecord, Nesting, RecordedSide, with_records
from pt2kit._ir.graph.flow import Scope
from pt2kit._ir.program import Program
from pt2kit._runtime.bridge.from_exported import from_exported
from pt2kit._torch import live_graph, tracing
from pt2kit._torch.containers import Args, Kwargs, flatten, unflatten
from pt2kit._torch.pytree import keyed_children

Keys = tuple[Any, ...]
InEager = Callable[[tuple[str, int], str, int], Any]
# Export renames nodes and moves them into blocks, but a node keeps its metadata.
_TAG = "pt2kit_value"
_RECORDS: WeakKeyDictionary[Any, list[CallRecord]] = WeakKeyDictionary()


def recorded_export(
    model: torch.nn.Module, export: Callable[[], object], in_eager: InEager = lambda *_: None
) -> Any:
    """What `export()` returns. If that is a program, `recorded_program` then knows its calls.

    `in_eager(call, side, count)` gives a call's "inputs" or "output" in eager mode, if they had
    another number of tensors than `count`, and else None.
    """
    calls: list[CallRecord] = []
    modules = dict(model.named_modules(remove_duplicate=False))
    paths: dict[int, list[str]] = defaultdict(list)
    for path, module in modules.items():
        paths[id(module)].append(path)

    def around(
        original: Callable[..., object], module: torch.nn.Module, args: Args, kwargs: Kwargs
    ) -> object:
        tracer = live_graph.tracer()
        call = live_graph.running_call(tracer, module) if tracer else None
        before = tracing.last_node()  # A branch that is traced apart may begin with none.
        if call is None or before is None:
            return original(module, *args, **kwargs)
        inputs = _side((args, kwargs), tracer, partial(in_eager, call, "inputs"))
        output = original(module, *args, **kwargs)
        output = _with_own_nodes(output, (*args, *kwargs.values()), before, tracer)
        path, number = call
        outputs = _side(output, tracer, partial(in_eager, call, "output"))
        aliases = tuple(other for other in paths[id(modules.get(path))] if other != path)
        calls.append(
            CallRecord(path=path, number=number, inputs=inputs, outputs=outputs, aliases=aliases)
        )
        return output

    with tracing.around_module_calls(around):
        exported = export()
    if isinstance(exported, torch.export.ExportedProgram):
        _RECORDS[exported] = calls
    return exported


def _with_own_nodes(
    output: object, given: tuple[object, ...], before: torch.fx.Node, tracer: PythonKeyTracer
) -> object:
    """Give a node to each result that the call didn't make, or that it returns twice.

    Only then is there a value to capture or patch that is this result and nothing else.
    """
    containers = {id(value) for value in given if isinstance(value, list | dict)}
    leaves, structure = flatten(output, lambda value: id(value) in containers)
    seen, is_changed = set(), False
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
            node = live_graph.node_of(leaf, tracer)
            if node is not None and (node in seen or not node > before):
                leaves[index], is_changed = live_graph.alias(leaf), True
            seen.add(node)
    return unflatten(leaves, structure) if is_changed else output


def _side(
    value: object, tracer: PythonKeyTracer, in_eager: Callable[[int], object]
) -> RecordedSide:
    """The tensors in the order of the eager run, and then any that only the trace has.

    A library may make a mask while it is traced, where it passes None in eager mode.
    """
    tensors = dict(_tensors(value))
    eager = in_eager(len(tensors))
    places = list(tensors if eager is None else dict(_tensors(eager)) | tensors)

    def tag(place: Keys) -> str:
        node = live_graph.node_of(tensors[place], tracer) if place in tensors else None
        return node.meta.setdefault(_TAG, node.name) if node else ""

    def form_of(item: Any, keys: Keys) -> Nesting:
        if isinstance(item, torch.Tensor):
            return Nesting(value=places.index(keys))
        if item is None or (type(item) in (bool, int, float) and math.isfinite(item)):
            return Nesting("constant", value=item)
        children = keyed_children(item)
        if children is None:
            return Nesting("other")
        items = tuple(form_of(child, (*keys, key)) for key, child in children)
        if isinstance(item, tuple | list):
            return Nesting("list" if isinstance(item, list) else "tuple", items)
        return Nesting("dict", items, tuple(str(key) for key, _ in children))

    return RecordedSide(tuple(map(tag, places)), form_of(value, ()))


def _tensors(value: object, keys: Keys = ()) -> Iterator[tuple[Keys, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield keys, value
    for key, child in keyed_children(value) or ():
        yield from _tensors(child, (*keys, key))


def recorded_program(exported: torch.export.ExportedProgram) -> Program:
    """The exported program as ours, with the record of its calls if `recorded_export` made it."""
    program = from_exported(exported)
    if not _RECORDS.get(exported):
        return program
    values = dict(_tagged(exported.graph_module, program.flow.root))
    reads: dict[tuple[str, int], set[str]] = {
        (call.path, call.frame.number): {name for step in call.steps for name in step.reads}
        for call in program.calls.all
    }

    def named(side: RecordedSide) -> RecordedSide:
        return structs.replace(side, values=tuple(values.get(tag, "") for tag in side.values))

    records = []
    for call in _RECORDS[exported]:
        inputs, read = named(call.inputs), reads.get((call.path, call.number), set())
        unread = tuple(place for place, value in enumerate(inputs.values) if value not in read)
        inputs = structs.replace(inputs, unread=unread)
        records.append(structs.replace(call, inputs=inputs, outputs=named(call.outputs)))
    return with_records(program, records)


def _tagged(module: torch.fx.GraphModule, scope: Scope) -> Iterator[tuple[str, str]]:
    """Each tag with the flow's name for its value, in this graph and in its blocks."""
    for node in module.graph.nodes:
        if _TAG in node.meta and node.name in scope.names:
            yield node.meta[_TAG], scope.names[node.name]
    for step in scope.steps:
        if step.control and step.control.kind == "block":
            yield from _tagged(getattr(module, step.node.subgraphs[0].name), step.bodies[0])
