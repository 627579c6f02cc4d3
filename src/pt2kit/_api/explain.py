"""pt2kit.explain and pt2kit.save_explanation"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from pt2kit._api.load import load
from pt2kit._archive.atomic import replacing
from pt2kit._archive.source import DeviceLike, Loadable
from pt2kit._data.tensor_files import write_tensors
from pt2kit._errors import InputError
from pt2kit._interpret.answers import Words
from pt2kit._interpret.explain.methods import explained
from pt2kit._interpret.explain.prediction import Prediction
from pt2kit._interpret.trace_page import pictures
from pt2kit._report.page.explanation import explanation_page
from pt2kit._report.results.explanation import Explanation
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.inputs import flat_inputs

_METADATA = {"format": "pt2kit.explanation", "version": "1"}


def explain(
    program: Loadable,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    method: str | None = None,
    target: int | str | None = None,
    position: int | None = None,
    layer: str | None = None,
    n_steps: int | None = None,
    output: str | None = None,
    processor: str | None = None,
    labels: Sequence[str] = (),
    device: DeviceLike = None,
) -> Explanation:
    """Say which parts of the input made the program answer as it did.

    Args:
        program: A `Program`, or anything that `load` takes.
        args: As for `run`.
        kwargs: As for `run`.
        method: `gradient`, `gradient-x-input`, `integrated-gradients`, `grad-cam`, `attention`,
            `occlusion` or `logit-lens`. By default Grad-CAM for an image, and else integrated
            gradients; but if that map fails the removal test, another that passes.
        target: The class, by index or label. By default, each row's top answer. For a language
            model it is the token after the last one.
        position: Where there are scores for each token, whose are explained. By default the first
            masked token's, or else the last one's.
        layer: The selector of Grad-CAM's layer, or of the lens's blocks.
        n_steps: The points on the path of integrated gradients. By default 50, doubled until the
            integral converges or there are 800.
        output: The output that holds the scores. By default the logits, or else the first.
        processor: `hf:ID` or a folder, which names the tokens and the classes.
        labels: The classes' names, in place of the processor's.
        device: As for `run`.

    Returns:
        The attributions by input, and how far to trust them.

    Raises:
        InputError: The method doesn't suit the program, or there is no such target.

    Example:
        why = pt2kit.explain("model.pt2", method="integrated-gradients", n_steps=32)
        by_token = why.attributions["input_ids"]
    """
    program = load(program)
    prediction = Prediction(program, flat_inputs(program, Inputs(args, kwargs)), output, device)
    answers_tokens = prediction.positions is not None and prediction.has_classes
    words = Words(program, processor, labels, answers_tokens=answers_tokens)
    prediction.special_ids = words.special_ids()
    if position is None:
        prediction.read_at_masks(words.is_mask)
    else:
        prediction.read_at(position)
    if isinstance(target, str):
        target = words.target(target, prediction.scores.shape[-1])
    if target is not None:
        prediction.aim_at(target)
    return explained(prediction, method, layer, n_steps, words)


def save_explanation(explanation: Explanation, path: str | os.PathLike[str]) -> None:
    """Write an explanation. A page and a picture hold the input.

    Args:
        explanation: What `explain` returned.
        path: A `.safetensors` file for the attributions, a `.png` for an image under its map, or
            an `.html` page.

    Raises:
        InputError: The path has another ending, or there is no image for a picture.

    Example:
        pt2kit.save_explanation(pt2kit.explain("model.pt2"), "why.html")
    """
    match Path(path).suffix.lower():
        case ".safetensors":
            write_tensors(
                path, explanation.attributions, _METADATA | {"method": explanation.method}
            )
        case ".png":
            _write(path, pictures(explanation)[1])
        case ".html" | ".htm":
            save_page(explanation, path)
        case _:
            raise InputError(
                f"can't tell what to write to {os.fspath(path)!r}",
                "End it in .safetensors, .png or .html.",
            )


def save_page(explanation: Explanation, path: str | os.PathLike[str]) -> None:
    images = pictures(explanation) if explanation.kind == "image" and not explanation.lens else ()
    _write(path, explanation_page(explanation, images).encode(errors="backslashreplace"))


def _write(path: str | os.PathLike[str], data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)
