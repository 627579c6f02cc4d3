"""Generation: from a prompt, token after token, until a stop token, the limit or a full cache."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from msgspec import Struct, structs

from pt2kit._archive.description import Decoding, Description, description_of
from pt2kit._data.decoder import Decoder, encoded
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._errors import InputError, RunError, listing
from pt2kit._ir.program import Program
from pt2kit._notices import notify
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.masks import masks_for
from pt2kit._runtime.tensors import torch_constant

Reason = Literal["stop token", "max_new_tokens", "full"]


class Sampling(Struct, frozen=True):
    """A temperature of 0 takes the likeliest token."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.temperature >= 0 or not 0 < self.top_p <= 1:
            raise InputError("temperature must be 0 or more, and top_p above 0 and at most 1")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k must be 1 or more, not {self.top_k}")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise InputError("top_k and top_p go with sampling", "Give a temperature, such as 1.")

    def pick(self, scores: torch.Tensor, generator: torch.Generator) -> int:
        if not self.temperature:
            return int(scores.argmax())
        scores = scores / self.temperature
        if self.top_k:
            least = scores.topk(min(self.top_k, len(scores))).values[-1]
            scores = scores.masked_fill(scores < least, -torch.inf)
        if self.top_p < 1:
            chances, order = scores.softmax(0).sort(descending=True)
            scores[order[chances.cumsum(0) - chances >= self.top_p]] = -torch.inf
        return int(torch.multinomial(scores.softmax(0), 1, generator=generator))


def continuation(
    decoder: Decoder,
    prompt: Sequence[int],
    decoding: Decoding,
    sampling: Sampling,
    most: int,
    on_step: Callable[[int, dict[str, torch.Tensor]], object],
) -> Reason:
    """Gives `on_step` each new token, with what the call that chose it captured."""
    if most < 1:
        raise InputError(f"max_new_tokens must be 1 or more, not {most}")
    if not decoder.has_cache:
        notify(
            "the program has no cache, so it reads the whole text again for each token, "
            "which is slow; `pt2 export --cache` makes one"
        )
    unread, length = list(prompt), len(prompt) + len(decoding.opening)
    capacity = min(filter(None, (decoder.capacity, decoding.positions)), default=None)
    if not length:
        raise InputError("the prompt is empty", "Give --text some words.")
    if capacity and length > capacity:
        raise InputError(
            f"the prompt has {length} tokens, but the program holds {capacity}", "Shorten it."
        )
    for choices in decoding.opening:
        if len(choices) == 1:
            unread.append(choices[0])
        else:
            scores = decoder.read(unread)[0]
            if max(choices) >= len(scores):
                raise InputError(f"the archive opens with token {max(choices)} of {len(scores)}")
            unread = [choices[int(scores[list(choices)].argmax())]]
    generator = torch.Generator().manual_seed(sampling.seed)
    for step in range(most):
        if capacity and length + step > capacity:
            return "full"
        scores, captured = decoder.read(unread)
        if scores.max().isnan():
            raise RunError(f"the scores of step {step} hold NaN")
        banned = (*decoding.never, *(() if step else decoding.never_first))
        if banned:
            scores = scores.clone()
            scores[[token for token in banned if 0 <= token < len(scores)]] = -torch.inf
        token = sampling.pick(scores, generator)
        on_step(token, captured)
        if token in decoding.stop:
            return "stop token"
        unread = [token]
    return "max_new_tokens"


class Prompt(Struct, frozen=True, kw_only=True):
    """The options of `generate` that say what the model is given."""

    text: str | Sequence[int] | None
    audio: str | os.PathLike[str] | None
    chat: bool
    processor: str | None

    def __post_init__(self) -> None:
        if (self.text is None) == (self.audio is None):
            raise InputError("give a prompt or a sound, but not both", "Use --text or --audio.")
        if self.chat and not isinstance(self.text, str):
            raise InputError("chat needs a text as the prompt")


class Prompted(Struct, frozen=True, kw_only=True):
    """`source` has an encoder's inputs, and `context` what its decoder gets at every step."""

    words: StoredProcessor
    decoding: Decoding
    ids: list[int]
    source: dict[str, Any]
    context: dict[str, Any]
    phrase: str

    @property
    def start(self) -> list[int]:
        """The tokens that the decoder reads first."""
        return [] if self.source else self.ids


def prompted(
    decoder: Program, encoder: Program | None, prompt: Prompt, device: DeviceLike
) -> Prompted:
    """Tokenise the prompt, and run the encoder if there is one."""
    description = description_of(decoder) or Description()
    if prompt.processor:
        from pt2kit._data.processors.describe import describe

        description = describe(prompt.processor)
    words, decoding = StoredProcessor(description), description.decoding
    ids = _ids(words, prompt)
    source: dict[str, Any] = {}
    if encoder or "decoder_input_ids" in decoder.user_inputs:
        if not decoding.opening:
            raise InputError("the archive names no start token", "Add --processor hf:OWNER/NAME.")
        source = _source(encoder or decoder, words, ids, prompt.audio)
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
    )


def prompted_alike(
    start: Prompted, decoder: Program, encoder: Program | None, device: DeviceLike
) -> Prompted:
    """The same tokens or sound for another model, which may have no tokenizer of its own."""
    source = _fitted(encoder or decoder, start.source)
    context = encoded(encoder, source, device) if encoder else source
    return structs.replace(start, source=source, context=context)


def _ids(words: StoredProcessor, prompt: Prompt) -> list[int]:
    if not isinstance(prompt.text, str):
        return [] if prompt.text is None else [int(token) for token in prompt.text]
    if prompt.chat:
        return words.ids(words.chat(prompt.text), special=False)
    return words.ids(prompt.text)


def _source(
    reader: Program, words: StoredProcessor, ids: list[int], audio: str | os.PathLike[str] | None
) -> dict[str, Any]:
    """The inputs of the encoder, which may be a part of the one program."""
    if audio is None:
        tokens = torch.tensor([ids], dtype=torch.int64)
        made = {"input_ids": tokens} | masks_for(reader, "input_ids", torch.ones_like(tokens))
    else:
        made = words.sound([os.fspath(audio)])
    if next(iter(made)) not in reader.user_inputs:
        raise InputError(
            f"the model reads {listing(reader.user_inputs, 2)}, not {next(iter(made))}",
            "Use --text for a text, and --audio for a sound.",
        )
    return _fitted(reader, made)


def _fitted(reader: Program, made: dict[str, Any]) -> dict[str, Any]:
    """Those of the tensors that the program takes, in its dtypes."""
    dtypes = {p.name: torch_constant(str(p.spec.dtype)) for p in reader.inputs if p.name in made}
    return {name: tensor.to(dtypes[name]) for name, tensor in made.items() if name in dtypes}
