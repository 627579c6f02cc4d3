"""An archive's decoder reads a text with its own cache, after its encoder if it has one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from pt2kit._data.decoder import ENCODER, Decoder, encoded
from pt2kit._ir.program import Program
from pt2kit._runtime.arrays import is_tensor
from pt2kit._runtime.artefact import as_input
from pt2kit._runtime.calls import caller_of

_LONGEST_PROMPT = 4


class TextToRead(Struct, frozen=True, kw_only=True):
    """`source` has the encoder's inputs, or else those of the decoder that stay the same.

    After `tokens`, the decoder samples its own until there are `length`.
    """

    source: dict[str, Any]
    ids: str
    tokens: list[int]
    length: int


def scores_along(
    programs: Mapping[str, Program], reading: TextToRead, device: str | None = None
) -> tuple[list[int], torch.Tensor]:
    """The whole text, and the scores after each of its tokens. The first program is the decoder."""
    main, encoder = next(iter(programs.values())), programs.get(ENCODER)
    source = {
        name: as_input(main, value) if is_tensor(value) else value
        for name, value in reading.source.items()
    }
    context = encoded(encoder, source, device) if encoder else source
    tokens, rows, generator = list(reading.tokens), [], np.random.default_rng(0)
    for count in range(1, reading.length + 1):
        if count <= _LONGEST_PROMPT:  # A prompt goes in at once, which takes other kernels.
            decoder = Decoder(caller_of(main, device), context, ids=reading.ids)
        if count > (decoder.capacity or count):
            break
        rows.append(np.asarray(decoder.read(tokens[decoder.length : count])[0]))
        if count == len(tokens):  # The highest of scores with Gumbel noise is a sample.
            tokens.append(int((rows[-1] + generator.gumbel(size=len(rows[-1]))).argmax()))
    return tokens[: len(rows)], torch.from_numpy(np.stack(rows))[None]
