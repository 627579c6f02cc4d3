"""Lays each kind of result over an outline: figures and marks on its items, and a list."""

import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence

from pt2kit._errors import InputError, listing
from pt2kit._ir.select.addresses import escape
from pt2kit._report.page.document import GenerationStep, Item, Note, Preview, SourceText, add_figure
from pt2kit._report.page.outline import Outline, source_of
from pt2kit._report.results.archives import Change, Difference
from pt2kit._report.results.check import EXPORTS, CheckReport
from pt2kit._report.results.comparison import Comparison, Errors
from pt2kit._report.results.lowering import BackendFinding, LowerReport, RuntimeTable
from pt2kit._report.results.runs import NanOrigin, Profile, TensorRow
from pt2kit._report.text.terminal import number, plural, size

_SLOWEST = 50
_INPUT_PORT = re.compile(r"(?<!\\)#in\d+$")
_FOLDERS = re.compile(r"(?<![^\s='\"])(?:[A-Za-z]:|~|\.\.?)?[/\\][^,'\"]*[/\\]")


def add_capture(outline: Outline, previews: Sequence[Preview]) -> None:
    page = outline.page
    page.kind, page.verdict = "capture", plural(len(previews), "tensor") + " captured"
    page.tensors = _keyed(outline, previews)
    own = {key for key, preview in page.tensors if preview.summary.address == key}
    for key, preview in page.tensors:
        summary = preview.summary
        if summary.grad_norm is not None and (summary.address == key or key not in own):
            add_figure(outline.items[key], "gradient", summary.grad_norm, is_own=key in own)


def add_generation(
    outline: Outline, tokens: Sequence[str], previews: Sequence[Sequence[Preview]]
) -> None:
    """`tokens` are the new ones, and `previews` has those of the step that chose each."""
    page = outline.page
    page.kind, page.verdict = "generate", plural(len(tokens), "token") + " written"
    steps = zip(tokens, previews, strict=True)
    page.steps = [GenerationStep(token=token, tensors=_keyed(outline, own)) for token, own in steps]
    if page.focus is None:
        page.focus = next((key for step in page.steps for key, _ in step.tensors), None)


def _keyed(outline: Outline, previews: Sequence[Preview]) -> list[tuple[str, Preview]]:
    """Each with the key of its item, which is marked if it has a NaN."""
    page = outline.page
    items = located(outline, [preview.summary.address for preview in previews], "trace")
    for item, preview in zip(items, previews, strict=True):
        if preview.summary.nan_count:
            item.mark = "NaN"
            if page.ok is None:
                page.ok, page.focus = False, item.key
                page.verdict += f"; the first with a NaN is {preview.summary.address}"
    return [(item.key, preview) for item, preview in zip(items, previews, strict=True)]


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
    items = located(outline, ["%" + escape(cost.name[1:]) for cost in costs], "profile")
    for item, cost in zip(items, costs, strict=True):
        item.metrics["time"] = cost.milliseconds
        if len(page.notes) < _SLOWEST:
            share = cost.milliseconds / (profile.milliseconds or 1)
            text = f"in {owners.get(item, item).key or outline.root.label}"
            time = f"{cost.milliseconds:,.2f} ms"
            page.notes.append(Note([item.key], time, cost.name, text, share=share, group="Nodes"))
    for cost in profile.modules[:_SLOWEST]:
        note = Note(
            items=[(outline.find(cost.name) or outline.holder(cost.name)).key],
            mark=f"{cost.milliseconds:,.2f} ms",
            title=cost.name,
            text=f"{cost.class_name}, with all inside it",
            share=cost.milliseconds / (profile.milliseconds or 1),
            group="Modules",
        )
        page.notes.append(note)


def add_comparison(outline: Outline, comparison: Comparison) -> None:
    """The outline may be of either side."""
    page = outline.page
    page.kind, page.ok, page.verdict = "compare", comparison.ok, comparison.verdict
    reference, candidate = (_side_name(name) for name in comparison.sides)
    if candidate:
        page.verdict = f"{candidate} against {reference or 'the reference'}: {page.verdict}"
    if comparison.inputs:
        page.facts.append(("inputs", without_folders(comparison.inputs)))
    calls = [row for row in comparison.rows if row.kind == "activation"]
    strays = [
        r.address for r in calls if not (outline.find(r.address) or outline.find(r.candidate))
    ]
    if 2 * len(strays) > len(calls):
        located(outline, strays, "comparison")
    for row in comparison.rows:
        item = outline.find(row.address) or outline.find(row.candidate) or outline.root
        page.rows.append((item.key, row))
        for name, errors in (("error", row), ("own", row.own)):
            if errors is not None:
                is_own = item.key in (row.address, row.candidate)
                add_figure(item, name, _relative(errors), is_own=is_own)
        if row.inside is not None:
            add_figure(item, "own", _relative(row.inside), is_own=False)
        if any(own is not None and not own.ok for own in (row.own, row.inside)):
            item.mark = "own error"
    if comparison.culprit is not None:
        rows = (key for key, row in page.rows if row.address == comparison.culprit)
        item = outline.find(comparison.culprit) or outline.items[next(rows, "")]
        if _INPUT_PORT.search(comparison.culprit):
            item = _maker_of_input(outline, item)
        item.mark, page.focus = "culprit", item.key
        if comparison.source:  # The line of code goes in the side panel, where there is room.
            place, _, code = comparison.source.partition(": ")
            page.verdict = page.verdict.replace(comparison.source, place)
            item.source = len(page.sources)
            page.sources.append(SourceText(place, code))


def without_folders(text: str) -> str:
    """A page gets passed around, so it has the names of its author's files, but no folders."""
    return _FOLDERS.sub("", text)


def _maker_of_input(outline: Outline, reader: Item) -> Item:
    """The model's own code has no address, so its fault goes by the module that reads it next.

    That module is blameless.
    """
    if len(reader.reads) != 1:
        return outline.root
    nodes = (item for item in outline.root.children if item.kind == "node")
    return next((node for node in nodes if reader.reads[0] in node.makes), outline.root)


def _side_name(name: str) -> str:
    return name if name.startswith("hf:") else os.path.basename(name)


def _relative(errors: Errors) -> float:
    return math.nan if errors.nan_count and not errors.ok else errors.max_rel


def add_nan_origin(outline: Outline, origin: NanOrigin) -> None:
    page = outline.page
    page.kind, page.ok, page.verdict = "nan", origin.ok, _nan_verdict(origin)
    if origin.address is None:
        return
    (item,) = located(outline, [origin.address], "search")
    item.mark, page.focus = origin.kind, item.key
    given = "\n".join(map(_given, origin.inputs))
    title = f"{origin.address}, which reaches {origin.reaches}"
    page.notes.append(Note([item.key], origin.kind, title, hint=given))


def _nan_verdict(origin: NanOrigin) -> str:
    if origin.ok:
        return f"No NaN or infinity reaches the end of the {origin.phase} pass"
    if origin.node is None:
        return f"The {origin.kind} was already in {origin.address}"
    return f"The {origin.kind} was born in the {origin.phase} pass of {origin.address}"


def _given(row: TensorRow) -> str:
    if row.shape is None:
        return f"{row.address} is {row.value}"
    text = f"{row.address} is from {number(row.min)} to {number(row.max)}"
    return f"{text}, with {row.nan_count:,} NaN" if row.nan_count else text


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


def located(outline: Outline, addresses: list[str], what: str) -> list[Item]:
    """The item of each address in a result, which is refused if one has none."""
    items = [outline.find(address) for address in addresses]
    if strays := [a for a, item in zip(addresses, items, strict=True) if item is None]:
        raise InputError(
            f"the {what} is of another program: this one has no {listing(strays, 3)}",
            "Pass the program that was run.",
        )
    return list(filter(None, items))


def add_lowering(outline: Outline, result: LowerReport | RuntimeTable) -> None:
    reports = result.reports if isinstance(result, RuntimeTable) else (result,)
    page = outline.page
    page.kind, page.ok = "lower", result.ok
    page.verdict = "; ".join(map(_verdict, reports))
    for report in reports:
        page.facts += [(report.backend, fact) for fact in _facts(report)]
        for finding in report.findings:
            path = report.program.origin.path
            hint = finding.hint.replace(shlex.quote(path), shlex.quote(os.path.basename(path)))
            page.notes.append(_marked(outline, finding, finding.kind, hint))
        for fix in report.fixes:
            page.notes.append(_marked(outline, fix.finding, "fixed", f"It is now {fix.form}."))
    page.focus = page.notes[0].items[0] if page.notes else None
    for report in reports:
        for entry in report.undelegated:
            item = outline.find(escape(entry.module)) or outline.root
            text = f"{report.backend} leaves {', '.join(entry.operators)}"
            page.notes.append(Note([item.key], "not delegated", item.key or item.label, text))


def _verdict(report: LowerReport) -> str:
    if report.ok:
        return f"It lowers to {report.backend}"
    return f"{plural(len(report.findings), 'finding')} on {report.backend}"


def _facts(report: LowerReport) -> list[str]:
    facts = [f"matches {run}" for run in report.verified]
    if report.size is not None:
        facts.append(size(report.size))
    if report.milliseconds is not None and report.reference_milliseconds is not None:
        ours = report.reference_milliseconds
        facts.append(f"{report.milliseconds:,.2f} ms, against {ours:,.2f} on pt2kit's executor")
    if report.partitions is not None:
        facts.append(plural(report.partitions, "partition"))
    return [*facts, *report.notes]


def _marked(outline: Outline, finding: BackendFinding, mark: str, hint: str) -> Note:
    """Mark the finding's modules and nodes, and give its line in the list."""
    nodes = ("%" + escape(node[1:]) for node in finding.nodes)
    items = list(filter(None, map(outline.find, (*finding.places, *nodes))))
    if not items:
        items = located(outline, list(filter(None, finding.places)), "report") or [outline.root]
    for item in items:
        if item.mark in ("", "fixed"):
            item.mark = mark
    module = finding.module or outline.root.label
    return Note(
        items=list(dict.fromkeys(item.key for item in items)),
        mark=mark,
        title=f"{finding.operator} in {module}" if finding.operator else module,
        text=finding.message,
        hint=hint,
        error=finding.error,
        source=source_of(finding.file, finding.line, finding.code) if finding.file else None,
    )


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
