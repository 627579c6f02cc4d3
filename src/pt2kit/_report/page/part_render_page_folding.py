"""Gathers siblings into folds and runs, so that no box opens on more than can be read."""

import math
import re
from collections import Counter
from itertools import groupby

from pt2kit._report.page.data import Item
from pt2kit._report.page.outline import Outline
from pt2kit._report.page.data import add_figure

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
