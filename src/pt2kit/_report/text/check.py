"""The text of `pt2 check`: the module tree with its guilty lines, then each finding."""

import os
import re
from collections import defaultdict
from itertools import groupby

from pt2kit._report.results import check as results
from pt2kit._report.results.check import CheckReport, Finding, Fix
from pt2kit._report.text.terminal import join, plural, style, wrapped

_COLOURS = {results.EXPORTS: "green", results.FAILS: "red", results.FAILS_THROUGH_CHILD: "yellow"}
_MOST_PLACES = 12


def lines(report: CheckReport) -> list[str]:
    result = [*_Tree(report).lines(""), ""]
    for fix in report.fixes:
        result += [*_fix(fix), ""]
    for number, finding in enumerate(report.findings, 1):
        result += [*_finding(number, finding), ""]
    for note in report.notes:
        result += wrapped(note)
    if report.imports:
        result += wrapped(f"To load it in stock torch, first import {_series([*report.imports])}.")
    if report.ok:
        result += ["The program matches the model:", *(join("  ", w) for w in report.verified)]
        return [*result, style(_conclusion(report), "green")]
    count = plural(len(report.findings), "finding")
    if report.interrupted:
        return [*result, style(f"Interrupted, with {count} so far.", "yellow")]
    silent = " torch.export.export itself raises no error." if report.exported is not None else ""
    if report.fixes:
        silent = f" {_fix_count(report)} made."
    return [*result, join(style(f"{count}.", "red"), silent)]


def _fix_count(report: CheckReport) -> str:
    return "1 fix" if len(report.fixes) == 1 else f"{len(report.fixes)} fixes"


def _conclusion(report: CheckReport) -> str:
    if not report.fixes:
        return "No findings."
    guarded = sum(fix.sort == results.GUARDED for fix in report.fixes)
    if guarded:
        return f"{_fix_count(report)}, {guarded} guarded: the program refuses some inputs."
    return f"{_fix_count(report)}: the program is exact."


def _fix(fix: Fix) -> list[str]:
    sort = style(f"{fix.sort} fix", "green" if fix.sort == results.EXACT else "yellow")
    place = style(f"{_short(fix.file)}:{fix.line}", "cyan") if fix.file else ""
    result: list[str] = [join(sort, "  ", place).rstrip()]
    if fix.code:
        result.append(join("       ", fix.code))
    result += wrapped(fix.description, "   ")
    if fix.condition:
        result += wrapped(f"It holds only if {fix.condition}.", "   ")
    return result


def _library(finding: Finding) -> list[str]:
    way = f", reached from {_short(finding.reached_from)}" if finding.reached_from else ""
    result = wrapped(f"This line is in the library {finding.library}{way}.", "   ")
    if finding.stub:
        result += wrapped(
            "To replace it, complete this as fixes.py and add --import fixes.py:", "   "
        )
        result += [join("       ", line).rstrip() for line in finding.stub.splitlines()]
    return result


def _finding(number: int, finding: Finding) -> list[str]:
    places = [place or "the model itself" for place in finding.places]
    rest = [f"{len(places) - _MOST_PLACES} more"] if len(places) > _MOST_PLACES else []
    result: list[str] = [
        join(f"{number}. ", style(finding.kind, "red"), " in ", style(places[0], "bold"))
    ]
    if finding.file:
        result.append(join("   ", style(f"{_short(finding.file)}:{finding.line}", "cyan")))
    if finding.code:
        result.append(join("       ", finding.code))
    result += wrapped(finding.message, "   ")
    if len(places) > 1:
        result += wrapped(f"Also in {_series([*places[1:_MOST_PLACES], *rest])}.", "   ")
    result += wrapped(f"Fix: {finding.hint}", "   ")
    return result + _library(finding) if finding.library else result


def _series(items: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def _short(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)


class _Tree:
    """Opens only the modules that hold a fault, and folds runs of numbered ones that are alike."""

    def __init__(self, report: CheckReport) -> None:
        self._report = report
        self._children: dict[str, list[str]] = defaultdict(list)
        self._marks: dict[str, dict[int, Finding]] = defaultdict(dict)
        for path in filter(None, report.modules):
            self._children[path.rpartition(".")[0]].append(path)
        for number, finding in enumerate(report.findings, 1):
            for place in finding.places:
                path = place if place in report.modules else re.sub(r"@\d+$", "", place)
                self._marks[path][number] = finding

    def lines(self, path: str, name: str = "", lead: str = "", indent: str = "") -> list[str]:
        verdict = self._report.modules[path]
        title = f"{name} ({self._report.types[path]})" if path else self._report.types[path]
        result: list[str] = [join(lead, title, "  ", style(verdict, _COLOURS.get(verdict, "dim")))]
        runs = self._runs(path)
        for number, finding in self._marks[path].items():
            where = f"[{number}] {os.path.basename(finding.file)}:{finding.line}"
            bar = "│ " if runs else "  "
            result.append(join(indent, bar, style(where, "cyan"), "  ", finding.code).rstrip())
        for run in runs:
            names = [child.rpartition(".")[2] for child in run]
            label = names[0] if len(run) == 1 else f"{names[0]}-{names[-1]}"
            branch, below = ("└─ ", "   ") if run is runs[-1] else ("├─ ", "│  ")
            result += self.lines(run[0], label, indent + branch, indent + below)
        return result

    def _runs(self, path: str) -> list[list[str]]:
        if path and self._report.modules[path] not in (results.FAILS, results.FAILS_THROUGH_CHILD):
            return []

        def likeness(child: str) -> object:
            return self._outline(child) if child.rpartition(".")[2].isdecimal() else child

        return [list(run) for _, run in groupby(self._children[path], likeness)]

    def _outline(self, path: str) -> object:
        inner = [self._outline(child) for child in self._children[path]]
        return self._report.types[path], self._report.modules[path], list(self._marks[path]), inner
