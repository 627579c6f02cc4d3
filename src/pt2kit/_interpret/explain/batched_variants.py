"""Runs many variants of one input, several at a time where that gives the same scores."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from msgspec import Struct

from pt2kit._data.datasets.rows import Batching
from pt2kit._errors import Error
from pt2kit._interpret.explain.prediction import Prediction
from pt2kit._ir.program import Program
from pt2kit._runtime.axes import dynamic_size as freeing
from pt2kit._runtime.metrics import is_close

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
