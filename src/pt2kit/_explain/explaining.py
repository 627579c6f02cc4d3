"""Chooses a method, applies it, and tests the map by removing what it ranks highest."""

from typing import Any

import torch
from msgspec import structs

from pt2kit._errors import InputError, did_you_mean, listing
from pt2kit._explain import gradients, layers, parts
from pt2kit._explain.prediction import DataInput, Prediction
from pt2kit._explain.words import Words
from pt2kit._notices import notify
from pt2kit._results.explanation import METHODS, Explanation, InputPart, LensStep

_CONVERGED = 0.05  # of the attributions' sum


def explained(
    prediction: Prediction, method: str | None, layer: str | None, steps: int, words: Words
) -> Explanation:
    source = next((s for s in prediction.sources if s.kind == "image"), prediction.sources[0])
    method = method or ("grad-cam" if source.kind == "image" else "integrated-gradients")
    if method not in METHODS:
        hint = f"{did_you_mean(method, METHODS)}The methods are {listing(METHODS)}."
        raise InputError(f"there is no method {method!r}", hint)
    if layer is not None and method not in ("grad-cam", "logit-lens"):
        raise InputError(f"{method} takes no layer", "Only grad-cam and logit-lens do.")
    target, scores = int(prediction.targets[0]), prediction.scores[0].float()
    result = Explanation(
        method=method,
        layer="",
        output=prediction.output,
        target=target,
        label=words.label(target, len(scores)),
        score=float(scores[target]),
        probability=float(scores.softmax(0)[target]),
        input=source.name,
        kind=source.kind,
        shown=prediction.leaves[source.place][0].detach().cpu(),
    )
    if method == "logit-lens":
        return _with_lens(result, layers.lens(prediction, layer), words)
    result = structs.replace(result, **_attributed(prediction, source, method, layer, steps))
    return _with_parts(result, prediction, source, words)


def _attributed(
    prediction: Prediction, source: DataInput, method: str, layer: str | None, steps: int
) -> dict[str, Any]:
    """The fields that the method fills."""
    if method == "grad-cam":
        whole, small, address = layers.grad_cam(prediction, source, layer)
        return {"attributions": {source.name: whole}, "layer_map": small, "layer": address}
    if method == "attention":
        return {"attributions": {source.name: layers.rollout(prediction, source)}}
    if method == "occlusion":
        return {"attributions": parts.occlusion(prediction)}
    if method == "gradient":
        return {"attributions": gradients.gradient(prediction), "layer": source.address}
    if method == "gradient-x-input":
        return {"attributions": gradients.gradient_x_input(prediction), "layer": source.address}
    attributions, errors = gradients.integrated_gradients(prediction, steps)
    error = float(errors[0])
    if abs(error) > _CONVERGED * abs(sum(float(own[0].sum()) for own in attributions.values())):
        notify(f"the integral hasn't converged in {steps} steps: it is off by {error:.3g}")
    return {"attributions": attributions, "convergence_error": error, "layer": source.address}


def _with_parts(
    result: Explanation, prediction: Prediction, source: DataInput, words: Words
) -> Explanation:
    values, windows = result.attributions[source.name][0], parts.windows_of(prediction, source)
    if result.method == "gradient":  # A gradient's sign says nothing of what is there now.
        values = values.abs()
    if source.kind == "tokens":
        real = prediction.real_tokens(source)[0]
        windows = [window for window in windows if real[window]]
        names = [words.token(int(result.shown[window])) for window in windows]
    else:
        names = list(map(parts.window_name, windows))
    add_up = torch.mean if result.method in ("occlusion", "grad-cam", "attention") else torch.sum
    weights = [float(add_up(values[window])) for window in windows]
    return structs.replace(
        result,
        parts=tuple(map(InputPart, names, weights)),
        removal=parts.removal(prediction, source, windows, weights),
    )


def _with_lens(result: Explanation, scores: dict[str, torch.Tensor], words: Words) -> Explanation:
    steps = []
    for address, own in scores.items():
        probabilities = own[0].float().softmax(0)
        top = int(probabilities.argmax())
        steps.append(
            LensStep(
                address=address,
                top=top,
                label=words.label(top, len(probabilities)),
                probability=float(probabilities[top]),
                target_probability=float(probabilities[result.target]),
            )
        )
    return structs.replace(result, lens=tuple(steps), attributions=scores)
