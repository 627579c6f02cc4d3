"""A text, token ids or a sound, as what a decoder starts from."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from msgspec import Struct, structs

from pt2kit._archive.description import Decoding, Description
from pt2kit._errors import InputError, listing
from pt2kit._data.decoder import encoded
from pt2kit._runtime.masks import masks_for
from pt2kit._archive.part_inputs_hub_description import description_of
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._ir.program import Program
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.tensors import torch_constant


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
