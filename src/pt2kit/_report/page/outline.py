"""A program, or a model's bare list of modules, as a tree of items."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cache
from itertools import groupby, takewhile
from pathlib import PureWindowsPath
from typing import TypeVar

from pt2kit._ir.calls.boundary import inputs_of, outputs_of
from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.graph.flow import Scope, Step
from pt2kit._ir.graph.nodes import Operand, innermost_frame, refs
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import Address, canonical, escape, value_address
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.spec import Spec, shape_text
from pt2kit._ir.weights import RESULT_ROLES, Role, bytes_in_use
from pt2kit._report.analysis.flops import step_flops
from pt2kit._report.analysis.nodes import call_text, operand_text
from pt2kit._report.analysis.summary import prefixes
from pt2kit._report.page.document import Item, Page, SourceText, SpecText, WeightEntry, add_figure
from pt2kit._report.text.terminal import size

T = TypeVar("T")
_FRAME_START = 'File "'
_SUFFIX = re.compile(r"(?<!\\)#[^#]*$")
_CALL_NUMBER = re.compile(r"(?<!\\)@\d+$")


class Outline:
    """A page in the making, whose items can be found by address."""

    def __init__(self, title: str, class_name: str) -> None:
        self.root = Item("module", "", class_name or title)
        self.page = Page(title, self.root)
        self.items = {"": self.root}
        self.parameter_counts: dict[int, int] = {}  # by the first weight of each tie
        self.ties: dict[int, int] = {}  # each weight, to the first that is tied to it

    def add(self, parent: Item, item: Item) -> Item:
        address, copies = item.key, 1
        while item.key in self.items:  # The branches of a `cond` can call the same module.
            copies += 1
            item.key = f"{address}~{copies}"
        self.items[item.key] = item
        parent.children.append(item)
        return item

    def add_module(self, path: str, class_name: str) -> Item:
        """A module of which only the path is known."""
        holder = self.holder(path)
        label = _label(escape(path), holder.key)
        return self.add(holder, Item("module", escape(path), label, class_name))

    def find(self, address: str) -> Item | None:
        """The item that makes or holds the tensor at an address."""
        whole = _SUFFIX.sub("", canonical(address))
        return self.items.get(whole) or self.items.get(_CALL_NUMBER.sub("", whole))

    def holder(self, path: str) -> Item:
        """The innermost module around a module or a weight."""
        found = (self.items.get(escape(prefix)) for prefix in prefixes(path)[1:])
        return next(filter(None, found), self.root)


def modules_outline(classes: Mapping[str, str]) -> Outline:
    """For a model that has no program: each module's class name by path."""
    outline = Outline(classes.get("") or "model", "")
    for path in classes:
        for outer in (*reversed(prefixes(path)), path):
            if outer in classes and escape(outer) not in outline.items:
                outline.add_module(outer, classes[outer])
    return outline


def source_of(file: str, line: int, code: str) -> SourceText:
    """A page gets passed around, so it leaves out the folders of its author's machine."""
    return SourceText(f"{PureWindowsPath(file).name}:{line}", code)


class ProgramOutline(Outline):
    """Calls hold their nodes, and a branch or loop holds its subgraphs."""

    def __init__(self, program: Program) -> None:
        title = PureWindowsPath(program.origin.path).name or program.name
        super().__init__(title, program.calls.root.short_class)
        self.program, self._flow = program, program.flow
        self._sizes = Constraints.of(program).example_sizes()
        self._places: dict[Call | Scope | Step, Item] = {program.calls.root: self.root}
        self._spec = cache(self._new_spec)
        self._source = cache(self._new_source)
        self._values: dict[str, int] = {}
        self._weights = {name: index for index, name in enumerate(program.weights)}
        self._add_graph()
        self._add_weights()
        for name, same in self._flow.synonyms.items():
            self.items.setdefault(
                value_address(name), self.items.get(value_address(same), self.root)
            )
        self.page.facts = [
            ("nodes", f"{len(self._flow.steps):,}"),
            ("weights", size(bytes_in_use(program.weights.values()))),
        ]
        if program.origin.torch_version:
            self.page.facts.append(("torch", program.origin.torch_version))
        self.page.facts += [(f"{name} at export", str(n)) for name, n in self._sizes.items()]

    def _add_graph(self) -> None:
        program, flow = self.program, self._flow
        for name, operand in program.user_inputs.items():
            port = self.add(self.root, Item("input", str(Address("input", name)), name))
            self._makes(port, self._names(operand))
            self.root.reads += port.makes
        for step, flops in zip(flow.steps, step_flops(flow, self._sizes), strict=True):
            # A block only switches a mode, so its nodes are drawn among their neighbours.
            if not step.control or step.control.kind != "block":
                self._node(step).metrics.update({"flops": flops} if flops else {})
        for output, operand in zip(program.signature.outputs, program.graph.outputs, strict=True):
            is_result = output.role in RESULT_ROLES
            key = (
                str(Address("output", output.name)) if is_result else f"{output.role}:{output.name}"
            )
            role = "" if is_result else output.role.replace("_", " ")
            label = key if output.name.isdecimal() else output.name
            port = self.add(self.root, Item("output", key, label, role))
            port.reads = self._indices(self._names(operand))
            self.root.makes += port.reads * is_result

    def _add_weights(self) -> None:
        first: dict[Hashable, str] = {}
        for index, (name, weight) in enumerate(self.program.weights.items()):
            twin = first.setdefault(weight.identity, name)
            address, spec = str(Address("weight", name)), self._spec(weight.spec)
            self.page.weights.append(WeightEntry(address, weight.role, spec, twin * (twin != name)))
            self.ties[index] = self._weights[twin]
            if weight.role is Role.PARAMETER:
                self.parameter_counts[self.ties[index]] = weight.spec.numel or 0
            holder = self.items[address] = self.holder(name)
            holder.weights.append(index)
        for value, name in self.program.weight_inputs.items():
            self.items.setdefault(value_address(value), self.holder(name))

    def _container(self, call: Call, scope: Scope) -> Item:
        """Where the nodes go that a call makes in a scope."""
        while scope.kind == "block" and scope.parent:
            scope = scope.parent
        if scope.step and call in self.program.calls.owners[scope.step.index].lineage():
            return self._subgraph(scope, scope.step)
        if call not in self._places:
            assert call.parent
            label = _label(call.path, call.parent.path)
            if call.index:
                label += f"@{call.index}"
            item = Item("module", call.address, label, call.short_class)
            self._places[call] = self.add(self._container(call.parent, scope), item)
            returned = outputs_of(self.program, call).values
            item.reads = self._indices(inputs_of(self.program, call).values)
            item.makes = self._indices(returned)
            item.source = self._source(_calling_trace(call))
            self._measure(item, returned[:1])
        return self._places[call]

    def _subgraph(self, scope: Scope, step: Step) -> Item:
        if scope not in self._places:
            item = Item("subgraph", value_address(scope.prefix), scope.prefix.split("/")[-2])
            self._places[scope] = self.add(self._node(step), item)
            for ref in refs(scope.graph.inputs):
                if (name := scope.prefix + ref.name) in self._flow.values:
                    self._makes(
                        self.add(item, Item("input", value_address(name), ref.name)), (name,)
                    )
        return self._places[scope]

    def _node(self, step: Step) -> Item:
        if step in self._places:
            return self._places[step]
        node, weights = step.node, self.program.weight_inputs
        parent = self._container(self.program.calls.owners[step.index], step.scope)
        item = Item("node", value_address(step.name or str(step.index)), node.op, node.target)
        self._places[step] = self.add(parent, item)

        def name_of(name: str) -> str:
            value = step.scope.names[name]
            return weights.get(value) or f"%{value}"

        item.arguments = [(arg.name, operand_text(arg.value, name_of)) for arg in node.arguments]
        blocks = (scope.node for scope in step.scope.lineage() if scope.kind == "block")
        item.arguments += [("(inside)", call_text(block)) for block in blocks if block]
        item.reads = self._indices(step.reads)
        item.weights = [self._weights[weights[name]] for name in step.reads if name in weights]
        item.source = self._source(node.metadata.get("stack_trace", ""))
        self._makes(item, step.defines)
        return item

    def _makes(self, item: Item, names: tuple[str, ...]) -> None:
        item.makes = self._indices(names)
        self._measure(item, names)
        for name in names:
            self.items.setdefault(value_address(name), item)

    def _measure(self, item: Item, names: tuple[str, ...]) -> None:
        if nbytes := sum(self._flow.spec(name).at(self._sizes).nbytes for name in names):
            item.metrics["size"] = nbytes

    def _names(self, operand: Operand) -> tuple[str, ...]:
        return self._flow.root.resolve([operand])

    def _indices(self, names: tuple[str, ...]) -> list[int]:
        """Where these values are in the page's table. Weights have a table of their own."""
        own = [name for name in dict.fromkeys(names) if name not in self.program.weight_inputs]
        for name in own:
            if name not in self._values:
                entry = (value_address(name), self._spec(self._flow.spec(name)))
                self._values[name] = _appended(self.page.values, entry)
        return [self._values[name] for name in own]

    def _new_spec(self, spec: Spec) -> int:
        if spec.kind != "tensor":
            return _appended(self.page.specs, SpecText(str(spec)))
        order = spec.memory_format or f"stride {shape_text(spec.stride)}"
        layout = f"{spec.device}, {order if spec.layout == 'strided' else spec.layout}"
        shape = "\N{MULTIPLICATION SIGN}".join(map(str, spec.shape)) or "scalar"
        return _appended(self.page.specs, SpecText(str(spec), shape, layout))

    def _new_source(self, stack_trace: str) -> int | None:
        if frame := innermost_frame(stack_trace):
            return _appended(self.page.sources, source_of(frame.file, frame.line, frame.code))
        return None


def _label(path: str, parent: str) -> str:
    """A module's name in its parent. A bare number says too little, so it keeps its list's name."""
    own = path.removeprefix(parent + ".")
    return ".".join(path.split(".")[-2:]) if own.isdecimal() else own


def _calling_trace(call: Call) -> str:
    """The frames that a call's first and last nodes share, which end where it was called."""
    first, last = (call.steps[end].node.metadata.get("stack_trace", "") for end in (0, -1))
    pairs = zip(first.split(_FRAME_START), last.split(_FRAME_START), strict=False)
    return _FRAME_START.join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _appended(table: list[T], entry: T) -> int:
    table.append(entry)
    return len(table) - 1


# Laying out one box's children takes more than linear time, and has to feel instant.
MOST_CHILDREN = 48
_MOST_AMONG_MODULES = 3
_SUMMED = ("flops", "time")
_FOUND_INSIDE = ("own", "change")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})", re.DOTALL)


def fold(outline: Outline) -> None:
    """Fold the whole tree, and give each box the figures of what it holds."""
    _gather(outline.root)
    _total(outline.root, outline)


def _gather(item: Item) -> int:
    """Returns a number that is equal for items that are alike inside and out."""
    forms = {child: _gather(child) for child in item.children}
    # Sizes are computed once, in whichever block first needs them, so only tensors count.
    inside = [
        form for child, form in forms.items() if child.children or child.metrics or child.mark
    ]
    if len(forms) > 1:
        item.children = _bounded(_with_runs(_with_folds(item.children, forms)))
    figures = (item.metrics.get("size"), item.metrics.get("flops"))
    return hash((item.type, item.mark, figures, *inside))


def _with_folds(siblings: list[Item], forms: dict[Item, int]) -> list[Item]:
    streaks: list[list[Item]] = []
    for item in siblings:
        if streaks and forms[last := streaks[-1][-1]] == forms[item] and _follows(last, item):
            streaks[-1].append(item)
        else:
            streaks.append([item])
    return [streak[0] if len(streak) == 1 else _fold(streak) for streak in streaks]


def _follows(last: Item, item: Item) -> bool:
    # Without a graph, nothing tells whether two leaves such as `fc1` and `fc2` are alike.
    if not (last.kind == item.kind == "module" and item.children):
        return False
    before, after = _NUMBERED.fullmatch(last.label), _NUMBERED.fullmatch(item.label)
    return bool(before and after and before[1] == after[1] and int(before[2]) + 1 == int(after[2]))


def _fold(members: list[Item]) -> Item:
    first, last = members[0], members[-1]
    numbered = _NUMBERED.fullmatch(last.label)
    assert numbered
    label = f"{first.label}\N{EN DASH}{numbered[2]}"
    kind = f"{len(members)} \N{MULTIPLICATION SIGN} {first.type or 'module'}"
    parts = [_fold(part) if len(part) > 1 else part[0] for part in _parts(members)]
    return Item(
        "fold", f"fold:{first.key}..{last.key}", label, kind, parts, first.reads, last.makes
    )


def _with_runs(siblings: list[Item]) -> list[Item]:
    """Loose operators, such as those that build a mask, would bury the modules beside them."""
    if not any(item.kind in ("module", "fold") for item in siblings):
        return siblings
    gathered = []
    for is_loose, group in groupby(siblings, _is_loose):
        items = list(group)
        gathered += [_run(items)] if is_loose and len(items) > _MOST_AMONG_MODULES else items
    return gathered


def _is_loose(item: Item) -> bool:
    is_major = item.children or item.mark or "flops" in item.metrics
    return item.kind == "node" and not is_major


def _bounded(siblings: list[Item]) -> list[Item]:
    if len(siblings) <= MOST_CHILDREN:
        return siblings
    ends = [[item for item in siblings if item.kind == kind] for kind in ("input", "output")]
    inputs, outputs = (ports if len(ports) <= 8 else [_run(ports)] for ports in ends)
    middle = [item for item in siblings if item.kind not in ("input", "output")]
    return [*inputs, *(_run(p) if len(p) > 1 else p[0] for p in _parts(middle)), *outputs]


def _parts(items: list[Item]) -> list[list[Item]]:
    """Even parts, of a size that makes every level below about as wide as this one."""
    if len(items) <= MOST_CHILDREN:
        return [[item] for item in items]
    levels = math.ceil(math.log(len(items), MOST_CHILDREN))
    length = math.ceil(len(items) / math.floor(len(items) ** (1 / levels)))
    return [items[start : start + length] for start in range(0, len(items), length)]


def _run(items: list[Item]) -> Item:
    first, last = items[0], items[-1]
    kinds = {"module" if item.kind == "fold" else item.kind for item in items}
    noun = kinds.pop().replace("node", "operator") + "s" if len(kinds) == 1 else "steps"
    names = Counter(item.label for item in items if not item.label.startswith("_assert"))
    common = ", ".join(name for name, _ in names.most_common(3))
    if len(names) > 3:
        common += ", …"
    if len(names) == 1:
        common = f"{first.key} to {last.key}"
    key = f"run:{first.key}..{last.key}"
    parts = [_run(part) if len(part) > 1 else part[0] for part in _parts(items)]
    return Item("run", key, f"{len(items):,} {noun}", common, parts)


def _total(item: Item, outline: Outline) -> set[int]:
    """Costs add up, and other figures give their worst. Returns the weights that are used."""
    weights = {outline.ties[index] for index in item.weights}
    inner: dict[str, list[float]] = {}
    for child in item.children:
        weights |= _total(child, outline)
        for name, value in child.metrics.items():
            inner.setdefault(name, []).append(value)
    inner.pop("parameters", None)  # Tied weights count once, so those are counted below.
    for name, values in inner.items():
        worst = math.nan if any(map(math.isnan, values)) else max(values)
        if name in _SUMMED:
            item.metrics.setdefault(name, sum(values))
        # A closed box must show an own error that lies inside it.
        elif name not in item.metrics or name in _FOUND_INSIDE or name in item.largest:
            add_figure(item, name, worst, is_own=False)
    if count := sum(outline.parameter_counts.get(index, 0) for index in weights):
        item.metrics["parameters"] = count
    return weights
