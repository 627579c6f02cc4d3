"""The faults that a case is marked with, and a check of a case."""

import inspect
import io
import re
from pathlib import Path

import pytest
import torch

import pt2kit
from tests.cases import export_faults
from tests.export.repair import stock

_MARK = re.compile(r"# fault: (\S+)")


def check(case, **options):
    inputs = {"dynamic_shapes": case.dynamic_shapes, "more_inputs": case.more_inputs}
    report = pt2kit.check(case.model, case.args, case.kwargs, **inputs | options)
    assert not any("stopped early" in note for note in report.notes), report.notes
    return report


def skip_if_torch_gets_it_right(build, report):
    """A torch newer than those that the cases were marked on may have fixed a fault of its own."""
    if not report.ok or torch.__version__ < "2.15":
        return
    case = build()
    exported = torch.export.export(
        case.model, case.args, case.kwargs, dynamic_shapes=case.dynamic_shapes
    )
    torch.export.save(exported, file := io.BytesIO())
    file.seek(0)
    if stock.outcome(build, torch.export.load(file)) == "exact":
        pytest.skip("stock torch gives a right program, so this is no fault")


def found(report):
    return sorted((finding.module, finding.kind, finding.line) for finding in report.findings)


def marked(item):
    """(kind, line) for each marker in a class or function."""
    lines, first = inspect.getsourcelines(item)
    return [(m[1], first + i) for i, text in enumerate(lines) if (m := _MARK.search(text))]


def expected(name):
    """(module, kind, line) for each fault of one of `export_faults.CASES`."""
    lines = Path(export_faults.__file__).read_text().splitlines()
    start = lines.index(f"# ---- case: {name}") + 1
    end = next(i for i in range(start, len(lines)) if lines[i].startswith("# ----"))
    marks = {m[1]: i + 1 for i in range(start, end) if (m := _MARK.search(lines[i]))}
    return sorted((module, kind, marks[kind]) for module, kind in export_faults.EXPECTED[name])
