"""A language model as the judge needs it: the text that it writes, and its scores for a text."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from pt2kit._archive.description import description_of
from pt2kit._data.decoder import COUNTERS, Decoder
from pt2kit._errors import Error, InputError
from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._judge.sides.protocol import Ending, Side, judging
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.inputs import sample_inputs
from pt2kit._runtime.masks import Mask, padding_masks
from pt2kit._runtime.metrics import Tolerance, measure
from pt2kit._runtime.seeded_inputs import seeded_inputs

TEXT_LENGTH = 64
AsCall = Callable[[list[Any]], Inputs]


def embedded_inputs(program: Program) -> dict[str, int]:
    """Each input whose values are looked up in an embedding, with that table's number of rows."""
    flow = program.flow
    found: dict[str, int] = {}
    for name, operand in program.user_inputs.items():
        is_integer = isinstance(operand, Ref) and "int" in program.graph.spec_of(operand).dtype
        pending = [operand.name] if is_integer else []
        while pending:
            value = pending.pop()
            for step in flow.users[value]:
                node = step.node
                if "embedding" in node.op and step.value(node.argument("indices")) == value:
                    rows = step.scope.graph.spec_of(node.operands[0]).shape[0]
                    if isinstance(rows, int):
                        found[name] = min(rows, found.get(name, rows))
                elif node.op in VIEWS | PASS_THROUGH | {"clone"} and step.reads[0] == value:
                    pending += step.defines
    return found


class LanguageModel:
    """A program that gives, for each token of `ids`, a score for each token of its vocabulary.

    `side` runs it, and `as_call` turns its flat inputs into any side's arguments.
    """

    def __init__(
        self, program: Program, side: Side, as_call: AsCall, ids: str, scores: str
    ) -> None:
        self.program = program
        self.ids = ids
        self.scores = scores
        self.vocabulary = embedded_inputs(program)[ids]
        self._side = side
        self._as_call = as_call

    @staticmethod
    def of(program: Program, side: Side, as_call: AsCall) -> "LanguageModel | None":
        tables, specs = embedded_inputs(program), {p.name: p.spec for p in program.inputs}
        names = sorted(tables, key=lambda name: not name.startswith("decoder_"))
        for ids in (name for name in names if len(specs[name].shape) == 2):
            for scores, value in program.user_outputs.items():
                shape = program.graph.spec_of(value).shape
                if len(shape) == 3 and shape[2] == tables[ids] and "hidden" not in scores:
                    return LanguageModel(program, side, as_call, ids, scores)
        return None

    @cached_property
    def context(self) -> dict[str, Any]:
        """The samples of the inputs that stay the same at each step, such as an encoder's."""
        program = self.program
        masks = padding_masks(program)
        found = {}
        samples = sample_inputs(program) or seeded_inputs(program)
        for port, sample in zip(program.inputs, samples, strict=True):
            is_own_mask = port.name in masks and self._is_own(masks[port.name])
            is_past = len(port.spec.shape) == 4 and not isinstance(port.spec.shape[2], int)
            is_past = is_past and not port.name.startswith("cross")
            if not (port.name == self.ids or is_own_mask or port.name in COUNTERS or is_past):
                found[port.name] = sample
        return found

    def _is_own(self, mask: Mask) -> bool:
        """Whether it is the text's mask, and not that of an encoder's input."""
        return mask.name.startswith("decoder_") == self.ids.startswith("decoder_")

    def decoder(self, side: Side) -> Decoder:
        return Decoder(_SideCaller(self.program, side, self._as_call), self.context, ids=self.ids)

    @cached_property
    def has_cache(self) -> bool:
        try:
            return self.decoder(self._side).has_cache
        except Error:
            return False

    @property
    def is_causal(self) -> bool:
        """Whether its scores are for the next token. A masked model has the same signature."""
        return self.program.memo("is causal", self._shows_causality)

    def _shows_causality(self) -> bool:
        """If nothing says so, a run does: a later token must change no earlier score."""
        description = description_of(self.program)
        if self.has_cache or (description and description.task == "next-token"):
            return True
        earlier = []
        try:
            decoder = self.decoder(self._side)
            count = min(3, decoder.capacity or 3)
            for last in (0, 1):
                call = self._as_call(decoder.inputs([1] * (count - 1) + [last]))
                with judging():
                    outputs = list(self._side.player(()).play(call).outputs.values())
                earlier.append(outputs[list(self.program.user_outputs).index(self.scores)])
        except Error:
            return False
        if earlier[0].shape[1] < count:  # It scores only what follows the whole text.
            return True
        return measure(earlier[0][0, : count - 1], earlier[1][0, : count - 1], Tolerance()).ok

    def own_text(self, seed: int) -> list[int]:
        """Tokens that it samples, at a temperature of 1. The same seed gives the same ones."""
        return self.program.memo(("own text", seed), lambda: self._sampled(seed))

    def _sampled(self, seed: int) -> list[int]:
        decoder, generator = self.decoder(self._side), torch.Generator().manual_seed(seed)
        tokens = unread = self.opening(generator)
        length = min(TEXT_LENGTH, decoder.capacity or TEXT_LENGTH)
        with judging():
            while len(tokens) < length:
                chances = decoder.read(unread)[0].softmax(0)
                if not chances.isfinite().all():
                    raise InputError("the reference's scores hold NaN")
                unread = [int(torch.multinomial(chances, 1, generator=generator))]
                tokens = tokens + unread
        return tokens

    def opening(self, generator: torch.Generator) -> list[int]:
        """A decoder's start tokens, or else a token from the commonest part of the vocabulary."""
        description = description_of(self.program)
        if description and description.decoding.opening and self.ids.startswith("decoder_"):
            return [choices[0] for choices in description.decoding.opening]
        return [int(torch.randint(min(self.vocabulary, 2000), (), generator=generator))]

    def reading(self, side: Side, text: Sequence[int]) -> Ending:
        """The scores after each token, as the side computes them with a cache of its own."""
        decoder = self.decoder(side)
        return Ending({self.scores: torch.stack([decoder.read([t])[0] for t in text])[None]})


class _SideCaller:
    """A side, as `Decoder` calls a program."""

    def __init__(self, program: Program, side: Side, as_call: AsCall) -> None:
        self.program = program
        self._player = side.player(())
        self._as_call = as_call

    def __call__(self, leaves: list[Any]) -> tuple[list[Any], dict[str, torch.Tensor]]:
        outputs = list(self._player.play(self._as_call(leaves)).outputs.values())
        if len(outputs) != len(self.program.user_outputs):
            raise InputError(f"it gives {len(outputs)} outputs, not {len(self.program.outputs)}")
        return outputs, {}
