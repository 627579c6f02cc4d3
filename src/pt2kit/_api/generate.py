"""pt2kit.generate"""

import os
from collections.abc import Callable, Mapping, Sequence

import torch

from pt2kit._api.capture import Replacement
from pt2kit._api.load import load, load_all
from pt2kit._data.decoder import DECODER, ENCODER, Decoder
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._errors import InputError, listing
from pt2kit._interpret.generate import Prompt, Sampling, continuation, prompted
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.addresses import ByAddress
from pt2kit._ir.select.selection import Selectors
from pt2kit._notices import notify
from pt2kit._report.results.runs import Generation
from pt2kit._runtime.bridge.sources import Loadable
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.probes.capture import Trace
from pt2kit._runtime.stepper import Stepper


def generate(
    program: Loadable | Mapping[str, Program],
    prompt: str | Sequence[int] | None = None,
    *,
    audio: str | os.PathLike[str] | None = None,
    chat: bool = False,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    select: Selectors = (),
    replace: Mapping[str, Replacement] | None = None,
    on_text: Callable[[str], object] | None = None,
    on_step: Callable[[int, Mapping[str, torch.Tensor]], object] | None = None,
    processor: str | None = None,
    device: DeviceLike = None,
) -> Generation:
    """Let a language model continue a text, answer it, or write down a sound.

    Args:
        program: Anything that `load` takes, or what `load_all` gave for an encoder and decoder.
        prompt: A text, or its token ids. If the model has an encoder, that reads it.
        audio: A WAV file, in place of the prompt.
        chat: Put the text in the model's chat template, as a user's turn.
        max_new_tokens: The most tokens to add.
        temperature: Above 0, tokens are sampled. At 0 the likeliest is taken.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the fewest tokens whose probabilities add up to this.
        seed: The seed for sampling.
        select: The selectors of what to capture in the decoder at every step. Each step's `Trace`
            is in the result's `traces`, with the token as its output, unless `on_step` takes them.
        replace: As for `capture`. It applies to the decoder at every step.
        on_text: Is called with each new piece of text.
        on_step: Is called with each new token, and the selected tensors of the call that chose it.
        processor: `hf:ID` or a folder, for an archive that stores no tokenizer.
        device: As for `run`.

    Returns:
        The new text and tokens, and why they end.

    Raises:
        InputError: The program is no language model, or the prompt or an option doesn't fit.
        RunError: A node failed.

    Example:
        written = pt2kit.generate("model.pt2", [1], max_new_tokens=2)
        print(written.ids)
    """
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    given = Prompt(text=prompt, audio=audio, chat=chat, processor=processor)
    main, encoder = decoder_and_encoder(program)
    start = prompted(main, encoder, given, device)
    words, has_words = start.words, start.words.description.text is not None
    decoder = Decoder(Stepper(main, device, select, replace), start.context)
    tokens: list[int] = []
    traces: list[Trace] = []
    guessed = tuple(t.address for t in selection.select(main, select) if t.guessed)
    stream = _TextStream(words, on_text if has_words else None)

    def step(token: int, captured: dict[str, torch.Tensor]) -> None:
        tokens.append(token)
        stream.update(tokens)
        if on_step:
            on_step(token, ByAddress(captured))
        elif select:
            traces.append(Trace(token, ByAddress(captured), {}, ambiguous=guessed, empty=()))

    reason = continuation(decoder, start.start, start.decoding, sampling, max_new_tokens, step)
    stream.update(tokens, is_last=True)
    if reason == "full":
        notify(f"stopped after {len(tokens)} new tokens: the cache or the context is full")
    return Generation(
        text=words.decoded(tokens, special=False) if has_words else None,
        ids=tuple(tokens),
        prompt_ids=tuple(start.ids),
        ended_by=reason,
        traces=tuple(traces),
    )


def decoder_and_encoder(source: Loadable | Mapping[str, Program]) -> tuple[Program, Program | None]:
    if isinstance(source, str | os.PathLike | bytes):
        source = load_all(source)
    if not isinstance(source, Mapping):
        return load(source), None
    if len(source) == 1:
        return next(iter(source.values())), None
    if DECODER not in source:
        raise InputError(f"can't tell which of {listing(source)} generates", "Use --program.")
    return source[DECODER], source.get(ENCODER)


class _TextStream:
    """A character may span tokens, so an unfinished one is held back."""

    def __init__(self, words: StoredProcessor, on_text: Callable[[str], object] | None) -> None:
        self._words = words
        self._on_text = on_text
        self._sent = 0

    def update(self, tokens: list[int], *, is_last: bool = False) -> None:
        if self._on_text is None:
            return
        text = self._words.decoded(tokens, special=False)
        text = text if is_last else text.rstrip("\ufffd")
        if len(text) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)
