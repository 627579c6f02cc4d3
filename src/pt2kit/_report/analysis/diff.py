"""What changed between two programs, without running either."""

import re
from collections.abc import Iterator, Mapping

from msgspec import structs

from pt2kit._archive.trees import loose_json
from pt2kit._ir import tree as trees
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import symbols
from pt2kit._ir.tree import Tree
from pt2kit._report.analysis.graph_diff import node_changes
from pt2kit._report.analysis.weight_diff import steady_names, weight_changes
from pt2kit._report.results.archives import Change, Difference

_SYMBOL = re.compile(r"\b(?:s|u|zuf)\d+\b")


def diff_archives(old: Mapping[str, Program], new: Mapping[str, Program]) -> Difference:
    """Programs are paired by name, unless each side has just one."""
    if len(old) == len(new) == 1:
        return diff_programs(*old.values(), *new.values())
    changes: list[Change] = []
    for name in {**old, **new}:
        if name in old and name in new:
            own = diff_programs(old[name], new[name]).changes
        else:
            own = (Change(kind="removed" if name in old else "added", what="program", name=name),)
        changes += [structs.replace(change, program=name) for change in own]
    return Difference(not changes, tuple(changes))


def diff_programs(old: Program, new: Program) -> Difference:
    ours, theirs = steady_names(old), steady_names(new)
    weights = {own: theirs[name] for name, own in ours.items() if name in theirs}
    changes = [
        *_compared("signature", _signature(old), _signature(new)),
        *_structure_changes(old, new),
        *_compared("module", _modules(old), _modules(new)),
        *node_changes(old, new, weights),
        *weight_changes(old, new),
    ]
    return Difference(not changes, tuple(changes))


def _compared(what: str, before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[Change]:
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            kind = "changed"
            if name not in before:
                kind = "added"
            elif name not in after:
                kind = "removed"
            yield Change(
                kind=kind,
                what=what,
                name=name,
                module=name if what == "module" else "",
                before=before.get(name, ""),
                after=after.get(name, ""),
            )


def _signature(program: Program) -> dict[str, str]:
    """Each input, output and guard as text, with sizes numbered in order of appearance."""
    numbers: dict[str, str] = {}

    def text(item: object) -> str:
        return _SYMBOL.sub(lambda name: numbers.setdefault(name[0], f"d{len(numbers)}"), str(item))

    constraints = Constraints.of(program)
    ranges = {str(term): f"{low} to {high or 'any'}" for term, low, high in constraints.ranges}
    lines = {}
    for side, ports in (("input", program.inputs), ("output", program.outputs)):
        for port in ports:
            spec = port.spec
            sizes = (spec.value,) if spec.kind == "int" else spec.shape
            names = [name for size in sizes for name in (str(size), *sorted(symbols(size)))]
            bounds = [
                f", {name} from {ranges[name]}"
                for name in dict.fromkeys(names)
                if side == "input" and name in ranges
            ]
            line = f"{spec}{''.join(bounds)}"
            lines[f"{side}:{port.name}"] = line if spec.kind == "str" else text(line)
    return lines | {f"guard {constraints.readable(guard)}": "holds" for guard in constraints.guards}


def _structure_changes(old: Program, new: Program) -> Iterator[Change]:
    """The order and the containers of inputs, and of outputs, where their names are the same."""
    before, after = {}, {}
    if old.user_inputs.keys() == new.user_inputs.keys():
        before["arguments"], after["arguments"] = _arguments(old), _arguments(new)
    if old.user_outputs.keys() == new.user_outputs.keys():
        before["result"], after["result"] = _tree_text(old.out_tree), _tree_text(new.out_tree)
    return _compared("signature", before, after)


def _arguments(program: Program) -> str:
    """Whether export was given an argument by position or by keyword is no difference."""
    return ", ".join(
        str(name) if tree.type is None else f"{name}: {_tree_text(tree)}"
        for name, tree in program.arguments.items()
    )


def _tree_text(tree: Tree) -> str:
    if tree.type is None:
        return "_"
    items = [_tree_text(child) for child in tree.children]
    if tree.keys is not None:
        keys = map(trees.literal_key, tree.keys)
        items = [f"{key!r}: {item}" for key, item in zip(keys, items, strict=True)]
    context = loose_json(tree.context)
    if tree.context is None and tree.native and tree.type not in trees.BUILT_IN:
        context = tree.native[1]
    if context is not None and context != list(tree.keys or ()):
        items.append(f"context {context!r}")
    return f"{tree.type.rpartition('.')[2]}({', '.join(items)})"


def _modules(program: Program) -> dict[str, str]:
    descriptions = {}
    for path, calls in program.calls.by_path.items():
        descriptions[path] = calls[0].short_class
        if len(calls) > 1:
            descriptions[path] += f", called {len(calls)} times"
    return descriptions
