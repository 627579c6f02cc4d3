"""Chooses tokens from a decoder's scores: the likeliest, a sample, or the best of several beams.

The rules of a `Decoding` apply in the order in which transformers applies them.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from pt2kit._archive.description import Decoding
from pt2kit._data.decoder import Decoder
from pt2kit._errors import InputError, RunError
from pt2kit._runtime.arrays import Array, softmax

Reason = Literal["stop token", "max_new_tokens", "full"]
Captured = dict[str, Any]
OnStep = Callable[[int, Captured], object]


class Sampler:
    """Draws the tokens that `torch.multinomial` does on the CPU after `torch.manual_seed`.

    So an archive, its artefact and transformers sample the same text. Each token gets a waiting
    time, from an exponential distribution whose rate is its chance, and the soonest is drawn.
    """

    def __init__(self, seed: int) -> None:
        self._twister = np.random.RandomState(seed % 2**32)  # It is seeded as torch's own is.

    def draw(self, chances: Array) -> int:
        high, low = self._twister.randint(2**32, size=(len(chances), 2), dtype=np.uint32).T
        tokens = np.flatnonzero(chances)
        uniform = ((high[tokens] % 2**21) * 2.0**32 + low[tokens]) / 2.0**53
        return int(tokens[(chances[tokens] / -np.log1p(-uniform)).argmax()])


class TokenSearch(Struct, frozen=True, kw_only=True):
    """The search for at most `most` tokens after `start`. `source` has the prompt's own tokens."""

    decoding: Decoding
    start: Sequence[int]
    source: Sequence[int]
    most: int
    sampler: Sampler

    def run(self, decoder: Decoder, on_step: OnStep) -> Reason:
        """Gives `on_step` each new token, with what the call that chose it captured."""
        capacity = min(filter(None, (decoder.capacity, self.decoding.positions)), default=None)
        if not self.start:
            raise InputError("the prompt is empty", "Give --text some words.")
        if capacity and len(self.start) > capacity:
            raise InputError(
                f"the prompt has {len(self.start)} tokens, but the program holds {capacity}",
                "Shorten it.",
            )
        room = min(self.most, capacity - len(self.start) + 1) if capacity else self.most
        search = self._beams if self.decoding.num_beams > 1 else self._one_path
        with np.errstate(all="ignore"):  # Banned tokens have a score of minus infinity.
            tokens = search(decoder, room, on_step)
        is_forced = len(tokens) == self.most and self.decoding.forced_eos_token_id
        if tokens[-1] in self.decoding.stop and not is_forced:
            return "stop token"
        return "max_new_tokens" if room == self.most else "full"

    def _one_path(self, decoder: Decoder, room: int, on_step: OnStep) -> list[int]:
        tokens: list[int] = []
        for _ in range(room):
            scores, captured = self._read(decoder, tokens)
            tokens.append(self._pick(self._with_rules(scores, tokens)))
            on_step(tokens[-1], captured)
            if tokens[-1] in self.decoding.stop:
                break
        return tokens

    def _read(self, decoder: Decoder, tokens: Sequence[int]) -> tuple[Array, Captured]:
        scores, captured = decoder.read([*self.start, *tokens][decoder.length :])
        scores = np.asarray(scores)
        if np.isnan(scores.max()):
            raise RunError(f"the scores of step {len(tokens)} hold NaN")
        return scores, captured

    def _pick(self, scores: Array) -> int:
        own = self.decoding
        if not own.do_sample or not np.isfinite(scores.max()):
            return int(scores.argmax())
        scores = scores / own.temperature
        if own.top_k:
            least = scores[_highest(scores, own.top_k)[-1]]
            scores[scores < least] = -np.inf
        if own.top_p < 1:
            order = _highest(scores, int(np.isfinite(scores).sum()))
            chances = softmax(scores)[order]
            scores[order[chances.cumsum(0) - chances >= own.top_p]] = -np.inf
        if own.min_p:
            chances = softmax(scores)
            scores[chances < own.min_p * chances.max()] = -np.inf
        return self.sampler.draw(softmax(scores))

    def _beams(self, decoder: Decoder, room: int, on_step: OnStep) -> list[int]:
        """Which text wins is known only at the end, so its steps are handed on then."""
        own, width = self.decoding, self.decoding.num_beams
        live = [_Beam(decoder=decoder.fork(), tokens=[], captures=[], score=0.0)]
        finished: list[_Beam] = []
        for count in range(1, room + 1):
            reads = [self._read(beam.decoder, beam.tokens) for beam in live]
            rows = []
            for beam, (scores, _) in zip(live, reads, strict=True):
                scores = self._with_rules(scores - _logsumexp(scores), beam.tokens)
                if own.renormalize_logits:
                    scores -= _logsumexp(scores)
                rows.append(beam.score + scores)
            # With this many candidates, enough go on even if each beam's best ones are stop tokens.
            totals = np.concatenate(rows)
            best = _highest(totals, width * max(2, 1 + len(own.stop)))
            parents, live = live, []
            for rank, index in enumerate(best.tolist()):
                score = float(totals[index])
                if rank and score == -np.inf:
                    break
                row, token = divmod(index, len(rows[0]))
                if token in own.stop or count == room:
                    if rank < width:
                        score /= count**own.length_penalty
                        finished.append(parents[row].then(token, reads[row][1], score))
                elif len(live) < width:
                    live.append(parents[row].then(token, reads[row][1], score))
            finished = sorted(finished, key=lambda beam: -beam.score)[:width]
            if not live or (len(finished) == width and self._is_settled(live[0], finished[-1])):
                break
        for token, captured in zip(finished[0].tokens, finished[0].captures, strict=True):
            on_step(token, captured)
        return finished[0].tokens

    def _is_settled(self, best_live: "_Beam", worst_finished: "_Beam") -> bool:
        own = self.decoding
        if own.early_stopping is True:
            return True
        may_gain = own.early_stopping == "never" and own.length_penalty > 0
        length = self.most if may_gain else len(best_live.tokens)
        return bool(best_live.score / length**own.length_penalty <= worst_finished.score)

    def _with_rules(self, scores: Array, new: list[int]) -> Array:
        """The scores of the token after `new`, with every penalty, ban and forced token."""
        own, text, scores = self.decoding, [*self.start, *new], scores.copy()

        def known(tokens: Sequence[int]) -> list[int]:
            return [token for token in tokens if 0 <= token < len(scores)]

        def ban(tokens: Sequence[int]) -> None:
            if tokens:
                scores[known(tokens)] = -np.inf

        for phrase, bias in own.sequence_bias:
            scores[known(_completing([phrase], text))] += bias
        if own.encoder_repetition_penalty != 1:
            _penalize(scores, known(self.source), 1 / own.encoder_repetition_penalty)
        if own.repetition_penalty != 1:
            _penalize(scores, known(text), own.repetition_penalty)
        phrases = [p for p in own.bad_words_ids if len(p) > 1 or p[0] not in own.stop]
        phrases += _ngrams(text, own.no_repeat_ngram_size)
        phrases += _ngrams(self.source, own.encoder_no_repeat_ngram_size)
        ban(_completing(phrases, text))
        least = (
            own.min_length - len(self.start) if own.min_new_tokens is None else own.min_new_tokens
        )
        if len(new) < least:
            ban(own.stop)

        forced: Sequence[int] = ()
        if own.forced_bos_token_id is not None and len(text) == 1:
            forced = [own.forced_bos_token_id]
        if own.forced_eos_token_id and len(new) == self.most - 1:
            forced = own.forced_eos_token_id
        if forced:
            scores.fill(-np.inf)
            scores[known(forced)] = 0
        if own.exponential_decay_length_penalty:
            after, factor = own.exponential_decay_length_penalty
            stops = [token for token in known(own.stop) if np.isfinite(scores[token])]
            growth = np.float64(factor) ** max(0, len(new) - after)
            scores[stops] += np.nan_to_num(
                (np.abs(scores[stops]) * (growth - 1)).astype(np.float32)
            )

        ban(own.never)
        has_forced_first = own.forced_bos_token_id is not None and len(self.start) == 1
        if len(new) == int(has_forced_first):
            ban(own.never_first)
        if own.return_timestamps and own.no_timestamps_token_id is not None:
            _keep_timestamps_in_order(scores, new, own, own.no_timestamps_token_id + 1)
        return scores


class _Beam(Struct, frozen=True, kw_only=True):
    """Its decoder has read all but the last of its tokens."""

    decoder: Decoder
    tokens: list[int]
    captures: list[Captured]
    score: float

    def then(self, token: int, captured: Captured, score: float) -> "_Beam":
        return _Beam(
            decoder=self.decoder.fork(),
            tokens=[*self.tokens, token],
            captures=[*self.captures, captured],
            score=score,
        )


def _highest(scores: Array, count: int) -> Array:
    """The places of the highest scores, in falling order."""
    count = min(count, len(scores))
    places = np.sort(np.argpartition(-scores, count - 1)[:count])
    return places[np.argsort(-scores[places], kind="stable")]


def _logsumexp(scores: Array) -> float:
    top = float(scores.max(initial=-np.inf))
    return top + float(np.log(np.exp(scores - top).sum())) if np.isfinite(top) else top


def _penalize(scores: Array, tokens: list[int], factor: float) -> None:
    picked = scores[tokens]
    scores[tokens] = np.where(picked < 0, picked * factor, picked / factor)


def _ngrams(tokens: Sequence[int], size: int) -> list[tuple[int, ...]]:
    return list(zip(*(tokens[shift:] for shift in range(size)), strict=False))


def _completing(phrases: Sequence[tuple[int, ...]], text: list[int]) -> list[int]:
    """The last token of each phrase whose other tokens are the end of the text."""
    return [p[-1] for p in phrases if len(p) == 1 or tuple(text[1 - len(p) :]) == p[:-1]]


def _keep_timestamps_in_order(
    scores: Array, new: list[int], decoding: Decoding, first: int
) -> None:
    """Whisper writes each passage between two times. The tokens from `first` on are times."""
    scores[first - 1 : first] = -np.inf  # the token that says that there are no times
    times = [token for token in new if token >= first]
    if not new:
        scores[:first] = -np.inf
        if decoding.max_initial_timestamp_index is not None:
            scores[first + decoding.max_initial_timestamp_index + 1 :] = -np.inf
    elif new[-1] < first:  # Within a passage, which must end later than it began.
        scores[first : max(times, default=0) + 1] = -np.inf
    elif len(new) == 1 or new[-2] >= first:  # A passage has just begun, so words come next.
        scores[first:] = -np.inf
    else:  # One has just ended, so the next begins, or the text stops.
        scores[: min(decoding.stop, default=first)] = -np.inf
        scores[first : new[-1]] = -np.inf
    # The chance of a time is spread over many tokens, so they are weighed together.
    if _logsumexp(scores[first:]) > scores[:first].max():
        scores[:first] = -np.inf
