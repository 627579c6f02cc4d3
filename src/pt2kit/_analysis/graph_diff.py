"""The nodes that differ between two programs, whatever their numbering."""

from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher

from pt2kit._analysis.listing import call_text
from pt2kit._ir.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Role
from pt2kit._results.difference import Change


def node_changes(old: Program, new: Program) -> Iterator[Change]:
    before, after = _by_module(old), _by_module(new)
    partners: dict[int, Step] = {}
    for path in {**before, **after}:
        left, right = before.get(path, []), after.get(path, [])
        forms = [_form(old, step) for step in left], [_form(new, step) for step in right]
        blocks = (
            [("equal", 0, len(left), 0, len(right))]
            if forms[0] == forms[1]
            else SequenceMatcher(None, *forms, autojunk=False).get_opcodes()
        )
        for tag, i, i_end, j, j_end in blocks:
            count = min(i_end - i, j_end - j)
            for a, b in zip(left[i : i + count], right[j : j + count], strict=True):
                if tag == "equal":
                    partners[a.index] = b
                else:
                    yield Change(
                        "changed", "node", f"%{b.name}", path, _text(old, a), _text(new, b)
                    )
            yield from (
                Change("removed", "node", f"%{s.name}", path, before=_text(old, s))
                for s in left[i + count : i_end]
            )
            yield from (
                Change("added", "node", f"%{s.name}", path, after=_text(new, s))
                for s in right[j + count : j_end]
            )
    yield from _rewired(old, new, partners)


def _by_module(program: Program) -> dict[str, list[Step]]:
    """The steps of each module's own code, without export's checks of dtype and device."""
    steps = defaultdict(list)
    for step, call in zip(program.flow.steps, program.calls.owners, strict=True):
        if step.node.op != "_assert_tensor_metadata":
            steps[call.path].append(step)
    return steps


def _form(program: Program, step: Step) -> str:
    """The node without the names of values, which change whenever a node is added before it."""

    def name_of(name: str) -> str:
        weight = program.weight_inputs.get(step.scope.names[name])
        return weight if weight and program.weights[weight].role is not Role.CONSTANT else "_"

    return call_text(step.node, name_of)


def _text(program: Program, step: Step) -> str:
    return call_text(
        step.node, lambda name: program.weight_inputs.get(step.scope.names[name], name)
    )


def _rewired(old: Program, new: Program, partners: dict[int, Step]) -> Iterator[Change]:
    """Nodes that read another value than before, where both values are in both programs."""
    same = {
        a: b
        for index, step in partners.items()
        for a, b in zip(old.flow.steps[index].defines, step.defines, strict=False)
    }
    inputs = (p.flow.root.resolve(list(p.user_inputs.values())) for p in (old, new))
    same |= dict(zip(*inputs, strict=False))
    kept = set(same.values())

    def differ(before: tuple[str, ...], after: tuple[str, ...]) -> bool:
        return any(
            a in same and b in kept and same[a] != b for a, b in zip(before, after, strict=False)
        )

    for index, step in partners.items():
        if differ(old.flow.steps[index].reads, step.reads):
            path = new.calls.owners[step.index].path
            yield Change(
                "changed",
                "node",
                f"%{step.name}",
                path,
                _text(old, old.flow.steps[index]),
                _text(new, step),
            )
    for name in filter(new.user_outputs.__contains__, old.user_outputs):
        before, after = (p.flow.root.resolve([p.user_outputs[name]]) for p in (old, new))
        if differ(before, after):
            yield Change(
                "changed", "signature", f"output:{name}", "", f"%{before[0]}", f"%{after[0]}"
            )
