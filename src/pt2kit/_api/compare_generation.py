"""pt2kit.compare_generation: a second side follows one side's greedy generation until they part."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, Union

import torch
from msgspec import structs

from pt2kit._api.compare import compare
from pt2kit._api.generate import decoder_and_encoder
from pt2kit._archive.description import Decoding
from pt2kit._archive.source import DeviceLike, Loadable
from pt2kit._data.decoder import Decoder
from pt2kit._errors import InputError, RunError
from pt2kit._interpret.generate import Prompt, Prompted, continuation, prompted, prompted_alike
from pt2kit._ir.program import Program
from pt2kit._judge import verdict
from pt2kit._judge.verdict import failed
from pt2kit._report.results.comparison import Comparison, Discrepancy
from pt2kit._runtime.containers import Inputs, call_of
from pt2kit._runtime.stepper import Stepper

Generator: TypeAlias = Union[Loadable, Mapping[str, Program], torch.nn.Module]  # noqa: UP007


def compare_generation(
    reference: Generator,
    candidate: Generator,
    prompt: str | Sequence[int] | None = None,
    *,
    audio: str | os.PathLike[str] | None = None,
    chat: bool = False,
    max_new_tokens: int = 64,
    processor: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_kl: float | None = None,
    outputs_only: bool = False,
    sensitivity: bool = False,
    device: DeviceLike = None,
) -> Comparison:
    """Find the first step of generation, and the module, at which two language models part.

    The first archive generates greedily, and both sides get each step's inputs. Encoders are
    compared before that. A step differs if a tensor is out of tolerance, or if the other side
    would write another token.

    Args:
        reference: What `generate` takes, or an eager model. One side must be an archive.
        candidate: The same, to be judged against the reference.
        prompt: As for `generate`.
        audio: As for `generate`.
        chat: As for `generate`.
        max_new_tokens: The most steps to compare.
        processor: As for `generate`.
        rtol: As for `compare`.
        atol: As for `compare`.
        min_sqnr: As for `compare`.
        min_agreement: As for `compare`, at each step. Below 1, the tokens may differ.
        max_kl: As for `compare`, at each step. With it, the tokens may differ.
        outputs_only: As for `compare`.
        sensitivity: As for `compare`.
        device: Where programs run.

    Returns:
        The `Comparison` of the first step that differs, whose `step` counts the new tokens from 0
        and is None for the encoder. If all agree, it is that of the last.

    Raises:
        InputError: A side is no language model, or the two don't take the same inputs.

    Example:
        result = pt2kit.compare_generation("model.pt2", "model.pt2", [1], max_new_tokens=2)
        print(result.ok, result.step, result.culprit)
    """
    given = Prompt(text=prompt, audio=audio, chat=chat, processor=processor)
    sides = [
        side if isinstance(side, torch.nn.Module) else decoder_and_encoder(side)
        for side in (reference, candidate)
    ]
    archives = [side for side in sides if isinstance(side, tuple)]
    if not archives:
        raise InputError("generation is compared with an archive on at least one side")
    if len({encoder is None for _, encoder in archives}) > 1:
        raise InputError("only one side has a program for its encoder", "Export both alike.")
    decoder, encoder = archives[0]

    def judged(like: Program, calls: Sequence[Inputs], *, is_plain: bool) -> Comparison:
        one, other = (_part(side, like, is_decoder=like is decoder) for side in sides)
        return compare(
            one,
            other,
            steps=list(calls),
            rtol=rtol,
            atol=atol,
            min_sqnr=min_sqnr,
            min_agreement=min_agreement if like is decoder else None,
            max_kl=max_kl if like is decoder else None,
            outputs_only=is_plain,
            sensitivity=sensitivity and not is_plain,
            device=device,
        )

    start = prompted(decoder, encoder, given, device)
    has_gate = min_agreement is not None or max_kl is not None
    is_by_tokens = has_gate and (rtol, atol, min_sqnr) == (None, None, None)
    # An encoder's program also runs the decoder once, so only its outputs count against it.
    reading = [Inputs((), start.source)]
    if encoder and not is_by_tokens and not judged(encoder, reading, is_plain=True).ok:
        inputs = f"the encoder's reading of {start.phrase}, before the first step"
        found = judged(encoder, reading, is_plain=outputs_only)
        return structs.replace(found, inputs=inputs, step=None)

    minds_tokens = min_agreement == 1 or not has_gate
    rival, gaps = None, []
    if len(archives) == 1:
        gaps.append("the eager model's own text, since it was given the archive's tokens")
    elif minds_tokens:
        rival_start = prompted_alike(start, *archives[1], device)
        rival = _greedy_tokens(archives[1][0], rival_start, max_new_tokens, device)
    if encoder and is_by_tokens:
        gaps.append("the encoder, which has no top class: give a tolerance too")

    def judged_step(calls: Sequence[Inputs]) -> Comparison:
        result = judged(decoder, calls, is_plain=outputs_only)
        if minds_tokens and rival is None and result.agreement not in (None, 1):
            return verdict.failed(
                result, Discrepancy(kind="text", detail="The next token differs.")
            )
        return result

    result = _first_difference(decoder, start, max_new_tokens, device, judged_step, rival)
    return structs.replace(result, uncovered=(*result.uncovered, *gaps))


def _part(
    side: tuple[Program, Program | None] | torch.nn.Module, like: Program, *, is_decoder: bool
) -> Program | torch.nn.Module:
    """The side's decoder or encoder, which is called as `like` is."""
    if isinstance(side, tuple):
        return side[1] if side[1] and not is_decoder else side[0]
    names = {*like.user_inputs, *like.user_outputs}
    if not hasattr(side, "can_generate") or names.isdisjoint(("past_keys_0", "cross_keys_0")):
        return side
    from pt2kit._export.caches import eager_like

    return eager_like(like, side)  # It takes its cache as an object, and not as plain tensors.


_TOKENS_QUOTED = 8


class _Parted(Exception):
    """Ends the generation."""


def _greedy(start: Prompted, most: int) -> Decoding:
    if most < 1:
        raise InputError(f"max_new_tokens must be 1 or more, not {most}")
    if start.long_sound is not None:
        raise InputError("the sound is longer than the model's window", "Compare a part of it.")
    return start.decoding.updated({"max_new_tokens": most, "num_beams": 1, "do_sample": False})


def _greedy_tokens(program: Program, start: Prompted, most: int, device: DeviceLike) -> list[int]:
    """What a program writes alone, with its own cache. It ends early if a step fails."""
    tokens: list[int] = []
    decoding = _greedy(start, most)
    stepper = Stepper(program, device)
    decoder = Decoder(stepper, start.context, rereads_after=decoding.rereads_after)

    def keep(token: int, _: object) -> None:
        tokens.append(token)

    with suppress(RunError):
        continuation(decoder, start, decoding, keep)
    return tokens


def _first_difference(
    program: Program,
    start: Prompted,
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
    decoding = _greedy(start, most)
    decoder = Decoder(stepper, start.context, unjudged.append, rereads_after=decoding.rereads_after)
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
        continuation(decoder, start, decoding, judge)
    step = len(steps) - 1
    if stepper.has_state:
        result = compare([call for calls in steps for call in calls])
        step_of_call = [number for number, calls in enumerate(steps) for _ in calls]
        step = step if result.ok else step_of_call[result.step or 0]
    else:
        result = results[0]
    if rival is not None and texts_differ() and step == len(steps) - 1:
        result = _with_parting(result, start, tokens, rival)
    if result.ok:
        inputs = f"{len(steps)} steps of generation from {start.phrase}, which all agree"
        return structs.replace(result, inputs=inputs)
    inputs = f"step {step} of generation from {start.phrase}, the first that differs"
    if len(steps[0]) > 1:
        inputs += f" (the prompt takes {len(steps[0])} calls, and each is a step below)"
    return structs.replace(result, inputs=inputs, step=step)


def _with_parting(
    result: Comparison, start: Prompted, tokens: Sequence[int], rival: Sequence[int]
) -> Comparison:
    """Says what each side writes. The last of `tokens` is the first that `rival` doesn't have."""

    def quoted(ids: Sequence[int]) -> str:
        if not ids:
            return "nothing"
        has_words = start.words.has("tokenizer")
        return repr(start.words.decoded(ids)) if has_words else str(list(ids))

    step = len(tokens) - 1
    where = f"after {quoted(tokens[:step][-_TOKENS_QUOTED:])}" if step else "at once"
    parting = (
        f"The texts part {where}: the reference writes {quoted(tokens[step:])}, and the candidate "
        f"{quoted(rival[step : step + 1])}."
    )
    if result.ok:
        parting += f" No module is to blame: all {len(result.rows)} tensors are within tolerance."
    return failed(result, Discrepancy(kind="text", detail=parting))
