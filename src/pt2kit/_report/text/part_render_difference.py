"""The text of `pt2 diff`."""

from collections import Counter

from pt2kit._report.text.terminal import join
from pt2kit._report.text.terminal import number
from pt2kit._report.text.terminal import plural
from pt2kit._report.text.terminal import style
from pt2kit._report.results.part_results_difference import Change
from pt2kit._report.results.part_results_difference import Difference

_SIGNS = {"added": ("+", "green"), "removed": ("-", "red"), "changed": ("~", "yellow")}
_MOST_CHANGES = 200


def _difference_lines(difference: Difference) -> list[str]:
    if difference.ok:
        return [style("No differences.", "green")]
    groups: dict[str, list[Change]] = {}
    for change in difference.changes[:_MOST_CHANGES]:
        title = "signature" if change.what == "signature" else change.module or "(root)"
        if change.what == "program":
            title = "programs"
        elif change.program:
            title = f"{change.program}: {title}"
        groups.setdefault(title, []).append(change)
    counts = Counter(change.what for change in difference.changes)
    text: list[str] = [", ".join(plural(count, f"{what} change") for what, count in counts.items())]
    for title, changes in groups.items():
        text += ["", style(title, "bold"), *(line for change in changes for line in _change_lines(change))]
    rest = len(difference.changes) - _MOST_CHANGES
    if rest > 0:
        text += ["", f"and {rest} more (--json)"]
    return text


def _change_lines(change: Change) -> list[str]:
    def line(kind: str, text: str) -> str:
        return join("  ", style(*_SIGNS[kind]), " ", text)

    if change.what == "program":
        return [line(change.kind, change.name)]
    if change.what == "node":
        return [
            line(kind, text)
            for kind, text in (("removed", change.before), ("added", change.after))
            if text
        ]
    name = "module" if change.what == "module" else change.name.removeprefix(f"{change.module}.")
    detail = " to ".join(dict.fromkeys(filter(None, (change.before, change.after))))
    if change.max_abs == 0 and change.before == change.after:
        detail += ", only in the signs of zeros"
    elif change.max_abs is not None:
        detail += f", by up to {number(change.max_abs)} ({change.relative:.2%} of its norm)"
    return [line(change.kind, f"{name}: {detail}")]
