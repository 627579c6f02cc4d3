"""How many faulty models `export(fix=True)` and `draft_export` turn into a right program.

python -m benchmarks.repair
"""

import collections
import contextlib
import io
import logging
import warnings

import torch

import pt2kit
from benchmarks.timing import markdown
from tests.export.repair import stock

COLUMNS = ("exact", "guarded", "wrong", "no program")


def _ours(case):
    inputs = {"dynamic_shapes": case.dynamic_shapes, "more_inputs": case.more_inputs}
    reports = []
    program = pt2kit.export(
        case.model, case.args, case.kwargs, **inputs, fix=True, on_report=reports.append
    )
    pt2kit.save(program, file := io.BytesIO())
    return file, any(fix.sort == "guarded" for fix in reports[0].fixes)


def _draft(case):
    exported = torch.export.draft_export(
        case.model, case.args, case.kwargs, dynamic_shapes=case.dynamic_shapes
    )
    torch.export.save(exported, file := io.BytesIO())
    return file, False


def _outcome(tool, build):
    """A program is guarded if its maker says so, or if it refused one of the inputs."""
    try:
        file, is_guarded = tool(build())
        file.seek(0)
        exported = torch.export.load(file)
    except Exception:  # noqa: BLE001
        return "no program"
    outcome = stock.outcome(build, exported)
    return "guarded" if is_guarded and outcome == "exact" else outcome


def table():
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    rows = []
    for name, tool in {"`pt2kit.export(fix=True)`": _ours, "`draft_export`": _draft}.items():
        with contextlib.redirect_stderr(io.StringIO()):
            outcomes = {build.__name__: _outcome(tool, build) for build in stock.JUDGED}
        print(name, {case: outcome for case, outcome in outcomes.items() if outcome != "exact"})
        counts = collections.Counter(outcomes.values())
        rows.append([name, *(counts[column] for column in COLUMNS)])
    return markdown([f"Of {len(stock.JUDGED)} faulty models", *COLUMNS], rows)


if __name__ == "__main__":
    print(table())
