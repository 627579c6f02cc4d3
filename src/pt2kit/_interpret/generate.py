"""Generation: from a prompt or a sound to the tokens that follow, under the model's settings."""

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct, structs

from pt2kit._archive.description import Decoding, Description, description_of
from pt2kit._archive.source import DeviceLike
from pt2kit._data.decoder import Decoder, encoded
from pt2kit._data.processors.hugging_face import Processor
from pt2kit._data.processors.raw_inputs import longest_text
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._errors import InputError, listing
from pt2kit._interpret.decoding import Captured, OnStep, Reason, Sampler, TokenSearch
from pt2kit._ir.program import Program
from pt2kit._notices import notify
from pt2kit._runtime.arrays import Array, TensorOrArray, to_array
from pt2kit._runtime.artefact import as_input
from pt2kit._runtime.calls import Caller
from pt2kit._runtime.masks import masks_for

_USUAL_NEW_TOKENS = 64  # for a model that states no length
_FOR_SAMPLING = ("top_k", "top_p", "min_p", "typical_p", "top_h", "epsilon_cutoff", "eta_cutoff")
_FRAMES_PER_TIMESTAMP = 2
_FEATURES = "input_features"


class Prompt(Struct, frozen=True, kw_only=True):
    """The options of `generate` that say what the model is given."""

    text: str | Sequence[int] | None
    audio: str | os.PathLike[str] | None
    chat: bool
    processor: str | None
    truncate: bool = False

    def __post_init__(self) -> None:
        if (self.text is None) == (self.audio is None):
            raise InputError("give a prompt or a sound, but not both", "Use --text or --audio.")
        if self.chat and not isinstance(self.text, str):
            raise InputError("chat needs a text as the prompt")


class Prompted(Struct, frozen=True, kw_only=True):
    """`source` has an encoder's inputs, and `context` what its decoder gets at every step.

    For a sound that is longer than the model's window, they are those of the first window, and
    `long_sound` has the whole spectrogram.
    """

    words: Processor | StoredProcessor
    decoding: Decoding
    ids: list[int]
    source: dict[str, Any]
    context: dict[str, Any]
    phrase: str
    long_sound: Array | None = None

    def decoded(self, tokens: Sequence[int]) -> str:
        """Without the special tokens, and without Whisper's timestamps."""
        if (last := self.decoding.no_timestamps_token_id) is not None:
            tokens = [token for token in tokens if token <= last]
        return self.words.decoded(tokens, special=False)


def prompted(
    decoder: Program, encoder: Program | None, prompt: Prompt, device: DeviceLike
) -> Prompted:
    """Tokenise the prompt, and run the encoder if there is one."""
    description = description_of(decoder) or Description()
    words: Processor | StoredProcessor = StoredProcessor(description)
    if prompt.processor:
        from pt2kit._data.processors.describe import model_description

        words, named = Processor(prompt.processor), model_description(prompt.processor)
        if named != Description():  # A folder may hold a tokenizer and no model.
            description = named
    reader = encoder or decoder
    has_encoder = encoder is not None or "decoder_input_ids" in decoder.user_inputs
    decoding = _for_prompt(description.decoding, prompt.text)
    most = None
    if prompt.truncate and has_encoder and isinstance(prompt.text, str):
        most = min(longest_text(reader), words.max_length or decoding.positions or 2**31)
    ids = _ids(words, prompt, most)
    source: dict[str, Any] = {}
    long_sound = None
    if has_encoder:
        if not decoding.opening:
            raise InputError("the archive names no start token", "Add --processor hf:OWNER/NAME.")
        source = _source(reader, words, ids, prompt.audio)
        if _FEATURES in source and source[_FEATURES].shape[-1] > _window(reader):
            long_sound = to_array(source[_FEATURES])
            source = _window_at(reader, long_sound, 0)
    elif prompt.audio is not None:
        raise InputError("the model takes no sound", "Use --text.")
    else:
        decoding = structs.replace(decoding, opening=())
    return Prompted(
        words=words,
        decoding=decoding,
        ids=ids,
        source=source,
        context=encoded(encoder, source, device) if encoder else source,
        phrase=repr(prompt.text if prompt.audio is None else os.fspath(prompt.audio)),
        long_sound=long_sound,
    )


def prompted_alike(
    start: Prompted, decoder: Program, encoder: Program | None, device: DeviceLike
) -> Prompted:
    """The same tokens or sound for another model, which may have no tokenizer of its own."""
    source = _fitted(encoder or decoder, start.source)
    context = encoded(encoder, source, device) if encoder else source
    return structs.replace(start, source=source, context=context)


def _for_prompt(decoding: Decoding, text: object) -> Decoding:
    for prefix, own in decoding.by_prefix.items():
        if isinstance(text, str) and text.startswith(prefix):
            return own
    return decoding


def _ids(words: Processor | StoredProcessor, prompt: Prompt, most: int | None) -> list[int]:
    if not isinstance(prompt.text, str):
        return [] if prompt.text is None else [int(token) for token in prompt.text]
    if prompt.chat:
        return words.ids(words.chat(prompt.text), special=False)
    return words.ids(prompt.text, most=most)


def _source(
    reader: Program,
    words: Processor | StoredProcessor,
    ids: list[int],
    audio: str | os.PathLike[str] | None,
) -> dict[str, TensorOrArray]:
    """The inputs of the encoder, which may be a part of the one program."""
    made: Mapping[str, TensorOrArray]
    if audio is None:
        if len(ids) > longest_text(reader):
            raise InputError(
                f"the text has {len(ids):,} tokens, but the encoder takes {longest_text(reader):,}",
                "--truncate (truncate=True) cuts it.",
            )
        tokens = np.array([ids], np.int64)
        made = {"input_ids": tokens} | masks_for(reader, "input_ids", np.ones_like(tokens))
    else:
        made = words.sound([os.fspath(audio)], whole=True)
    if next(iter(made)) not in reader.user_inputs:
        raise InputError(
            f"the model reads {listing(reader.user_inputs, 2)}, not {next(iter(made))}",
            "Use --text for a text, and --audio for a sound.",
        )
    return _fitted(reader, made)


def _fitted(reader: Program, made: Mapping[str, TensorOrArray]) -> dict[str, TensorOrArray]:
    """Those of the tensors that the program takes, in its dtypes."""
    dtypes = {p.name: p.spec.dtype for p in reader.inputs if p.name in made}
    return {name: as_input(reader, made[name], dtypes[name]) for name in made if name in dtypes}


def _window(reader: Program) -> int:
    """How many frames of a spectrogram the encoder hears at once."""
    frames = next(port.spec.shape[-1] for port in reader.inputs if port.name == _FEATURES)
    return frames if isinstance(frames, int) else 2**31


def _window_at(reader: Program, sound: Array, frame: int) -> dict[str, TensorOrArray]:
    window = _window(reader)
    part = sound[..., frame : frame + window]
    features = np.pad(part, ((0, 0), (0, 0), (0, window - part.shape[-1])))
    mask = np.arange(window)[None] < part.shape[-1]
    return _fitted(reader, {_FEATURES: features, "attention_mask": mask})


def with_choices(decoding: Decoding, choices: Mapping[str, object]) -> Decoding:
    """The model's settings under the caller's. Raises if they can't all be followed."""
    implied: dict[str, object] = {}
    if choices.get("temperature") is not None:
        implied["do_sample"] = bool(choices["temperature"])
    if (implied | dict(choices)).get("do_sample"):
        implied["num_beams"] = 1
    elif choices.get("num_beams") not in (None, 1):
        implied["do_sample"] = False
    decoding = decoding.updated(implied | dict(choices))
    if not decoding.temperature:
        decoding = structs.replace(decoding, do_sample=False)
    if not decoding.do_sample and (choices.get("top_k") or choices.get("top_p") not in (None, 1)):
        raise InputError("top_k and top_p go with sampling", "Give a temperature, such as 1.")
    if decoding.do_sample and decoding.num_beams > 1:
        raise InputError(
            "pt2kit can't apply do_sample together with num_beams",
            "Give --num-beams 1 to sample, or --temperature 0 to search.",
        )
    for name in decoding.unapplied:
        if decoding.do_sample or name not in _FOR_SAMPLING:
            raise InputError(
                f"pt2kit can't apply the model's generation setting {name!r}",
                f"To generate without it, add --set {name}=null, or settings={{{name!r}: None}}.",
            )
    return decoding


def continuation(
    decoder: Decoder, start: Prompted, decoding: Decoding, on_step: OnStep, seed: int = 0
) -> Reason:
    """Gives `on_step` each new token, with what the call that chose it captured."""
    return _search(decoder, start, decoding, seed).run(decoder, on_step)


def _search(decoder: Decoder, start: Prompted, decoding: Decoding, seed: int) -> TokenSearch:
    if not decoder.has_cache:
        notify(
            "the program has no cache, so it reads the whole text again for each token, "
            "which is slow; `pt2 export --cache` makes one"
        )
    tokens = [] if start.source else list(start.ids)
    for choices in decoding.opening:
        if len(choices) > 1:  # Whisper names the language that it hears.
            scores = decoder.read(tokens[decoder.length :])[0]
            if max(choices) >= len(scores):
                raise InputError(f"the archive opens with token {max(choices)} of {len(scores)}")
            tokens.append(choices[int(scores[list(choices)].argmax())])
        elif not (decoding.return_timestamps and choices[0] == decoding.no_timestamps_token_id):
            tokens.append(choices[0])
    most = decoding.max_new_tokens or decoding.max_length - len(tokens)
    if most < 1 and _FEATURES in start.source:  # A transcript isn't cut at a length of our own.
        most = decoding.positions - len(tokens)
    return TokenSearch(
        decoding=decoding,
        start=tokens,
        source=start.ids,
        most=most if most > 0 else _USUAL_NEW_TOKENS,
        sampler=Sampler(seed),
    )


def long_transcript(
    stepper: Caller,
    encoder: Program | None,
    start: Prompted,
    decoding: Decoding,
    on_step: OnStep,
    *,
    seed: int,
    device: DeviceLike,
) -> Reason:
    """Writes down a sound window by window, as Whisper's authors do.

    The model marks each passage with its times. A passage that the window's end cut off is
    dropped, and the next window starts where that one began.
    """
    reader, sound = encoder or stepper.program, start.long_sound
    assert sound is not None
    if decoding.no_timestamps_token_id is None:
        notify("the model writes no timestamps, so a word between two windows may be misheard")
    decoding = structs.replace(decoding, return_timestamps=True)
    decoder = Decoder(stepper, start.context)
    search = _search(decoder, start, decoding, seed)  # The first window settles the language.
    frame = 0
    ending: Reason = "stop token"
    steps: list[tuple[int, Captured]] = []
    while frame < sound.shape[-1]:
        if frame:
            source = _window_at(reader, sound, frame)
            decoder = Decoder(stepper, encoded(encoder, source, device) if encoder else source)
        steps.clear()
        reason = search.run(decoder, lambda *step: steps.append(step))
        if steps[-1][0] in decoding.stop:
            steps.pop()
        count, heard = _whole_passages([token for token, _ in steps], decoding)
        for step in steps[:count]:
            on_step(*step)
        if not heard and reason != "stop token":
            ending = reason
        frame += heard or _window(reader)
    return ending


def _whole_passages(tokens: list[int], decoding: Decoding) -> tuple[int, int]:
    """How many of a window's tokens to keep, and the frames that they cover: 0 for all."""
    if decoding.no_timestamps_token_id is None:
        return len(tokens), 0
    first = decoding.no_timestamps_token_id + 1
    is_time = [token >= first for token in tokens]
    joints = [n for n, pair in enumerate(pairwise(is_time)) if all(pair)]
    if not joints or is_time[-2:] == [False, True]:  # A lone time at the end means silence.
        return len(tokens), 0
    return joints[-1] + 2, (tokens[joints[-1]] - first) * _FRAMES_PER_TIMESTAMP
