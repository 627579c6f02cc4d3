"""A language model as the judge needs it: the text that it writes, and its scores for a text."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from pt2kit._archive.description import description_of
from pt2kit._data.decoder import COUNTERS, Decoder, cache_inputs
from pt2kit._edit.surgery import Surgery
from pt2kit._errors import Error, InputError
from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Ending, Side, judging
from pt2kit._notices import advance
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.executor.operators import kernels
from pt2kit._runtime.masks import Mask, padding_masks
from pt2kit._runtime.metrics import is_close
from pt2kit._runtime.seeded_inputs import example_inputs
from pt2kit._runtime.stepper import Stepper
from pt2kit._torch.modes import quiet_vmap

TEXT_LENGTH = 64
_REPEATED_RUN = 4  # tokens
_LOOP_PENALTY = 30.0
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
        self.cache_ports = cache_inputs(program)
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
    def context(self) -> dict[str, object]:
        """The samples of the inputs that stay the same at each step, such as an encoder's."""
        program = self.program
        masks = padding_masks(program)
        found = {}
        samples = example_inputs(program)
        for port, sample in zip(program.inputs, samples, strict=True):
            is_own_mask = port.name in masks and self._is_own(masks[port.name])
            is_past = port in self.cache_ports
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
        return is_close(earlier[0][0, : count - 1], earlier[1][0, : count - 1])

    def own_texts(self, seeds: range, length: int = TEXT_LENGTH) -> list[list[int]]:
        """Tokens that it samples at a temperature of 1, with no loops. A seed fixes its text."""

        def sample() -> list[list[int]]:
            side = self._side
            if len(seeds) > 1 and side.signature is self.program and not side.is_stateful:
                with suppress(Error, RuntimeError):  # vmap can't run every operator.
                    return self._sampled(seeds, length)
            return [text for seed in seeds for text in self._sampled([seed], length)]

        return self.program.memo(("own texts", seeds, length), sample)

    def _sampled(self, seeds: Sequence[int], length: int) -> list[list[int]]:
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        texts = torch.tensor([self.opening(generator) for generator in generators])
        together = _SideBySide(self) if len(seeds) > 1 else None
        decoder = self.decoder(self._side)
        if together:
            decoder = Decoder(together, self.context, ids=self.ids)
        length = min(length, decoder.capacity or length)
        with judging():
            while texts.shape[1] < length:
                advance(texts.shape[1], length, "writing text")
                if together:
                    scores = together.read(decoder, texts)
                else:
                    scores = decoder.read(texts[0, decoder.length :].tolist())[0][None]
                chances = _without_loops(scores, texts).softmax(1)
                if not chances.isfinite().all():
                    raise InputError("the reference's scores hold NaN")
                pairs = zip(chances, generators, strict=True)
                tokens = [torch.multinomial(row, 1, generator=own) for row, own in pairs]
                texts = torch.cat([texts, torch.stack(tokens)], 1)
        return texts.tolist()

    def opening(self, generator: torch.Generator) -> list[int]:
        """A decoder's start tokens, or else a token from the commonest part of the vocabulary."""
        description = description_of(self.program)
        if description and description.decoding.opening and self.ids.startswith("decoder_"):
            return [choices[0] for choices in description.decoding.opening]
        return [int(torch.randint(min(self.vocabulary, 2000), (), generator=generator))]

    def reading(self, side: Side, text: Sequence[int], *, is_lossy: bool) -> Ending:
        """The scores after each token, as the side computes them with a cache of its own.

        A quantised program unpacks all its weights in each call. So where the last bits don't
        count, a program reads the text in two halves, and not token by token.
        """
        if is_lossy and isinstance(side, ProgramSide) and len(text) > 1:
            whole = ProgramSide(with_every_position(side.program, self.scores), side.options.device)
            caller = _SideCaller(self.program, whole, self._as_call)
            caller.results = []
            decoder = Decoder(caller, self.context, ids=self.ids)
            decoder.read(text[: len(text) // 2])
            decoder.read(text[len(text) // 2 :])
            place = list(self.program.user_outputs).index(self.scores)
            scores = torch.cat([outputs[place][:1] for outputs in caller.results], 1)
            if scores.shape[1] == len(text):
                return Ending({self.scores: scores.float().cpu()})
        decoder = self.decoder(side)
        return Ending({self.scores: torch.stack([decoder.read([t])[0] for t in text])[None]})


def _without_loops(scores: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
    """The next token's scores, far lower for one that would end a run which the text has already.

    A small model may write line breaks or padding for ever. Any version of it predicts those, so
    they would hide a loss of quality.
    """
    if texts.shape[1] < _REPEATED_RUN:
        return scores
    runs = texts.unfold(1, _REPEATED_RUN, 1)
    is_alike = (runs[..., :-1] == texts[:, None, 1 - _REPEATED_RUN :]).all(2)
    counts = torch.zeros_like(scores).scatter_add_(1, runs[..., -1], is_alike.to(scores.dtype))
    return scores - _LOOP_PENALTY * counts


def with_every_position(program: Program, scores: str) -> Program:
    """Less the slice by which a decoder scores only its last token. Later specs are stale."""

    def edit() -> Program:
        flow, output = program.flow, program.user_outputs.get(scores)
        step = flow.values[flow.root.names[output.name]].step if output else None
        while step and step.reads and _treats_positions_alike(program, step):
            step = flow.values[step.reads[0]].step
        if step is None or step.node.op != "slice" or step.node.operands[1:3] != [1, -1]:
            return program
        surgery = Surgery(program)
        surgery.change(step, "start", 0)
        return surgery.finish()

    return program.memo(("every position", scores), edit)


def _treats_positions_alike(program: Program, step: Step) -> bool:
    kernel, op = kernels(program).get(step.node.target), step.node.op
    is_pointwise = op in PASS_THROUGH or "quantize_per_t" in op or (kernel and kernel.is_pointwise)
    return bool(is_pointwise) or op == "linear"


class _SideBySide:
    """Runs several texts at once under vmap, which takes hardly longer than one.

    A `Decoder` makes the calls for the first text. Each text has its own tokens and cache here.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.program = model.program
        self._model = model
        self._stepper = Stepper(model.program, None)
        self._past: dict[str, torch.Tensor] = {}
        self._unread = self._scores = torch.empty(0)

    def read(self, decoder: Decoder, texts: torch.Tensor) -> torch.Tensor:
        """The scores of each text's next token."""
        self._unread = texts[:, decoder.length :] if decoder.has_cache else texts
        decoder.read(texts[0, decoder.length :].tolist())
        return self._scores.float().cpu()

    def __call__(self, leaves: list[Any]) -> tuple[list[Any], dict[str, torch.Tensor]]:
        model, (count, length) = self._model, self._unread.shape
        shared = dict(zip(self.program.user_inputs, leaves, strict=True))
        ids = shared[model.ids].repeat(count, 1, 1)
        ids[:, :, :length] = self._unread[:, None]

        if not self._scores.numel():
            self._stepper(leaves)  # The first run maps the weights, which vmap wouldn't allow.

        def step(own: dict[str, torch.Tensor]) -> list[Any]:
            return self._stepper(list((shared | own).values()))[0]

        with quiet_vmap():
            outputs = torch.vmap(step)({model.ids: ids} | self._past)
        present = [output for output in outputs if output.dim() == 5]
        self._past = {port.name: own for port, own in zip(model.cache_ports, present, strict=False)}
        scores = outputs[list(self.program.user_outputs).index(model.scores)]
        self._scores = scores[:, 0, min(length, scores.shape[2]) - 1]
        return [output[0] for output in outputs], {}


class _SideCaller:
    """A side, as `Decoder` calls a program. If `results` is a list, each call's are added to it."""

    results: list[list[Any]] | None = None

    def __init__(self, program: Program, side: Side, as_call: AsCall) -> None:
        self.program = program
        self._player = side.player(())
        self._as_call = as_call

    def __call__(self, leaves: list[Any]) -> tuple[list[Any], dict[str, torch.Tensor]]:
        outputs = list(self._player.play(self._as_call(leaves)).outputs.values())
        if len(outputs) != len(self.program.user_outputs):
            raise InputError(f"it gives {len(outputs)} outputs, not {len(self.program.outputs)}")
        if self.results is not None:
            self.results.append(outputs)
        return outputs, {}
