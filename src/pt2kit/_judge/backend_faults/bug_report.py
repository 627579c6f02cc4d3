"""Shrinks a program to a few nodes on which a back end still fails in the same way, and writes
those as a script that needs only torch and the back end.
"""

import dataclasses
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from pt2kit._errors import Error, InputError
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import symbols
from pt2kit._judge.backend_faults import source_code
from pt2kit._judge.backend_faults.search import heeds_its_program
from pt2kit._judge.backend_faults.source_code import TensorSource, literal
from pt2kit._judge.backend_faults.subgraphs import Cutter
from pt2kit._judge.backend_faults.trial import WRONG, Outcome, Trials
from pt2kit._judge.backends.failure import CRASH, REFUSED
from pt2kit._judge.reduce import shrink
from pt2kit._judge.trial_inputs import Trial
from pt2kit._notices import advance
from pt2kit._runtime.tensors import sample_of

_QUIET = """\
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
"""
_EXECUTORCH = """\
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

buffer = to_edge_transform_and_lower(exported{}).to_executorch().buffer
program = Runtime.get().load_program(buffer)
got = program.load_method("forward").execute(args)[-len(expected) :]
"""
# Each sets `got` to the back end's outputs, from `exported` and `args`.
_RUNS = {
    "onnxruntime": """\
import onnxruntime

proto = torch.onnx.export(exported, dynamo=True, verbose=False).model_proto
session = onnxruntime.InferenceSession(proto.SerializeToString())
got = session.run(None, {port.name: x.numpy() for port, x in zip(session.get_inputs(), args)})
""",
    "openvino": """\
import openvino

converted = openvino.convert_model(exported)
compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
feed = dict(zip(exported.graph_signature.user_inputs, args))
got = compiled([feed[port.any_name].contiguous().numpy() for port in compiled.inputs]).to_tuple()
""",
    "executorch": _EXECUTORCH.format(""),
    "xnnpack": "from executorch.backends.xnnpack.partition.xnnpack_partitioner import "
    "XnnpackPartitioner\n" + _EXECUTORCH.format(", partitioner=[XnnpackPartitioner()]"),
    "aoti": """\
import torch._inductor

package = torch._inductor.aoti_compile_and_package(exported)
got = torch._inductor.aoti_load_package(package)(*args)
""",
}
_COMPARISON = """\
assert len(got) == len(expected), "the back end returns another number of outputs"
for theirs, ours in zip(got, expected):
    ours = torch.as_tensor(ours)
    theirs = torch.as_tensor(theirs).to(ours.dtype)
    torch.testing.assert_close(theirs, ours, rtol={rtol:.3g}, atol={atol:.3g}, equal_nan=True)
print("The back end is right.")
"""
_STANDARD = ("base64", "copy", "math", "operator", "os", "pkgutil", "runpy", "sys", "zlib")


class NothingToReduce(InputError):
    """The whole program passes."""


class Failing(Struct, frozen=True, kw_only=True):
    """A program that fails, and how. Its first case is its sample inputs."""

    program: Program
    cases: list[Trial]
    outcome: Outcome


def reduce_on_backend(
    trials: Trials,
    program: Program,
    pattern: re.Pattern[str] | None,
    any_failure: bool,
    on_smaller: Callable[[Program], object],
) -> Failing:
    """`pattern` is searched for in the whole message, and replaces the test for sameness."""
    backend = trials.backend
    checked = trials.check(program)
    given, first = checked.given, checked.outcome
    if first is None:
        raise NothingToReduce(
            f"the whole program passes on {backend.name}, so there is nothing to reduce"
        )
    if not heeds_its_program(trials, first):
        raise InputError(
            f"the back end {backend.name!r} ignores the program that it is given",
            "It must compile each smaller program, or nothing can be reduced.",
        )
    if pattern and not pattern.search(first.detail):
        raise InputError(
            f"the failure doesn't match {pattern.pattern!r}, so there is nothing to reduce",
            f"It is: {first.reason}",
        )
    cases = [given, first.case] if first.case and first.case.label != given.label else [given]
    samples = tuple(map(sample_of, given.leaves))
    whole = dataclasses.replace(program, read_samples=lambda: samples)
    best = Failing(program=whole, cases=cases, outcome=first)
    on_smaller(best.program)
    cutter = Cutter(program, cases)
    operators = {step.node.op for step in cutter.steps}

    def counts(outcome: Outcome) -> bool:
        if pattern:
            return pattern.search(outcome.detail) is not None
        return any_failure or _is_same(first, outcome, operators)

    def fails(steps: Sequence[Step]) -> bool:
        nonlocal best
        size = len(best.program.flow.steps)
        advance(backend.conversions, None, f"testing, and {size} nodes still fail")
        piece = cutter.piece(steps, ())
        if piece is None:
            return False
        try:
            outcome = trials.attempt(piece.program, piece.cases)
        except Error:
            return False  # We can't run it ourselves.
        if outcome is None or not counts(outcome):
            return False
        best = Failing(program=piece.program, cases=piece.cases, outcome=outcome)
        on_smaller(best.program)
        return True

    shrink(cutter.steps, fails)
    return best


def _is_same(first: Outcome, other: Outcome, operators: set[str]) -> bool:
    """The same exception or signal, which names one of the same operators if the first named any.

    The rest of a message has names and sizes that change as the program shrinks.
    """
    if (first.kind, first.stage) != (other.kind, other.stage):
        return False
    if first.kind == WRONG:
        return True
    if first.reason.partition(":")[0] != other.reason.partition(":")[0]:
        return False
    before, now = (operators & set(re.findall(r"(?<=[.:])\w+", o.reason)) for o in (first, other))
    return first.kind == CRASH or not before or not before.isdisjoint(now)


class BugReport(Struct, frozen=True, kw_only=True):
    """`example` are the inputs to export with, and `failing` those to run on.

    Without a `backend`, the script saves the program as repro.pt2.
    """

    program: Program
    example: list[Any]
    failing: list[Any]
    backend: str | None = None
    outcome: Outcome | None = None
    imports: tuple[str, ...] = ()
    rtol: float = 0.0
    atol: float = 0.0


def checked_script(report: BugReport, timeout: float) -> tuple[str, bool]:
    """The script, and whether a run of it failed as the program did.

    It is shortest with made-up tensors. If those don't fail, it carries the real ones.
    """
    real = script(report, source_code.exact)
    if report.outcome is None:
        return real, False
    for text in dict.fromkeys((script(report, source_code.made_up), real)):
        if _fails_alike(text, report.outcome, timeout):
            return text, True
    return real, False


def script(report: BugReport, tensor_source: TensorSource) -> str:
    parts = [
        "torch.manual_seed(0)\n" + "".join(map(_import, report.imports)),
        "\n" + source_code.module_source(report.program, tensor_source) + "\n\n",
        _export(report, tensor_source),
    ]
    if report.backend is None:
        parts.append('torch.export.save(exported, "repro.pt2")\n')
    else:
        parts += [
            "expected = copy.deepcopy(model)(*copy.deepcopy(args))\n",
            _RUNS.get(report.backend) or _own_run(report.backend),
            _COMPARISON.format(rtol=report.rtol, atol=report.atol),
        ]
    body = "\n".join(parts)
    if "unpack(torch." in body:
        body = f"{source_code.UNPACK}\n\n{body}"
    body = f"import torch\n\n{_QUIET if report.backend else ''}{body}"
    imports = [f"import {name}\n" for name in _STANDARD if re.search(rf"\b{name}\.", body)]
    return f"# Reduced by pt2kit, on torch {torch.__version__}.\n{''.join(imports)}\n{body}"


def _export(report: BugReport, tensor_source: TensorSource) -> str:
    def listed(leaves: list[object]) -> str:
        return "(\n" + "".join(f"    {_input(leaf, tensor_source)},\n" for leaf in leaves) + ")"

    lines = ["model = Model().eval()", f"args = {listed(report.example)}"]
    sizes = _dynamic_shapes(report.program)
    if sizes is None:
        lines.append("exported = torch.export.export(model, args)")
    else:
        lines += [
            "AUTO = torch.export.Dim.AUTO",
            f"exported = torch.export.export(model, args, dynamic_shapes={sizes})",
        ]
    if report.failing is not report.example:
        lines.append(f"args = {listed(report.failing)}")
    return "\n".join(lines) + "\n"


def _input(leaf: object, tensor_source: TensorSource) -> str:
    if not isinstance(leaf, torch.Tensor):
        return literal(leaf)
    if leaf.is_contiguous():
        return tensor_source(leaf)
    empty = f"torch.empty_strided({list(leaf.shape)}, {list(leaf.stride())}, dtype={leaf.dtype})"
    return f"{empty}.copy_({tensor_source(leaf)})"


def _dynamic_shapes(program: Program) -> str | None:
    constraints = Constraints.of(program)
    highs = {str(term): high for term, _, high in constraints.ranges if high is not None}
    axes: list[list[str]] = [[] for _ in constraints.specs]
    for position, axis, term in constraints.dims:
        if symbols(term) and constraints.specs[position].kind == "tensor":
            bound = f"(max={int(highs[str(term)])})" if str(term) in highs else ""
            axes[position].append(f"{axis}: AUTO{bound}")
    if not any(axes):
        return None
    entries = (f"{{{', '.join(own)}}}" if own else "None" for own in axes)
    return f"[{', '.join(entries)}]"


def _import(name: str) -> str:
    """The user's own module, which they named on the command line."""
    if name.lower().endswith(".py"):
        return f"runpy.run_path({name!a})\n"
    return f"pkgutil.resolve_name({name!a})\n"


def _own_run(reference: str) -> str:
    place, _, name = reference.rpartition(":")
    if place.lower().endswith(".py"):
        found = f"runpy.run_path({place!a})[{name!a}]"
    else:
        found = f"pkgutil.resolve_name({reference!a})"
    return f"backend = {found}\ngot = backend(exported)(*args)\n"


def _fails_alike(text: str, outcome: Outcome, timeout: float) -> bool:
    with tempfile.TemporaryDirectory(prefix="pt2-") as folder:
        path = Path(folder, "repro.py")
        path.write_text(text, "utf-8")
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            done = subprocess.run(
                [sys.executable, path],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout,
                env=os.environ | {"PYTHONPATH": paths},
                check=False,
            )
        except subprocess.TimeoutExpired:
            return outcome.kind == CRASH
    printed = done.stderr.decode(errors="replace")
    has_raised = "Traceback (most recent call last)" in printed
    if done.returncode == 0 or outcome.kind == CRASH:
        return done.returncode != 0 and not has_raised
    is_wrong = "assert_close(" in printed or "another number of outputs" in printed
    if outcome.kind == REFUSED:
        return not is_wrong and outcome.reason.partition(":")[0] in printed
    return is_wrong
