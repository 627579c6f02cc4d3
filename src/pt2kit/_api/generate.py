"""pt2kit.generate"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pt2kit._api.load import load
from pt2kit._api.run import runnable_programs
from pt2kit._archive.source import DeviceLike, Loadable
from pt2kit._data.decoder import DECODER, ENCODER, Decoder
from pt2kit._errors import InputError, listing
from pt2kit._interpret.generate import (
    Prompt,
    Prompted,
    continuation,
    long_transcript,
    prompted,
    with_choices,
)
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.addresses import ByAddress
from pt2kit._ir.select.selection import Selectors
from pt2kit._notices import notify
from pt2kit._report.results.runs import Generation
from pt2kit._runtime.calls import caller_of

if TYPE_CHECKING:
    import torch

_UNSETTLED = 4  # characters after a space, which a tokenizer's clean-up may yet remove


def generate(
    program: Loadable | Mapping[str, Program],
    prompt: str | Sequence[int] | None = None,
    *,
    audio: str | os.PathLike[str] | None = None,
    chat: bool = False,
    truncate: bool = False,
    max_new_tokens: int | None = None,
    min_new_tokens: int | None = None,
    num_beams: int | None = None,
    repetition_penalty: float | None = None,
    no_repeat_ngram_size: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    select: Selectors = (),
    replace: Mapping[str, torch.Tensor | Callable[[torch.Tensor], torch.Tensor]] | None = None,
    on_text: Callable[[str], object] | None = None,
    on_step: Callable[[int, Mapping[str, torch.Tensor]], object] | None = None,
    processor: str | None = None,
    device: DeviceLike = None,
) -> Generation:
    """Let a language model continue a text, answer it, or write down a sound.

    An option that is left at None follows the model's own generation config.

    Args:
        program: Anything that `run` takes, or what `load_all` gave for an encoder and decoder.
        prompt: A text, or its token ids. If the model has an encoder, that reads it.
        audio: A WAV file of any length, in place of the prompt.
        chat: Put the text in the model's chat template, as a user's turn.
        truncate: Cut a text that is longer than the model's encoder takes.
        max_new_tokens: The most tokens to add, in each window of a long sound. If the model states
            no length either, 64.
        min_new_tokens: Allow no stop token before this many.
        num_beams: Above 1, search with this many beams. The text then comes all at once.
        repetition_penalty: Above 1, tokens that are in the text already become less likely.
        no_repeat_ngram_size: Let no run of this many tokens come twice. 0 allows any.
        temperature: Above 0, tokens are sampled. At 0 the likeliest is taken.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the fewest tokens whose probabilities add up to this.
        settings: Further generation settings by their names in transformers, such as
            `length_penalty`. None turns one off.
        seed: The seed for sampling.
        select: The selectors of what to capture in the decoder at every step. Each step's `Trace`
            is in the result's `traces`, with the token as its output, unless `on_step` takes them.
        replace: As for `capture`. It applies to the decoder at every step.
        on_text: Is called with each new piece of text.
        on_step: Is called with each new token, and the selected tensors of the call that chose it.
        processor: `hf:ID` or a folder, whose tokenizer and settings replace the archive's.
        device: As for `run`.

    Returns:
        The new text and tokens, and why they end.

    Raises:
        InputError: The program is no language model, the prompt or an option doesn't fit, or
            the model has a setting that can't be applied.
        RunError: A node failed.

    Example:
        written = pt2kit.generate("model.pt2", [1], max_new_tokens=2)
        print(written.ids)
    """
    options = {
        "max_new_tokens": max_new_tokens,
        "min_new_tokens": min_new_tokens,
        "num_beams": num_beams,
        "repetition_penalty": repetition_penalty,
        "no_repeat_ngram_size": no_repeat_ngram_size,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
    }
    choices = dict(settings or {})
    choices |= {name: np.asarray(v).item() for name, v in options.items() if v is not None}
    if max_new_tokens is not None and max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be 1 or more, not {max_new_tokens}")
    given = Prompt(text=prompt, audio=audio, chat=chat, processor=processor, truncate=truncate)
    main, encoder = decoder_and_encoder(program)
    start = prompted(main, encoder, given, device)
    decoding = with_choices(start.decoding, choices)
    has_words = start.words.has("tokenizer")
    stepper = caller_of(main, device, select, replace)
    tokens: list[int] = []
    traces = []
    targets = selection.select(main, select) if select else ()
    guessed = tuple(target.address for target in targets if target.guessed)
    stream = _TextStream(start, on_text if has_words else None)

    def step(token: int, captured: dict[str, torch.Tensor]) -> None:
        tokens.append(token)
        stream.update(tokens)
        if on_step:
            on_step(token, ByAddress(captured))
        elif select:
            from pt2kit._runtime.probes.capture import Trace

            traces.append(Trace(token, ByAddress(captured), {}, ambiguous=guessed, empty=()))

    if start.long_sound is None:
        decoder = Decoder(stepper, start.context, rereads_after=decoding.rereads_after)
        reason = continuation(decoder, start, decoding, step, seed)
    else:
        reason = long_transcript(stepper, encoder, start, decoding, step, seed=seed, device=device)
    stream.update(tokens, is_last=True)
    if reason == "full":
        notify(f"stopped after {len(tokens)} new tokens: the cache or the context is full")
    elif reason == "max_new_tokens" and max_new_tokens is None:
        notify(
            f"stopped at the length limit, after {len(tokens)} new tokens; --max-new-tokens "
            "(max_new_tokens=) sets another"
        )
    return Generation(
        text=start.decoded(tokens) if has_words else None,
        ids=tuple(tokens),
        prompt_ids=tuple(start.ids),
        ended_by=reason,
        traces=tuple(traces),
    )


def decoder_and_encoder(source: Loadable | Mapping[str, Program]) -> tuple[Program, Program | None]:
    if isinstance(source, str | os.PathLike | bytes):
        source = runnable_programs(source)
    if not isinstance(source, Mapping):
        return load(source), None
    if len(source) == 1:
        return next(iter(source.values())), None
    if DECODER not in source:
        raise InputError(f"can't tell which of {listing(source)} generates", "Use --program.")
    return source[DECODER], source.get(ENCODER)


class _TextStream:
    """Holds back what a later token may change: half a character, or a space before a sign."""

    def __init__(self, start: Prompted, on_text: Callable[[str], object] | None) -> None:
        self._start = start
        self._on_text = on_text
        self._sent = 0

    def update(self, tokens: list[int], *, is_last: bool = False) -> None:
        if self._on_text is None:
            return
        text = self._start.decoded(tokens)
        if not is_last:
            text = text.rstrip("\ufffd")
            if (space := text.find(" ", max(0, len(text) - _UNSETTLED))) >= 0:
                text = text[:space]
        if len(text) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)
