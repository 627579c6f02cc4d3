"""Lays what `diff` found over the second program's outline."""

from collections import Counter

from pt2kit._ir.select.addresses import escape
from pt2kit._report.page.data import Item
from pt2kit._report.page.data import Note
from pt2kit._report.page.outline import Outline
from pt2kit._report.page.data import add_figure
from pt2kit._report.page.overlays import located
from pt2kit._report.results.part_results_difference import Change
from pt2kit._report.results.part_results_difference import Difference


def add_difference(outline: Outline, difference: Difference, old: Outline | None) -> None:
    """What was removed is put back as a box of its own, which `old` says the place of."""
    page = outline.page
    counts = Counter(change.kind for change in difference.changes)
    page.kind, page.ok = "diff", difference.ok
    page.verdict = ", ".join(f"{count:,} {kind}" for kind, count in sorted(counts.items()))
    if not page.verdict:
        page.verdict = "The programs are the same" if difference.ok else "Other programs differ"
    there = (c.name for c in difference.changes if c.what == "node" and c.kind != "removed")
    located(outline, ["%" + escape(name[1:]) for name in there if name[-1] not in "%/"], "diff")
    # A removed module has to be there before what was inside it.
    in_order = sorted(difference.changes, key=lambda c: (c.what != "module", c.name.count(".")))
    items = {change: _changed_item(outline, change) for change in in_order}
    for change in difference.changes:
        item = items[change]
        is_whole = change.what in ("module", "node") and item is not outline.root
        item.mark = item.mark or (change.kind if is_whole else "changed")
        sides = dict.fromkeys(filter(None, (change.before, change.after)))
        text = " \N{RIGHTWARDS ARROW} ".join(sides)
        if change.max_abs is not None:
            largest = f"largest change {change.max_abs:.3g}"
            text = f"{text}, {largest}" if text else largest
        if change.relative is not None:
            text += f", {change.relative:.3g} of its norm"
            add_figure(item, "change", change.relative, is_own=len(item.weights) == 1)
        page.notes.append(Note([item.key], change.kind, f"{change.what} {change.name}", text))
    if old is not None:
        _put_in_place(outline, old)
    page.focus = page.notes[0].items[0] if page.notes else None


def _changed_item(outline: Outline, change: Change) -> Item:
    module = outline.find(escape(change.module)) or outline.holder(change.module)
    if change.what == "node":
        if change.kind != "removed":
            return outline.find("%" + escape(change.name[1:])) or module
        return outline.add(module, Item("node", f"removed:{change.name}", change.name[1:]))
    if change.what == "module":
        found = outline.find(escape(change.name))
        if not found and change.kind == "removed":
            return outline.add_module(change.name, change.before)
        return found or outline.holder(change.name)
    if change.what == "weight":
        return outline.holder(change.name.removeprefix("weight:"))
    return outline.find(change.name) or outline.root


def _put_in_place(outline: Outline, old: Outline) -> None:
    """Move each removed item to where it ran, by walking a module's old and new children in step.

    Nodes are numbered anew in each program, so those that stayed are matched by their operator.
    """
    for parent in set(outline.items.values()):
        removed = {item.key: item for item in parent.children if item.mark == "removed"}
        if not removed or parent.key not in old.items:
            continue
        rest = [item for item in parent.children if item.key not in removed]
        placed: list[Item] = []
        for before in old.items[parent.key].children:
            if item := removed.pop(before.key, None) or removed.pop(f"removed:{before.key}", None):
                placed.append(item)
                continue
            ends = (n + 1 for n, own in enumerate(rest) if _is_counterpart(own, before))
            end = next(ends, 0)
            placed, rest = placed + rest[:end], rest[end:]
        parent.children = [*placed, *rest, *removed.values()]


def _is_counterpart(item: Item, before: Item) -> bool:
    if before.kind == "node":
        return item.kind == "node" and item.type == before.type and item.mark != "added"
    return item.key == before.key
