"""Lays each kind of result over an outline: figures and marks on its items, and a list."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from pt2kit._errors import InputError, listing
from pt2kit._ir.addresses import escape
from pt2kit._render.page.data import Item, Note, Preview, SourceText
from pt2kit._render.page.outline import Outline, source_of
from pt2kit._render.terminal import plural, size
from pt2kit._results.check import EXPORTS, CheckReport
from pt2kit._results.comparison import Comparison, Errors
from pt2kit._results.difference import Change, Difference
from pt2kit._results.profile import Profile

_SLOWEST = 50
_SLOWEST_MODULES = 10
_FOLDERS = re.compile(r"(?<![^\s='\"])(?:[A-Za-z]:|~|\.\.?)?[/\\][^,'\"]*[/\\]")


def add_capture(outline: Outline, previews: Sequence[Preview]) -> None:
    page = outline.page
    page.kind, page.verdict = "capture", plural(len(previews), "tensor") + " captured"
    items = _located(outline, [preview.summary.address for preview in previews], "trace")
    for item, preview in zip(items, previews, strict=True):
        summary = preview.summary
        page.tensors.append((item.key, preview))
        _require_shape(outline, item, preview)
        is_best = summary.address == item.key or "gradient" not in item.metrics
        if summary.grad_norm is not None and is_best:
            item.metrics["gradient"] = summary.grad_norm
        if summary.nan_count:
            item.mark = "NaN"
            if page.ok is None:
                page.ok, page.focus = False, item.key
                page.verdict += f"; the first with a NaN is {summary.address}"


def _require_shape(outline: Outline, item: Item, preview: Preview) -> None:
    """Another program may have the same addresses. Only the batch and dynamic sizes may differ."""
    summary, page = preview.summary, outline.page
    if summary.address != item.key or not item.makes or not summary.shape or summary.ambiguous:
        return
    sizes = (page.specs[page.values[item.makes[0]][1]].shape or "").split("\N{MULTIPLICATION SIGN}")
    pairs = zip(sizes, summary.shape, strict=False)
    unlike = sum(size.isdecimal() and int(size) != own for size, own in pairs)
    if len(sizes) == len(summary.shape) and unlike > 1:
        raise InputError(
            f"the trace is of another program: here {item.key!r} has another shape",
            "Pass the program that was run.",
        )


def add_profile(outline: Outline, profile: Profile) -> None:
    page = outline.page
    page.kind = "profile"
    page.verdict = (
        f"{profile.milliseconds:,.2f} ms in operators, with at most {size(profile.peak_bytes)} "
        f"of activations alive (the median of {profile.runs} runs)"
    )
    page.facts.append(("inputs", without_folders(profile.inputs)))
    owners = {child: item for item in set(outline.items.values()) for child in item.children}
    # In older files, a node that makes no value has no name.
    costs = [cost for cost in profile.nodes if not cost.name.endswith(("%", "/"))]
    items = _located(outline, ["%" + escape(cost.name[1:]) for cost in costs], "profile")
    for item, cost in zip(items, costs, strict=True):
        item.metrics["time"] = cost.milliseconds
        if len(page.notes) < _SLOWEST:
            share = cost.milliseconds / (profile.milliseconds or 1)
            text = f"in {owners.get(item, item).key or outline.root.label}"
            time = f"{cost.milliseconds:,.2f} ms"
            page.notes.append(Note([item.key], time, cost.name, text, share=share))
    for cost in profile.modules[:_SLOWEST_MODULES]:
        key = (outline.find(cost.name) or outline.root).key
        share = cost.milliseconds / (profile.milliseconds or 1)
        text = f"the module {cost.class_name}, with all inside it"
        page.notes.append(Note([key], f"{cost.milliseconds:,.2f} ms", cost.name, text, share=share))


def add_comparison(outline: Outline, comparison: Comparison) -> None:
    """The outline may be of either side."""
    page = outline.page
    page.kind, page.ok, page.verdict = "compare", comparison.ok, comparison.verdict
    if comparison.inputs:
        page.facts.append(("inputs", without_folders(comparison.inputs)))
    calls = [row for row in comparison.rows if row.kind == "activation"]
    strays = [
        r.address for r in calls if not (outline.find(r.address) or outline.find(r.candidate))
    ]
    if 2 * len(strays) > len(calls):
        _located(outline, strays, "comparison")
    for row in comparison.rows:
        item = outline.find(row.address) or outline.find(row.candidate) or outline.root
        page.rows.append((item.key, row))
        for name, errors in (("error", row), ("own", row.own)):
            if errors:
                item.metrics[name] = _worse(item.metrics.get(name, 0), _relative(errors))
        if row.own and not row.own.ok:
            item.mark = "own error"
    if comparison.culprit is not None:
        rows = (key for key, row in page.rows if row.address == comparison.culprit)
        item = outline.find(comparison.culprit) or outline.items[next(rows, "")]
        item.mark, page.focus = "culprit", item.key
        if comparison.source:  # The line of code goes in the side panel, where there is room.
            place, _, code = comparison.source.partition(": ")
            page.verdict = page.verdict.replace(comparison.source, place)
            item.source = len(page.sources)
            page.sources.append(SourceText(place, code))


def _worse(known: float, new: float) -> float:
    return new if math.isnan(new) else max(known, new)


def without_folders(text: str) -> str:
    """A page gets passed around, so it has the names of its author's files, but no folders."""
    return _FOLDERS.sub("", text)


def _relative(errors: Errors) -> float:
    return math.nan if errors.nan_count and not errors.ok else errors.max_rel


def add_difference(outline: Outline, difference: Difference) -> None:
    """The outline is of the second program. What was removed is put back as a box of its own."""
    page = outline.page
    counts = Counter(change.kind for change in difference.changes)
    page.kind, page.ok = "diff", difference.ok
    page.verdict = ", ".join(f"{count:,} {kind}" for kind, count in sorted(counts.items()))
    page.verdict = page.verdict or "The programs are the same"
    there = (c.name for c in difference.changes if c.what == "node" and c.kind != "removed")
    _located(outline, ["%" + escape(name[1:]) for name in there if name[-1] not in "%/"], "diff")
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
            item.metrics["change"] = _worse(item.metrics.get("change", 0), change.relative)
        page.notes.append(Note([item.key], change.kind, f"{change.what} {change.name}", text))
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


def add_check(outline: Outline, report: CheckReport) -> None:
    page = outline.page
    page.kind, page.ok = "check", report.ok
    page.verdict = "The model exports" if report.ok else plural(len(report.findings), "finding")
    if report.interrupted:
        page.verdict += "; the check was interrupted"
    page.facts = [(verdict, f"{n:,}") for verdict, n in Counter(report.modules.values()).items()]
    page.facts += [("verified", run) for run in report.verified]
    page.facts += [("note", note) for note in report.notes]
    for path, verdict in report.modules.items():
        if verdict != EXPORTS:
            outline.items[escape(path)].mark = verdict
    for finding in report.findings:
        found = map(outline.find, (escape(finding.module), *finding.places))
        keys = list(dict.fromkeys(item.key for item in found if item)) or [""]
        source = source_of(finding.file, finding.line, finding.code) if finding.file else None
        title = finding.module or outline.root.label
        texts = (finding.message, finding.hint, finding.error)
        page.notes.append(Note(keys, finding.kind, title, *texts, source))
    page.focus = page.notes[0].items[0] if page.notes else None


def _located(outline: Outline, addresses: list[str], what: str) -> list[Item]:
    items = [outline.find(address) for address in addresses]
    if strays := [a for a, item in zip(addresses, items, strict=True) if item is None]:
        raise InputError(
            f"the {what} is of another program: this one has no {listing(strays, 3)}",
            "Pass the program that was run.",
        )
    return list(filter(None, items))
