"""Shrinks a failing program to a few nodes that still fail."""

import dataclasses
import os
import re
import shlex
import signal
import subprocess
from collections.abc import Callable, Sequence
from typing import TypeVar

from pt2kit._edit.extract import cut
from pt2kit._errors import Error, InputError
from pt2kit._ir.graph import policy
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program, require_program
from pt2kit._notices import advance, notify
from pt2kit._runtime.containers import SAMPLES, Inputs
from pt2kit._runtime.inputs import flat_inputs
from pt2kit._runtime.probes.capture import with_samples
from pt2kit._runtime.tensors import sample_of

_FEW = 256  # steps


def reduce(
    program: Program,
    fails: Callable[[Program], object],
    call: Inputs = SAMPLES,
    *,
    on_smaller: Callable[[Program], object],
) -> Program:
    """A part of the program, as small as can be found, for which `fails` is still true.

    Each part has as its sample inputs the real tensors that reached it. `on_smaller` gets each
    part that is the best so far.
    """
    require_program(program)
    samples = tuple(map(sample_of, flat_inputs(program, call)))
    program = dataclasses.replace(program, read_samples=lambda: samples)
    if not fails(program):
        raise InputError(
            "the whole program passes the test, so there is nothing to reduce",
            "The test must fail on it.",
        )
    search = _Search(program, fails, on_smaller)
    steps = search.restart()
    # A test costs as much as the program that its part is cut from, so that is halved first.
    while len(steps) > _FEW and any(map(search.fails, _halves(steps))):
        steps, before = search.restart(), steps
        if len(steps) >= len(before):  # A part takes along all that its weights go through.
            break
    shrink(steps, search.fails)
    return search.best


def _halves(steps: Sequence[Step]) -> list[Sequence[Step]]:
    """The first half, the second, and the middle one for a failure that needs some of each."""
    half, quarter = len(steps) // 2, len(steps) // 4
    return [steps[:half], steps[half:], steps[quarter:-quarter]]


def _is_removable(step: Step) -> bool:
    """Blocks and size arithmetic follow the nodes that need them."""
    is_block = step.control and step.control.kind == "block"
    is_scalar = step.node.target in policy.SCALAR_FUNCTIONS or step.node.op == "sym_size"
    return not (is_block or is_scalar) and step.scope.runs_once


class _Search:
    def __init__(
        self,
        program: Program,
        fails: Callable[[Program], object],
        on_smaller: Callable[[Program], object],
    ) -> None:
        self._program = self.best = program
        self._fails = fails
        self._on_smaller = on_smaller
        self._results: dict[frozenset[int], bool] = {}
        self._tests = 1
        on_smaller(program)

    def restart(self) -> list[Step]:
        """Cut all further parts from the best so far. Gives the steps that may be dropped."""
        self._program, self._results = self.best, {}
        return [step for step in self.best.flow.steps if _is_removable(step)]

    def fails(self, steps: Sequence[Step]) -> bool:
        indices = frozenset(step.index for step in steps)
        if indices not in self._results:
            part = self._part(steps, indices)
            self._results[indices] = part is not None and bool(self._fails(part))
            self._tests += part is not None
            if part is not None and self._results[indices]:
                self.best = part
                self._on_smaller(part)
            advance(self._tests, None, f"testing, and {len(self.best.flow.steps)} nodes still fail")
        return self._results[indices]

    def _part(self, steps: Sequence[Step], indices: frozenset[int]) -> Program | None:
        """Every result that the part doesn't use itself is an output, so that none is dead code."""
        flow = self._program.flow
        returned = []
        for step in steps:
            for name in filter(flow.is_tensor, step.defines):
                if not any(user.index in indices and user.defines for user in flow.users[name]):
                    returned.append(name)
        if not returned:
            return None
        try:
            part = cut(self._program, set(indices), (), returned)
            return with_samples(self._program, part)
        except Error:
            return None


T = TypeVar("T")


def shrink(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """`fails(items)` is taken to be true. No one item can be dropped from the result.

    Most failures need a few neighbours, so halving from each end finds them in few tests. What
    is left between the two ends is then dropped in ever shorter runs, as in delta debugging.
    """
    kept = list(items)
    kept = kept[: _fewest(len(kept), lambda count: fails(kept[:count]))]
    kept = kept[len(kept) - _fewest(len(kept), lambda count: fails(kept[-count:])) :]
    length = max(1, len(kept) // 2)
    while len(kept) > 1:
        count_before = len(kept)
        start = 0
        while start < len(kept):
            rest = kept[:start] + kept[start + length :]
            if rest and fails(rest):
                kept = rest
            else:
                start += length
        if length == 1 and len(kept) == count_before:
            break
        length = max(1, length // 2)
    return kept


def _fewest(most: int, fails: Callable[[int], bool]) -> int:
    low, high = 1, most
    while low < high:
        middle = (low + high) // 2
        if fails(middle):
            high = middle
        else:
            low = middle + 1
    return high


_EXCEPTION = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception|Failure))\b", re.MULTILINE)


class CommandTest:
    """`{}` in the command stands for the program's file. No shell is used.

    A failure counts if `pattern` is found in its output. Without one, it must have the exit status
    of the first and end in the same Python exception, unless `any_failure`.
    """

    def __init__(
        self, command: str, pattern: re.Pattern[str] | None, timeout: float, any_failure: bool
    ) -> None:
        try:
            self._words = shlex.split(command, posix=os.name != "nt")
        except ValueError as error:
            raise InputError(f"can't split the test command: {error}") from None
        if not any("{}" in word for word in self._words):
            raise InputError("the test command has no {}", "Put {} where the file's path goes.")
        self._pattern = pattern
        self._timeout = timeout
        self._any_failure = any_failure
        self._first: tuple[int, list[str]] | None = None

    def fails(self, path: str) -> bool:
        result = self._run([word.replace("{}", path) for word in self._words])
        if result is None:
            notify(f"a test took over {self._timeout:g} s, and doesn't count as failing")
            return False
        status, output = result
        failure = (status, _EXCEPTION.findall(output)[-1:])
        if self._first is None:
            self._first = failure
            notify(f"at first, the test exits {status}: {output.strip()[-200:]}")
        if status == 0:
            return False
        if self._pattern is not None:
            return self._pattern.search(output) is not None
        return self._any_failure or failure == self._first

    def _run(self, words: list[str]) -> tuple[int, str] | None:
        """The exit status and all that it printed, or None if it took too long."""
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"can't run {words[0]!r}: {error.strerror}") from None
        with process:
            try:
                output = process.communicate(timeout=self._timeout)[0]
            except subprocess.TimeoutExpired:
                return None
            finally:
                if process.returncode is None and hasattr(os, "killpg"):
                    os.killpg(process.pid, signal.SIGKILL)
                elif process.returncode is None:
                    process.kill()
        return process.returncode, output.decode(errors="replace")
