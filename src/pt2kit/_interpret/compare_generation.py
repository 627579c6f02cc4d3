"""Follows one side's greedy generation with a second side, up to the step at which they part."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import structs

from pt2kit._archive.description import Decoding
from pt2kit._data.decoder import Decoder
from pt2kit._errors import InputError, RunError
from pt2kit._interpret.generate import Prompted, continuation
from pt2kit._ir.program import Program
from pt2kit._judge.input_space import call_of
from pt2kit._judge.verdict import failed
from pt2kit._report.results.comparison import Comparison, Discrepancy
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.stepper import Stepper

_TOKENS_QUOTED = 8


class _Parted(Exception):
    """Ends the generation."""


def _greedy(prompted: Prompted, most: int) -> Decoding:
    if most < 1:
        raise InputError(f"max_new_tokens must be 1 or more, not {most}")
    if prompted.long_sound is not None:
        raise InputError("the sound is longer than the model's window", "Compare a part of it.")
    return prompted.decoding.updated({"max_new_tokens": most, "num_beams": 1, "do_sample": False})


def greedy_tokens(program: Program, prompted: Prompted, most: int, device: DeviceLike) -> list[int]:
    """What a program writes alone, with its own cache. It ends early if a step fails."""
    tokens: list[int] = []
    decoding = _greedy(prompted, most)
    stepper = Stepper(program, device)
    decoder = Decoder(stepper, prompted.context, rereads_after=decoding.rereads_after)

    def keep(token: int, _: object) -> None:
        tokens.append(token)

    with suppress(RunError):
        continuation(decoder, prompted, decoding, keep)
    return tokens


def first_difference(
    program: Program,
    prompted: Prompted,
    most: int,
    device: DeviceLike,
    compare: Callable[[Sequence[Inputs]], Comparison],
    rival: Sequence[int] | None,
) -> Comparison:
    """The comparison of the first step that differs, or else of the last.

    A cache that is an input goes to both sides, so each step is judged alone, as it is made. A
    program that keeps state must be replayed from its start, so its calls are judged at the end.

    Errors that are each within tolerance can still change a token. So a step also differs where
    `rival`, which the other side wrote alone, has another one.
    """
    stepper = Stepper(program, device)
    unjudged: list[list[Any]] = []
    decoding = _greedy(prompted, most)
    decoder = Decoder(
        stepper, prompted.context, unjudged.append, rereads_after=decoding.rereads_after
    )
    steps: list[list[Inputs]] = []
    tokens: list[int] = []
    results: list[Comparison] = []

    def texts_differ() -> bool:
        return rival is not None and tokens != list(rival[: len(tokens)])

    def judge(token: int, _: object) -> None:
        calls = [call_of(program, leaves) for leaves in unjudged]
        unjudged.clear()
        tokens.append(token)
        steps.append(calls if stepper.has_state else [])
        for call in () if stepper.has_state else calls:
            results[:] = [compare([call])]
            if not results[0].ok:
                raise _Parted
        if texts_differ():
            raise _Parted

    with suppress(_Parted):
        continuation(decoder, prompted, decoding, judge)
    step = len(steps) - 1
    if stepper.has_state:
        result = compare([call for calls in steps for call in calls])
        step_of_call = [number for number, calls in enumerate(steps) for _ in calls]
        step = step if result.ok else step_of_call[result.step or 0]
    else:
        result = results[0]
    if rival is not None and texts_differ() and step == len(steps) - 1:
        result = _with_parting(result, prompted, tokens, rival)
    if result.ok:
        inputs = f"{len(steps)} steps of generation from {prompted.phrase}, which all agree"
        return structs.replace(result, inputs=inputs)
    inputs = f"step {step} of generation from {prompted.phrase}, the first that differs"
    if len(steps[0]) > 1:
        inputs += f" (the prompt takes {len(steps[0])} calls, and each is a step below)"
    return structs.replace(result, inputs=inputs, step=step)


def _with_parting(
    result: Comparison, prompted: Prompted, tokens: Sequence[int], rival: Sequence[int]
) -> Comparison:
    """Says what each side writes. The last of `tokens` is the first that `rival` doesn't have."""

    def quoted(ids: Sequence[int]) -> str:
        if not ids:
            return "nothing"
        has_words = prompted.words.has("tokenizer")
        return repr(prompted.words.decoded(ids)) if has_words else str(list(ids))

    step = len(tokens) - 1
    where = f"after {quoted(tokens[:step][-_TOKENS_QUOTED:])}" if step else "at once"
    parting = (
        f"The texts part {where}: the reference writes {quoted(tokens[step:])}, and the candidate "
        f"{quoted(rival[step : step + 1])}."
    )
    if result.ok:
        parting += f" No module is to blame: all {len(result.rows)} tensors are within tolerance."
    return failed(result, Discrepancy(kind="text", detail=parting))
