"""One run of a program, the answer that it gave, the inputs that could explain it, and runs on
many variants of those.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from msgspec import Struct

from pt2kit._archive.source import DeviceLike
from pt2kit._data.datasets.rows import Batching
from pt2kit._errors import Error, InputError, did_you_mean, listing
from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.addresses import Address, parse_selector, value_address
from pt2kit._ir.spec import shape_text
from pt2kit._notices import notify
from pt2kit._runtime.axes import dynamic_size as freeing
from pt2kit._runtime.batch.batch_axes import rows_alone
from pt2kit._runtime.containers import call_of
from pt2kit._runtime.executor.operators import first_used_draw
from pt2kit._runtime.executor.runner import named_outputs
from pt2kit._runtime.masks import padding_masks, real_tokens
from pt2kit._runtime.metrics import is_close
from pt2kit._runtime.probes.capture import Trace, capture
from pt2kit._runtime.probes.taps import patch_doubt

_NOT_CLASSES = ("hidden_state", "pooler", "embed")


_NOT_DATA = ("mask", "position", "token_type", "past", "cache")
_KEEP_IDS = PASS_THROUGH | VIEWS | {"clone", "_to_copy"}
_MOST_COLOURS = 4


class DataInput(Struct, frozen=True):
    """An input, at its `place` among the program's.

    `addresses` are where it first has a gradient: the input itself, or each embedding of its ids.
    `lookups` then has the address of the ids as each embedding is given them.
    """

    name: str
    place: int
    kind: Literal["tokens", "image", "features"]
    addresses: tuple[str, ...]
    lookups: tuple[str, ...] = ()


def _data_inputs(program: Program, leaves: Sequence[object]) -> list[DataInput]:
    """Masks, positions and caches count only if there is nothing else."""
    found = list(_differentiable(program, leaves))
    if not found:
        raise InputError(
            "the program has no float input with a batch axis, and no ids that it embeds",
            "Export it with inputs of the shape [rows, ...].",
        )
    data = [own for own in found if own.name not in padding_masks(program)]
    return [own for own in data if not any(word in own.name for word in _NOT_DATA)] or found


def _differentiable(program: Program, leaves: Sequence[object]) -> Iterator[DataInput]:
    for place, (name, value) in enumerate(program.user_inputs.items()):
        leaf = leaves[place]
        if not (isinstance(value, Ref) and isinstance(leaf, torch.Tensor) and leaf.dim() >= 2):
            continue
        if leaf.is_floating_point():
            yield DataInput(
                name=name,
                place=place,
                kind="image" if _is_image(leaf) else "features",
                addresses=(str(Address("input", name)),),
            )
        elif leaf.dim() == 2 and (lookups := dict(_embeddings(program, value.name))):
            yield DataInput(
                name=name,
                place=place,
                kind="tokens",
                addresses=tuple(_embedded_at(program, step) for step in lookups),
                lookups=tuple(map(value_address, lookups.values())),
            )


def _embedded_at(program: Program, lookup: Step) -> str:
    """The embedding module, which may scale what it looks up, or else the lookup itself."""
    call, flow = program.calls.owners[lookup.index], program.flow
    if call.parent and not call.children and call.short_class.endswith("Embedding"):
        for target in selection.call_targets(program, call, parse_selector(call.address)):
            is_alike = flow.spec(target.value).shape == flow.spec(lookup.name).shape
            if is_alike and not patch_doubt(program, target):
                return target.address
    return value_address(lookup.name)


def _is_image(leaf: torch.Tensor) -> bool:
    """Whether it is `[rows, channels, height, width]`."""
    return leaf.dim() == 4 and not leaf.shape[3] <= _MOST_COLOURS < leaf.shape[1]


def _embeddings(program: Program, ids: str) -> Iterator[tuple[Step, str]]:
    """Each embedding of the ids or of a view of them, with the value that it looks up."""
    for step in program.flow.users[ids]:
        if step.node.op == "embedding":
            yield step, ids
        elif step.node.op in _KEEP_IDS and step.reads[0] == ids:
            for view in step.defines:
                yield from _embeddings(program, view)


class Prediction:
    """What is explained: for each row, the score of its class in `targets`.

    If the output has scores for each token, `positions` says where each row's are read. `points`
    has the tensor at each address of the `sources`. `special_ids` are those of tokens such as
    `[SEP]`, which frame a text and are no part of it.
    """

    def __init__(
        self, program: Program, leaves: list[Any], output: str | None, device: DeviceLike
    ) -> None:
        self.program = program
        self.leaves = leaves
        self.sources = _data_inputs(program, leaves)
        self.output = _scores_output(program, output)
        self.rows = len(leaves[self.sources[0].place])
        self.positions: torch.Tensor | None = None
        self.special_ids: Collection[int] = ()
        self._device = device
        trace = self.run(leaves, [own for source in self.sources for own in source.addresses])
        self.points = dict(trace.activations)
        self._whole: torch.Tensor = named_outputs(program, trace.output)[self.output]
        if self._whole.shape[:1] != (self.rows,) or self._whole.dim() > 3:
            raise InputError(
                f"{self.output!r} is {shape_text(self._whole.shape)}, which is neither "
                f"[{self.rows}, classes] nor [{self.rows}, tokens, classes]",
                "Name another output, or use `pt2 capture --grad` for any objective.",
            )
        if self._whole.dim() == 3:
            self.positions = self._last_positions()
        self.targets = self.scores.argmax(-1)
        if first_used_draw(program):
            notify("the program draws random numbers, so its map varies; export it in eval mode")

    @property
    def scores(self) -> torch.Tensor:
        """`[rows, classes]`"""
        return self._at_positions(self._whole)

    @property
    def has_classes(self) -> bool:
        """An encoder with no head has features in their place."""
        return "logit" in self.output or not any(word in self.output for word in _NOT_CLASSES)

    @property
    def answering_text(self) -> DataInput | None:
        """The ids for each of which the output has scores, if there are such."""
        texts = [
            source
            for source in self.sources
            if source.kind == "tokens" and self.leaves[source.place].shape == self._whole.shape[:-1]
        ]
        decoded = [source for source in texts if source.name.startswith("decoder_")]
        return next(iter(decoded or texts), None)

    def read_at(self, position: int) -> None:
        """Explain the top answer at another token."""
        if self.positions is None:
            raise InputError(f"{self.output!r} has one answer a row, so it takes no position")
        length = self._whole.shape[1]
        if type(position) is not int or not 0 <= position < length:
            raise InputError(f"the position {position!r} is not from 0 to {length - 1}")
        self.positions = torch.full_like(self.positions, position)
        self.targets = self.scores.argmax(-1)

    def read_at_masks(self, is_mask: Callable[[int], bool]) -> None:
        """A row that has a masked token is explained at the first."""
        text = self.answering_text
        if text is None or self.positions is None:
            return
        for row, ids in enumerate(self.leaves[text.place].tolist()):
            masks = [place for place, number in enumerate(ids) if is_mask(number)]
            if masks:
                self.positions[row] = masks[0]
        self.targets = self.scores.argmax(-1)

    def aim_at(self, target: int) -> None:
        classes = self.scores.shape[-1]
        if not 0 <= target < classes:
            raise InputError(f"the target {target} is not among the {classes:,} classes")
        self.targets = torch.full_like(self.targets, target)

    def real_tokens(self, source: DataInput) -> torch.Tensor:
        """False at padding."""
        columns = dict(zip(self.program.user_inputs, self.leaves, strict=True))
        real: torch.Tensor | None = real_tokens(self.program, columns, source.name)
        if real is None:
            data = self.leaves[source.place]
            return torch.ones(data.shape[:2], dtype=torch.bool, device=data.device)
        return real

    def scores_in(self, result: object) -> torch.Tensor:
        """`[rows, classes]`. The rows may be several copies of the batch, one after another."""
        return self._at_positions(named_outputs(self.program, result)[self.output])

    def of_targets(self, scores: torch.Tensor) -> torch.Tensor:
        """Each row's score for its target."""
        targets = self.targets.repeat(len(scores) // self.rows)
        return scores.gather(1, targets[:, None])[:, 0]

    def run(
        self,
        leaves: list[object],
        select: Sequence[str] = (),
        replace: Mapping[str, torch.Tensor] | None = None,
        *,
        gradients: bool = False,
        output: bool = True,
        program: Program | None = None,
    ) -> Trace:
        """A capture, with the gradients of the targets' scores. `program` may be a variant."""

        def objective(result: object) -> torch.Tensor:
            return self.of_targets(self.scores_in(result)).sum()

        with torch.no_grad(), rows_alone():
            trace: Trace = capture(
                program or self.program,
                call_of(self.program, leaves),
                select=select,
                replace=replace,
                grad_of=objective if gradients else None,
                output=output,
                through_no_grad=True,
                any_batch=True,
                device=self._device,
            )
        return trace

    def blank_leaves(self) -> list[object]:
        """The inputs with zeros in place of the data."""
        leaves = list(self.leaves)
        for source in self.sources:
            leaves[source.place] = torch.zeros_like(leaves[source.place])
        return leaves

    def is_special(self, source: DataInput) -> torch.Tensor:
        """True at the special tokens of a text."""
        ids = self.leaves[source.place]
        return torch.isin(ids, ids.new_tensor(list(self.special_ids)))

    def baseline_leaves(self) -> list[object]:
        """The blank inputs, but with a text's special tokens.

        A model has never seen a text without them, so their loss would outweigh any word's.
        """
        leaves = self.blank_leaves()
        for source in self.sources:
            if source.kind == "tokens":
                leaves[source.place] = self.leaves[source.place] * self.is_special(source)
        return leaves

    def _last_positions(self) -> torch.Tensor:
        if text := self.answering_text:
            return self.real_tokens(text).cumsum(1).argmax(1).cpu()
        for source in self.sources:  # Features, such as frames of sound, may be padded too.
            if self.leaves[source.place].shape[:2] == self._whole.shape[:2]:
                return self.real_tokens(source).cumsum(1).argmax(1).cpu()
        return torch.full((self.rows,), self._whole.shape[1] - 1)

    def _at_positions(self, scores: torch.Tensor) -> torch.Tensor:
        if self.positions is None:
            return scores.reshape(len(scores), -1)
        return scores[torch.arange(len(scores)), self.positions.repeat(len(scores) // self.rows)]


def _scores_output(program: Program, wanted: str | None) -> str:
    floats = [port.name for port in program.outputs if "float" in port.spec.dtype]
    if wanted is None:
        if not floats:
            raise InputError("the program has no float output to explain")
        return next((name for name in floats if "logit" in name), floats[0])
    if wanted not in floats:
        hint = f"{did_you_mean(wanted, floats)}Its float outputs are {listing(floats)}."
        raise InputError(f"the program has no float output {wanted!r}", hint)
    return wanted


_MOST_ELEMENTS = 2**20  # of the images or embeddings in one run
_MOST_VARIANTS = 64
_FEWEST_VARIANTS = 3


class Variant(Struct):
    """A program's inputs, and tensors that replace those at some addresses."""

    leaves: list[Any]
    replace: dict[str, torch.Tensor]


class VariantResult(Struct):
    """A variant's `[rows, classes]`, and the gradients of its targets at the replaced addresses."""

    scores: torch.Tensor
    gradients: dict[str, torch.Tensor | None]


def outcomes(
    prediction: Prediction, variant: Callable[[int], Variant], count: int, *, gradients: bool
) -> Iterator[VariantResult]:
    """The outcome of each of `count` variants, which are made as they are needed.

    A short text leaves a matrix product waiting for its weights, so variants are stacked into one
    batch, and a fixed batch size is freed for that. The first stack ends with the unchanged input,
    and must give it the scores that it has alone. If it doesn't, the rows affect each other or the
    batch wasn't freed rightly, and the variants run one by one.
    """
    done, size = 0, _stack_size(prediction, count + 1)
    for program in _stackable(prediction.program) if size >= _FEWEST_VARIANTS else ():
        first = [variant(number) for number in range(size - 1)]
        own = Variant(prediction.leaves, {at: prediction.points[at] for at in first[0].replace})
        try:
            *found, control = _stacked(prediction, program, [*first, own], gradients)
        except Error:
            continue
        if is_close(prediction.scores, control.scores):
            yield from found
            done = len(found)
            while count - done > 1:
                stack = [variant(number) for number in range(done, min(done + size, count))]
                yield from _stacked(prediction, program, stack, gradients)
                done += len(stack)
            break
    for number in range(done, count):
        yield from _stacked(prediction, prediction.program, [variant(number)], gradients)


def _stack_size(prediction: Prediction, count: int) -> int:
    """The size of even stacks that are small enough for memory and for the program."""
    elements = sum(point.numel() for point in prediction.points.values())
    most = min(_MOST_VARIANTS, _MOST_ELEMENTS // max(elements, 1))
    batching = Batching(prediction.program)
    if not batching.fixed:
        most = min(most, batching.most // prediction.rows)
    return math.ceil(count / math.ceil(count / max(most, 1)))


def _stackable(program: Program) -> Iterator[Program]:
    """The program if its batch is dynamic, and else proposals for one whose batch is."""
    batching = Batching(program)
    if not batching.fixed:
        yield program
        return
    pairs = zip(program.user_inputs.values(), batching.batched, strict=True)
    inputs = {value.name: 0 for value, is_batched in pairs if is_batched}
    for all_constants in (True, False):

        def freed(all_constants: bool = all_constants) -> Program | None:
            try:
                tracked = freeing.with_constants(program, inputs, all_of_them=all_constants)
                literals = freeing.batch_literals(program, tracked)
                return freeing.freed(program, inputs, literals, (1, None))
            except Error:
                return None

        if proposal := program.memo(("freed batch", all_constants), freed):
            yield proposal


def _stacked(
    prediction: Prediction, program: Program, variants: Sequence[Variant], gradients: bool
) -> list[VariantResult]:
    """One run of the variants, one after another along the batch."""
    count, addresses = len(variants), list(variants[0].replace)
    leaves = list(variants[0].leaves)
    for place, is_batched in enumerate(Batching(prediction.program).batched):
        if is_batched:
            leaves[place] = torch.cat([variant.leaves[place] for variant in variants])
    for source in prediction.sources if count > 1 else ():
        if source.kind == "image":  # Convolutions are faster so.
            leaves[source.place] = leaves[source.place].to(memory_format=torch.channels_last)
    replace = {at: torch.cat([variant.replace[at] for variant in variants]) for at in addresses}
    trace = prediction.run(leaves, addresses, replace, gradients=gradients, program=program)
    scores = prediction.scores_in(trace.output)
    if len(scores) != count * prediction.rows:
        raise Error(f"{prediction.output!r} has {len(scores)} rows for {count} variants")
    found = [VariantResult(own, dict.fromkeys(addresses)) for own in scores.chunk(count)]
    for address, gradient in trace.gradients.items():
        if gradient is not None:
            for outcome, own in zip(found, gradient.chunk(count), strict=True):
                outcome.gradients[address] = own
    return found
