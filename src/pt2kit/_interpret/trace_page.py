"""Lays a capture, a generation or an image's attributions over a page."""

import io
from collections.abc import Sequence

import torch
from torch.nn import functional

from pt2kit._data.processors.hugging_face import extra
from pt2kit._errors import InputError
from pt2kit._interpret.answers import Words
from pt2kit._interpret.previews import BUDGET, Text, colours_of, previews
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target, select
from pt2kit._ir.spec import shape_text
from pt2kit._report.page import overlays
from pt2kit._report.page.data import Preview
from pt2kit._report.page.explanation import AGAINST, FOR
from pt2kit._report.page.outline import Outline
from pt2kit._report.results.explanation import Explanation
from pt2kit._report.results.runs import Generation
from pt2kit._runtime.axes.tracking import track
from pt2kit._runtime.probes.capture import Trace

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


_LEAST_SIDE = 448
_CLIPPED_SHARE = 0.01


def pictures(result: Explanation) -> tuple[bytes, bytes]:
    """As PNG files: the input as the model saw it, and the same under the map.

    The map's strongest 1% have the full colour, so that one pixel doesn't wash out the rest.
    """
    if result.kind != "image" or result.lens:
        raise InputError("only an image's explanation is a picture", "Use --html, or safetensors.")
    photo = colours_of(result.shown)
    values = result.attributions[result.input][0].cpu().float().nan_to_num(0, 0, 0)
    values = (values.abs() if result.method == "gradient" else values).sum(0, keepdim=True)
    sizes = values.abs().flatten()
    limit = sizes.kthvalue(max(1, round(len(sizes) * (1 - _CLIPPED_SHARE)))).values
    strength = (values.abs() / (limit or sizes.max()).clamp_min(1e-30)).clamp(max=1) * 0.75
    colours = [torch.tensor(colour).view(3, 1, 1) for colour in (FOR, AGAINST)]
    grey = photo.mean(0, keepdim=True) * 0.8
    return _png(photo), _png(grey * (1 - strength) + torch.where(values > 0, *colours) * strength)


def _png(pixels: torch.Tensor) -> bytes:
    scale = max(1, _LEAST_SIDE // max(pixels.shape[1:]))
    pixels = functional.interpolate(pixels[None], scale_factor=scale)[0]
    array = pixels.round().to(torch.uint8).permute(1, 2, 0).numpy()
    extra("PIL.Image").fromarray(array).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
