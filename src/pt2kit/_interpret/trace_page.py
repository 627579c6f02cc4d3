"""Lays a capture, a generation or an image's attributions over a page."""

import io
from collections.abc import Sequence

import torch
from torch.nn import functional

from pt2kit._data.objective import parse_objective
from pt2kit._data.processors.hugging_face import extra
from pt2kit._errors import Error, InputError
from pt2kit._interpret.answers import Words
from pt2kit._interpret.explain import parts
from pt2kit._interpret.explain.prediction import Prediction
from pt2kit._interpret.previews import BUDGET, Text, greys_of, map_picture, photo_of, previews
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target, select
from pt2kit._ir.spec import shape_text
from pt2kit._report.page import overlays
from pt2kit._report.page.document import Preview
from pt2kit._report.page.explanation import AGAINST, FOR
from pt2kit._report.page.outline import Outline
from pt2kit._report.results.explanation import Explanation, Removal
from pt2kit._report.results.runs import Generation
from pt2kit._report.text.explanation import DOUBT, removal_text
from pt2kit._runtime.axes.tracking import track
from pt2kit._runtime.metrics import is_close
from pt2kit._runtime.probes.capture import Trace
from pt2kit._runtime.probes.summaries import real_values

_DECODER_IDS = "decoder_input_ids"
_MOST_TESTED = 8  # maps of one page, from the last. Each takes five runs.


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


def add_photo(
    outline: Outline, program: Program, trace: Trace, image: torch.Tensor, objective: str
) -> None:
    """The photo, and over it the Grad-CAM of each spatial tensor, with its class and its test."""
    outline.page.photo = photo_of(image)
    prediction = _prediction(program, trace, image, objective) if trace.gradients else None
    subject = objective or "the objective that was captured"
    if prediction:
        target = int(prediction.targets[0])
        label = Words(program).label(target, prediction.scores.shape[-1])
        subject = f"class {target}" + (f", {label!r}" if label else "")
    tests: dict[bytes, Removal | None] = {}  # A block often hands its result up as it is.
    for _, preview in reversed(outline.page.tensors):
        plane = _grad_cam(trace, preview.summary.address)
        if plane is None:
            continue
        key = plane.numpy().tobytes()
        if prediction and key not in tests and len(tests) < _MOST_TESTED:
            tests[key] = _removal(prediction, plane)
        caption = f"Grad-CAM for {subject}."
        if removal := tests.get(key):
            caption += f" {removal_text(removal, 'image')}"
            preview.doubt = "" if removal.passed else DOUBT
        else:
            preview.doubt = "This map is untested. `pt2 explain --layer` tests it."
        preview.overlay = map_picture(plane, caption)


def _grad_cam(trace: Trace, address: str) -> torch.Tensor | None:
    value, gradient = trace.activations[address], trace.gradients.get(address)
    if gradient is None or gradient.ndim != 4 or address.endswith("#probs"):
        return None
    if not gradient.numel() or min(gradient.shape[2:]) < 2 or address.startswith("weight:"):
        return None
    value, gradient = (real_values(tensor[0]).cpu() for tensor in (value, gradient))
    plane = (gradient.mean((1, 2), keepdim=True) * value).sum(0, keepdim=True).relu()
    return plane if plane.isfinite().all() else None


def _prediction(
    program: Program, trace: Trace, image: torch.Tensor, objective: str
) -> Prediction | None:
    """The image's scores, aimed at the class that the gradients are of. None if there is no such.

    The gradient at the scores shows that class, whatever function made it.
    """
    if len(program.inputs) != 1:
        return None
    try:
        prediction = Prediction(program, [image[None]], None, image.device)
        gradients = [
            gradient
            for address, gradient in trace.gradients.items()
            if gradient is not None
            and gradient.shape[1:] == prediction.scores.shape[1:]
            and is_close(prediction.scores, trace.activations[address][:1].to(prediction.scores))
        ]
        parsed = None if gradients else parse_objective(program, objective)
        if parsed and parsed.output == prediction.output:
            scores = prediction.scores.detach().clone().requires_grad_()
            with torch.enable_grad():
                gradients = list(torch.autograd.grad(parsed.of_tensor(scores, {}), scores))
    except Error:  # The program gives no scores, or the objective is a function.
        return None
    row = gradients[-1][0] if gradients else torch.zeros(0)
    if row.count_nonzero() != 1 or row.sum() < 0:
        return None
    prediction.aim_at(int(row.argmax()))
    return prediction


def _removal(prediction: Prediction, plane: torch.Tensor) -> Removal | None:
    source = prediction.sources[0]
    size = prediction.leaves[source.place].shape[2:]
    whole = functional.interpolate(plane[None].float(), size, mode="bilinear")
    windows = parts.windows_of(prediction, source)
    return parts.removal(prediction, source, windows, [float(whole[own].mean()) for own in windows])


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
    photo = greys_of(result.shown) if result.colours is None else result.colours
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
