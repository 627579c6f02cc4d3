"""The module tree as rows, with repeated blocks folded and the costliest modules opened first."""

import heapq
import re
from collections.abc import Iterator, Sequence

from pt2kit._ir.spec import shape_text
from pt2kit._report.text.terminal import count
from pt2kit._report.text.terminal import join
from pt2kit._report.text.terminal import size
from pt2kit._report.text.terminal import style
from pt2kit._report.text.terminal import table
from pt2kit._report.results.summary import ModuleSummary

ROWS_ON_A_SCREEN = 13
_NUMBERED = re.compile(r"(.*?)(\d{1,9})")
Fold = list[ModuleSummary]


def tree_lines(modules: Sequence[ModuleSummary], depth: int | None) -> list[str]:
    opened = _fitting(modules) if depth is None else None

    def rows(siblings: Sequence[ModuleSummary], parent: str, level: int) -> Iterator[list[str]]:
        for fold in folded(siblings):
            module = fold[0]
            is_open = level < (depth or 0) if opened is None else module.path in opened
            yield _row(fold, parent, level - 1, closed=bool(module.children) and not is_open)
            if is_open:
                yield from rows(module.children, module.path + ".", level + 1)

    header = ("module", "~class", "output", ">params", ">bytes", ">FLOPs")
    return table(header, rows(modules, "", 1))


def folded(siblings: Sequence[ModuleSummary]) -> list[Fold]:
    """Runs of modules that are numbered in order, and alike inside and out."""
    folds: list[Fold] = []
    for module in siblings:
        if folds and _follows(folds[-1][-1], module):
            folds[-1].append(module)
        else:
            folds.append([module])
    return folds


def _follows(last: ModuleSummary, module: ModuleSummary) -> bool:
    before, after = _NUMBERED.fullmatch(last.path), _NUMBERED.fullmatch(module.path)
    in_order = before and after and before[1] == after[1] and int(before[2]) + 1 == int(after[2])
    return bool(in_order) and _form(last) == _form(module)


def _form(module: ModuleSummary) -> tuple[object, ...]:
    inside = [(child.path.removeprefix(module.path), _form(child)) for child in module.children]
    return (module.class_name, module.calls, str(module.output), module.bytes, module.flops, inside)


def _fitting(modules: Sequence[ModuleSummary]) -> set[str]:
    opened: set[str] = set()
    waiting: list[tuple[int, int, str, ModuleSummary]] = []
    room = ROWS_ON_A_SCREEN
    folds = folded(modules)
    while True:
        room -= len(folds)
        for fold in folds:
            first = fold[0]
            heapq.heappush(waiting, (-first.flops * len(fold), -first.bytes, first.path, first))
        while waiting:
            module = heapq.heappop(waiting)[-1]
            if 0 < len(folds := folded(module.children)) <= room:
                opened.add(module.path)
                break
        else:
            return opened


def _row(fold: Fold, parent: str, level: int, closed: bool) -> list[str]:
    module = fold[0]
    label = module.path.removeprefix(parent)
    if len(fold) > 1 and (last := _NUMBERED.fullmatch(fold[-1].path)):
        label += f"-{last[2]}"
    notes = f" x{len(fold)}" if len(fold) > 1 else ""
    if module.calls > 1:
        notes += f" ({module.calls} calls)"
    return [
        join("  " * level, label, style(notes, "cyan"), style(" +" * closed, "dim")),
        module.class_name,
        shape_text(module.output.shape) if module.output else "",
        count(module.parameters) if module.parameters else "",
        size(module.bytes) if module.bytes else "",
        count(module.flops) if module.flops else "",
    ]
