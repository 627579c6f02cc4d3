"""Lays a capture or a generation over a program's outline, with the words of its input."""

from collections.abc import Sequence

import torch

from pt2kit._errors import InputError
from pt2kit._interpret.part_explain_words import Words
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target
from pt2kit._ir.select.selection import select
from pt2kit._ir.spec import shape_text
from pt2kit._interpret.previews import BUDGET
from pt2kit._interpret.previews import Text
from pt2kit._interpret.previews import previews
from pt2kit._report.page import overlays
from pt2kit._report.page.data import Preview
from pt2kit._report.page.outline import Outline
from pt2kit._report.results.part_results_generation import Generation
from pt2kit._runtime.axes.tracking import track
from pt2kit._runtime.probes.part_runtime_trace import Trace

_DECODER_IDS = "decoder_input_ids"


def add_trace(
    outline: Outline, program: Program, trace: Trace, tokens: Sequence[str | None]
) -> None:
    """The tokens are those of `input_ids`, so they label nothing that a decoder's ids reach."""
    _require_same_program(outline, program, trace)
    decoder = program.user_inputs.get(_DECODER_IDS)
    reached = track(program, {decoder.name: 1}).marks if tokens and isinstance(decoder, Ref) else {}

    def text_of(address: str) -> Text:
        is_reached = reached and _target(program, address).value in reached
        return Text() if is_reached else Text(tokens)

    overlays.add_capture(outline, previews(trace, text_of))


def add_steps(
    outline: Outline, program: Program, generation: Generation, tokens: Sequence[str | None]
) -> None:
    """`tokens` are the prompt's and then the new ones. By default the archive's tokenizer's."""
    if not generation.traces:
        raise InputError("the generation has no tensors to show", "Generate with select.")
    ids, start = (*generation.prompt_ids, *generation.ids), len(generation.prompt_ids)
    if not tokens:
        words = Words(program)
        tokens = [words.token(number) for number in ids]
    if len(tokens) != len(ids):
        raise InputError(f"the prompt and the new text are {len(ids)} tokens, not {len(tokens)}")
    _require_same_program(outline, program, generation.traces[0])
    # Where an encoder read the prompt, the decoder's axes are not the prompt's.
    has_encoder = any(name.startswith(("decoder_", "encoder_")) for name in program.user_inputs)

    def step(number: int, trace: Trace) -> list[Preview]:
        text = Text() if has_encoder else Text(tokens[: start + number], is_growing=True)
        return previews(trace, lambda _: text, BUDGET // len(generation.traces))

    steps = [step(number, trace) for number, trace in enumerate(generation.traces)]
    overlays.add_generation(outline, [token or "" for token in tokens[start:]], steps)


def _target(program: Program, address: str) -> Target:
    return select(program, address)[0]


def _require_same_program(outline: Outline, program: Program, trace: Trace) -> None:
    """Another program may have the same addresses. Only the batch and dynamic sizes may differ."""
    addresses = list(trace.activations)
    for address, item in zip(addresses, overlays.located(outline, addresses, "trace"), strict=True):
        tensor = trace.activations[address]
        if address != item.key or not item.makes or not isinstance(tensor, torch.Tensor):
            continue
        value = _target(program, address).value
        shape = program.flow.spec(value).shape
        if address in trace.ambiguous or len(shape) != tensor.dim():
            continue
        unlike = {
            axis
            for axis, size in enumerate(shape)
            if isinstance(size, int) and size != tensor.shape[axis]
        }
        if unlike - {0} and not unlike <= _batch_axes(program, value):
            raise InputError(
                f"the trace is of another program: here {address!r} is {shape_text(shape)}",
                "Pass the program that was run.",
            )


def _batch_axes(program: Program, value: str) -> set[int]:
    ports = zip(program.inputs, program.user_inputs.values(), strict=True)
    mark = track(program, {own.name: 0 for port, own in ports if port.spec.shape}).marks.get(value)
    return {position.axis for position in mark.positions} if mark else set()
