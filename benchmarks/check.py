"""How many export faults `pt2kit.check` finds beside torch's own tools, and what it costs.

python -m benchmarks.check [score] [planted] [MODEL ...]
"""

import contextlib
import copy
import gc
import io
import logging
import os
import re
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
from torch._export.tools import report_exportability
from torch._logging.structured import INTERN_TABLE
from torch.export import Dim

import pt2kit
from benchmarks.timing import in_turns, markdown, ratio, seconds, seconds_alone
from tests import zoo
from tests.cases import export_faults
from tests.export.check import marks, planted

ROUNDS = 5
_LINE = re.compile(r'export_faults\.py(?:", line |, line(?:no)? |:)(\d+)')


def _lines(error):
    """The lines of the model that an error names. Of its traceback, only the innermost counts."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame.lineno for frame in frames if frame.filename == export_faults.__file__]
    return {*own[-1:], *map(int, _LINE.findall(str(error))[-1:])}


# Each tool gives one (module, kind, lines) for each problem that it reports. None is "not said".
def _check(case):
    return [(f.module, f.kind, {f.line}) for f in marks.check(case).findings]


def _export(case):
    try:
        torch.export.export(case.model, case.args, case.kwargs, dynamic_shapes=case.dynamic_shapes)
    except Exception as error:  # noqa: BLE001
        return [(None, None, _lines(error))]
    return []


def _quoted(text):
    """The marked lines that a report quotes without a number."""
    lines = enumerate(Path(export_faults.__file__).read_text().splitlines(), 1)
    return {number for number, line in lines if "# fault:" in line and line.strip() in text}


def _draft_export(case):
    INTERN_TABLE.clear()  # Otherwise only a process's first report can name its files.
    try:
        exported = torch.export.draft_export(
            case.model, case.args, case.kwargs, dynamic_shapes=case.dynamic_shapes
        )
    except Exception as error:  # noqa: BLE001
        return [(None, None, _lines(error))]
    report = exported._report
    texts = (failure.print(report.str_to_filename) for failure in report.failures)
    return [(None, None, {*map(int, _LINE.findall(text)[-1:]), *_quoted(text)}) for text in texts]


def _report_exportability(case):
    errors = report_exportability(case.model, case.args, case.kwargs, strict=False)
    failed = {path: error for path, error in errors.items() if error is not None}
    parents = {path.rpartition(".")[0] for path in failed if path}
    deepest = (
        path
        for path in failed
        if not any(path in ("", other) or other.startswith(f"{path}.") for other in parents)
    )
    return [(path, None, _lines(failed[path])) for path in deepest]


_TOOLS = {
    "`pt2kit.check`": _check,
    "`torch.export.export`": _export,
    "`draft_export`": _draft_export,
    "`report_exportability`": _report_exportability,
}


@contextlib.contextmanager
def _quiet():
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def score() -> str:
    """A tool has noticed as many of a case's faults as it reports problems."""
    total = sum(map(len, export_faults.EXPECTED.values()))
    rows = [
        f"| Tool | Noticed, of {total} | Right module | Right line | Right module, line and kind "
        "| Clean cases reported |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, tool in _TOOLS.items():
        counts = [0] * 5
        for build in export_faults.CASES:
            with _quiet():
                said = tool(build())
            faults = marks.expected(build.__name__)
            counts[0] += min(len(said), len(faults))
            for module, kind, line in faults:
                counts[1] += any(module == m for m, _, _ in said)
                counts[2] += any(line in lines for _, _, lines in said)
                counts[3] += any((module, kind) == (m, k) and line in at for m, k, at in said)
            counts[4] += bool(said and not faults)
        rows.append(f"| {name} | {' | '.join(map(str, counts))} |")
    return "\n".join(rows)


def _both_clocks(work):
    """The seconds that pass, and those that all cores together spend."""
    gc.collect()
    start = time.process_time()
    return seconds(work), time.process_time() - start


def _median(times):
    return f"{statistics.median(times):.1f} s"


def _stock(model, kwargs, shapes):
    with tempfile.TemporaryDirectory() as folder, _quiet():
        path = os.path.join(folder, "model.pt2")
        torch.export.save(torch.export.export(model, (), kwargs, dynamic_shapes=shapes), path)
        torch.export.load(path)


def _warm_up():
    """Whichever ran first would pay for torch's lazy imports."""
    pt2kit.check(torch.nn.Linear(2, 2), (torch.ones(2, 2),), dynamic_shapes=({0: Dim.DYNAMIC},))


def _row(name):
    model, kwargs, findings = zoo.eager(name), zoo.inputs(name), []
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    shapes = dict.fromkeys(kwargs, sizes) if name == "smollm2" else None

    def check():
        findings[:] = pt2kit.check(model, (), kwargs, dynamic_shapes=shapes).findings

    both = {"ours": check, "stock": lambda: _stock(model, kwargs, shapes)}
    measured = in_turns(both, ROUNDS, _both_clocks, warm_up=0)
    ours, our_cores = zip(*measured["ours"], strict=True)
    stock, stock_cores = zip(*measured["stock"], strict=True)
    ratios = ratio(ours, stock), ratio(our_cores, stock_cores)
    return [name, _median(stock), _median(ours), *ratios, len(findings)]


def times(names) -> str:
    _warm_up()
    header = ["Model", "Export, save and load", "`check`", "Ratio", "In processor time", "Findings"]
    return markdown(header, [_row(name) for name in names])


def planted_time() -> str:
    _warm_up()
    model, kwargs, findings = zoo.eager("gpt2"), zoo.inputs("gpt2"), []
    spoiled = copy.deepcopy(model)
    faults = planted.plant(spoiled)

    def check():
        findings[:] = pt2kit.check(spoiled, (), kwargs).findings

    both = {"faulty": check, "clean": lambda: pt2kit.check(model, (), kwargs)}
    faulty, clean = in_turns(both, ROUNDS, seconds_alone, warm_up=0).values()
    named = sum((f.module, f.kind) in faults for f in findings)
    return (
        f"GPT-2 with three planted faults: {len(findings)} findings, {named} of them right, in "
        f"{_median(faulty)}.\nThat is {ratio(faulty, clean)} times the clean model's time."
    )


def table() -> str:
    return "\n\n".join((score(), times(zoo.MODELS), planted_time()))


if __name__ == "__main__":
    asked = sys.argv[1:]
    models = [name for name in asked if name in zoo.MODELS]
    parts = [
        score() if "score" in asked else "",
        times(models) if models else "",
        planted_time() if "planted" in asked else "",
    ]
    print("\n\n".join(filter(None, parts)) or table())
