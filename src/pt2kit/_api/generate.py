"""pt2kit.generate"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from msgspec import structs

from pt2kit._api.capture import Replacement
from pt2kit._api.load import load, load_all
from pt2kit._bridge.sources import Loadable
from pt2kit._errors import InputError, listing
from pt2kit._generate.decoder import Decoder
from pt2kit._generate.loop import DECODER, ENCODER, Sampling, continuation, encoded
from pt2kit._generate.stepping import Stepper
from pt2kit._inputs.hub.description import Description, description_of
from pt2kit._inputs.hub.stored import StoredProcessor
from pt2kit._ir import selection
from pt2kit._ir.addresses import ByAddress
from pt2kit._ir.program import Program
from pt2kit._ir.selection import Selectors
from pt2kit._notices import notify
from pt2kit._results.generation import Generation
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.tensors import torch_constant
from pt2kit._runtime.trace import Trace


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
    if max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be 1 or more, not {max_new_tokens}")
    if (prompt is None) == (audio is None):
        raise InputError("give a prompt or a sound, but not both", "Use --text or --audio.")
    main, encoder = decoder_and_encoder(program)
    description = description_of(main) or Description()
    if processor:
        from pt2kit._inputs.hub.describing import describe

        description = describe(processor)
    words = StoredProcessor(description)
    ids = _prompt_ids(words, prompt, chat)
    context: dict[str, Any] = {}
    decoding = description.decoding
    if encoder or "decoder_input_ids" in main.user_inputs:
        if not decoding.opening:
            raise InputError("the archive names no start token", "Add --processor hf:OWNER/NAME.")
        context = _source(encoder or main, words, ids, audio)
        context = encoded(encoder, context, device) if encoder else context
    elif audio is not None:
        raise InputError("the model takes no sound", "Use --text.")
    else:
        decoding = structs.replace(decoding, opening=())
    decoder = Decoder(Stepper(main, device, select, replace), context)
    tokens: list[int] = []
    traces: list[Trace] = []
    guessed = tuple(t.address for t in selection.select(main, select) if t.guessed)
    stream = _TextStream(words, on_text if description.text else None)

    def step(token: int, captured: dict[str, torch.Tensor]) -> None:
        tokens.append(token)
        stream.update(tokens)
        if on_step:
            on_step(token, ByAddress(captured))
        elif select:
            traces.append(Trace(token, ByAddress(captured), {}, ambiguous=guessed, empty=()))

    start = () if context else ids
    reason = continuation(decoder, start, decoding, sampling, max_new_tokens, step)
    stream.update(tokens, is_last=True)
    if reason == "full":
        notify(f"stopped after {len(tokens)} new tokens: the cache or the context is full")
    return Generation(
        text=words.decoded(tokens, special=False) if description.text else None,
        ids=tuple(tokens),
        prompt_ids=tuple(ids),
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


def _prompt_ids(
    words: StoredProcessor, prompt: str | Sequence[int] | None, chat: bool
) -> list[int]:
    if isinstance(prompt, str):
        return words.ids(words.chat(prompt), special=False) if chat else words.ids(prompt)
    if chat:
        raise InputError("chat needs a text as the prompt")
    return [] if prompt is None else [int(token) for token in prompt]


def _source(
    reader: Program, words: StoredProcessor, ids: list[int], audio: str | os.PathLike[str] | None
) -> dict[str, Any]:
    """The inputs of the encoder, which may be a part of the one program."""
    if audio is None:
        tokens = torch.tensor([ids], dtype=torch.int64)
        made = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    else:
        made = words.sound([os.fspath(audio)])
    if next(iter(made)) not in reader.user_inputs:
        raise InputError(
            f"the model reads {listing(reader.user_inputs, 2)}, not {next(iter(made))}",
            "Use --text for a text, and --audio for a sound.",
        )
    dtypes = {p.name: torch_constant(str(p.spec.dtype)) for p in reader.inputs if p.name in made}
    return {name: tensor.to(dtypes[name]) for name, tensor in made.items() if name in dtypes}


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
