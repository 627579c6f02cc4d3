"""pt2kit.compare_generation"""

import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias, Union

import torch
from msgspec import structs

from pt2kit._api.compare import compare
from pt2kit._api.generate import decoder_and_encoder
from pt2kit._errors import InputError
from pt2kit._interpret.compare_generation import first_difference, greedy_tokens
from pt2kit._interpret.generate import Prompt, prompted, prompted_alike
from pt2kit._ir.program import Program
from pt2kit._judge import verdict
from pt2kit._report.results.comparison import Comparison, Discrepancy
from pt2kit._runtime.bridge.sources import Loadable
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.devices import DeviceLike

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
        rival = greedy_tokens(archives[1][0], rival_start, max_new_tokens, device)
    if encoder and is_by_tokens:
        gaps.append("the encoder, which has no top class: give a tolerance too")

    def judged_step(calls: Sequence[Inputs]) -> Comparison:
        result = judged(decoder, calls, is_plain=outputs_only)
        if minds_tokens and rival is None and result.agreement not in (None, 1):
            return verdict.failed(
                result, Discrepancy(kind="text", detail="The next token differs.")
            )
        return result

    result = first_difference(decoder, start, max_new_tokens, device, judged_step, rival)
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
