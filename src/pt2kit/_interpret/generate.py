"""Chooses token after token, until a stop token, the limit, or a full cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from msgspec import Struct

from pt2kit._archive.description import Decoding
from pt2kit._errors import InputError, RunError
from pt2kit._runtime.stepper import Stepper
from pt2kit._data.decoder import Decoder
from pt2kit._ir.program import Program
from pt2kit._notices import notify
from pt2kit._runtime.devices import DeviceLike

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
