"""Holds a repaired program, as stock torch loads it, against the untouched eager model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from msgspec import Struct

from pt2kit._check.advice import describe
from pt2kit._check.case import Case
from pt2kit._check.sizes import resized, with_other_values
from pt2kit._check.subject import Inputs
from pt2kit._check.verify.reload import round_trip
from pt2kit._check.verify.trials import is_refusal
from pt2kit._eager.snapshot import Snapshot
from pt2kit._eager.values import comparable, difference
from pt2kit._repair import source
from pt2kit._repair.attempt import Attempt
from pt2kit._repair.plain import plain, restored
from pt2kit._repair.rewrites import SourceRewrite
from pt2kit._torch.pytree import tree_map

Calls = Sequence[Inputs]  # one after another, from the model's first state
_SCALES = {"negated": -1, "scaled by 0.01": 0.01, "scaled by 30": 30}
_FARTHEST = 600  # the largest size tried only because a guard names it
_STATEFUL_CALLS = 12


class Verdict(Struct):
    """`problem` is '' if the program was never wrong. It may have `refused` some runs."""

    problem: str = ""
    verified: list[str] = []
    refused: dict[str, str] = {}


class RepairTrial:
    """`is_repeatable` is false for a model that uses the clock or Python's random numbers."""

    def __init__(self, case: Case, *, is_repeatable: bool) -> None:
        self._case, self._is_repeatable = case, is_repeatable
        self._expected: dict[str, list[Any] | None] = {}

    def verdict(self, attempt: Attempt) -> Verdict:
        """The example must pass, also when repeated. Any other run must pass or be refused."""
        if attempt.failed:
            return Verdict(f"export fails: {describe(attempt.exported)}")
        loaded = round_trip(attempt.exported, [cell.tensor for cell in self._case.eager.written])
        if isinstance(loaded, Exception):
            return Verdict(f"the program doesn't survive save and load: {describe(loaded)}")
        module, verdict = loaded.module(), Verdict()
        first_state = Snapshot(module) if self._is_stateful(attempt) else None
        for when, calls in self._runs(attempt):
            if when not in self._expected:
                self._expected[when] = self._eager(calls)
            expected = self._expected[when]
            if expected is None:
                continue
            if first_state:
                first_state.restore()
            got = self._program(module, calls)
            is_example = all(inputs is self._case.eager.inputs for inputs in calls)
            if isinstance(got, Exception):
                if is_example or not _is_refusal(got):
                    return Verdict(f"the program fails {when}: {describe(got)}")
                verdict.refused[when] = describe(got)
            elif problem := difference(expected, got):
                return Verdict(f"the program is wrong {when}: {problem}")
            else:
                verdict.verified.append(when)
        verdict.verified.append("after save and load")
        return verdict

    def other_arm_agrees(self, rewrite: SourceRewrite, negated: Attempt) -> bool:
        """Whether model and program agree when both are forced the other way at a branch."""
        calls = [self._case.eager.inputs]
        with source.in_use([rewrite], as_eager=True):
            expected = self._eager(calls)
        if expected is None or negated.failed:
            return False
        got = self._program(negated.exported.module(), calls)
        self._case.subject.reset()  # This program shares the model's buffers.
        return not isinstance(got, Exception) and not difference(expected, got)

    def model_takes(self, inputs: Inputs) -> bool:
        return self._eager([inputs]) is not None

    def _is_stateful(self, attempt: Attempt) -> bool:
        return bool(attempt.kept or self._case.eager.written or self._case.eager.changes)

    def _runs(self, attempt: Attempt) -> Iterator[tuple[str, Calls]]:
        case, example = self._case, self._case.eager.inputs
        varied = _on_tensors(example, with_other_values)
        yield example.when, [example]
        if self._is_repeatable:
            yield "on a second call", [example, example]
            if self._is_stateful(attempt):
                yield f"over {_STATEFUL_CALLS} calls", [example, varied] * (_STATEFUL_CALLS // 2)
        yield from ((run.inputs.when, [run.inputs]) for run in case.more)
        yield varied.when, [varied]
        if any(_is_float(leaf) for leaf in Inputs(*plain(example.copied())).leaves()):
            for name, scale in _SCALES.items():
                yield f"on inputs {name}", [_scaled(example, scale)]
        cuts = [each.cut for each in attempt.assumptions if each.cut]
        for size in case.sizes:
            lengths = size.others()[:3] + ([1] if size.low <= 1 else [])
            lengths += [
                c.witnesses[0] for c in cuts if c.size is size and c.witnesses[0] < _FARTHEST
            ]
            for length in dict.fromkeys(lengths):
                inputs = resized(example, {size: length})
                yield inputs.when, [inputs]

    def _eager(self, calls: Calls) -> list[Any] | None:
        subject, results = self._case.subject, []
        subject.reset()
        try:
            for inputs in calls:
                args, kwargs = inputs.copied()
                with subject.running():
                    output = subject.model(*args, **kwargs)
                results += comparable(plain((output, args, kwargs)))
        except Exception:  # noqa: BLE001  The model need not take what we made up.
            return None
        finally:
            subject.reset()
        return results

    def _program(self, module: Any, calls: Calls) -> list[Any] | Exception:
        self._case.subject.reset()
        results = []
        try:
            for inputs in calls:
                args, kwargs = plain(inputs.copied())
                results += comparable((module(*args, **kwargs), args, kwargs))
        except Exception as error:  # noqa: BLE001
            return error
        return results


def _is_refusal(error: Exception) -> bool:
    return is_refusal(error) or str(error).startswith("Runtime assertion failed")


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def _on_tensors(inputs: Inputs, change: Callable[[Inputs], Inputs]) -> Inputs:
    """Apply a change of inputs also to the tensors inside classes that torch can't open."""
    given = inputs.args, inputs.kwargs
    changed = change(Inputs(*plain(given)))
    rebuilt = restored(given, (changed.args, changed.kwargs), lambda tensor: tensor.numpy())
    return Inputs(rebuilt[0], rebuilt[1], changed.when)


def _scaled(inputs: Inputs, scale: float) -> Inputs:
    def change(leaf: Any) -> Any:
        return leaf.detach() * scale if _is_float(leaf) else leaf

    return _on_tensors(inputs, lambda own: Inputs(*tree_map(change, (own.args, own.kwargs))))
