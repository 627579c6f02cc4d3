"""Chooses a method, applies it, and tests the map by removing what it ranks highest."""

from collections import defaultdict

import torch
from msgspec import structs

from pt2kit._errors import InputError, NotFoundError, did_you_mean, listing
from pt2kit._interpret.answers import Words
from pt2kit._interpret.explain import gradients, parts
from pt2kit._interpret.explain.grad_cam import Grids, NoLayerError, grad_cam
from pt2kit._interpret.explain.prediction import DataInput, Prediction
from pt2kit._interpret.previews import true_colours
from pt2kit._ir.calls.ambiguity import notify_of_guesses
from pt2kit._ir.calls.call_tree import Call, is_torch_leaf
from pt2kit._ir.graph.attention import attentions
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._notices import notify
from pt2kit._report.results.explanation import METHODS, Explanation, InputPart, LensStep
from pt2kit._runtime.metrics import is_close

_SAME_ALL_OVER_A_PART = ("occlusion", "grad-cam", "attention")


def explained(
    prediction: Prediction, method: str | None, layer: str | None, steps: int | None, words: Words
) -> Explanation:
    """With no `method`, the first of the default ones whose map passes the removal test."""
    source = next((s for s in prediction.sources if s.kind == "image"), prediction.sources[0])
    failed: list[Explanation] = []
    methods = [method] if method else _default_methods(source, layer, steps)
    while methods:
        try:
            result = _by_method(prediction, source, methods.pop(0), layer, steps, words)
        except NoLayerError:
            if method or layer:
                raise
            methods.reverse()  # A model with no layer over its image is small: fine maps first.
            continue
        if result.converged is not False and (result.removal is None or result.removal.passed):
            break
        failed.append(result)
    else:
        result = failed.pop(0)
    if result.converged is False:
        notify(
            f"the integral hasn't converged in {result.n_steps} steps: it is off by "
            f"{result.convergence_error:.3g}; --n-steps takes more"
        )
    if not result.lens and not result.attributions[source.name][0].any():
        notify(f"the map is zero everywhere: by {result.method}, nothing speaks for this answer")
    return structs.replace(result, rejected=tuple(own.method for own in failed))


def _default_methods(source: DataInput, layer: str | None, steps: int | None) -> list[str]:
    """An option that belongs to one method asks for that one."""
    if source.kind != "image":
        return ["integrated-gradients", "occlusion"] if steps is None else ["integrated-gradients"]
    if layer is not None:
        return ["grad-cam"]
    if steps is not None:
        return ["grad-cam", "integrated-gradients"]
    return ["grad-cam", "occlusion", "integrated-gradients"]  # The last takes by far the longest.


def _by_method(
    prediction: Prediction,
    source: DataInput,
    method: str,
    layer: str | None,
    steps: int | None,
    words: Words,
) -> Explanation:
    if method not in METHODS:
        hint = f"{did_you_mean(method, METHODS)}The methods are {listing(METHODS)}."
        raise InputError(f"there is no method {method!r}", hint)
    if layer is not None and method not in ("grad-cam", "logit-lens"):
        raise InputError(f"{method} takes no layer", "Only grad-cam and logit-lens do.")
    result = _answer(prediction, source, method, words)
    if method == "logit-lens":
        return _with_lens(result, lens(prediction, layer), words)
    result = _with_attributions(result, prediction, source, layer, steps)
    values = result.attributions[source.name][0]
    if not values.isfinite().all():
        raise InputError(
            f"the {method} of {prediction.output!r} isn't finite",
            "`pt2 run --find-nan --grad` finds the cause. Occlusion needs no gradient.",
        )
    return _with_parts(result, prediction, source, words)


def _answer(prediction: Prediction, source: DataInput, method: str, words: Words) -> Explanation:
    """What is to be explained, in the first row."""
    target, scores = int(prediction.targets[0]), prediction.scores[0].float()
    shown = prediction.leaves[source.place][0].detach().cpu()
    probability = None
    if prediction.has_classes and len(scores) > 1:
        probability = float(_probabilities(scores, words)[target])
    return Explanation(
        method=method,
        layer="",
        output=prediction.output,
        position=None if prediction.positions is None else int(prediction.positions[0]),
        target=target,
        label=words.label(target, len(scores)) if prediction.has_classes else "",
        score=float(scores[target]),
        probability=probability,
        input=source.name,
        kind=source.kind,
        shown=shown,
        colours=true_colours(shown, prediction.program) if source.kind == "image" else None,
    )


def _probabilities(scores: torch.Tensor, words: Words) -> torch.Tensor:
    """The scores may have been through a softmax already."""
    if scores.min() >= 0 and is_close(scores.new_ones(()), scores.sum()):
        return scores
    return scores.sigmoid() if words.has_independent_labels else scores.softmax(0)


def _with_attributions(
    result: Explanation,
    prediction: Prediction,
    source: DataInput,
    layer: str | None,
    steps: int | None,
) -> Explanation:
    if result.method == "grad-cam":
        cam = grad_cam(prediction, source, layer)
        return structs.replace(
            result, attributions={source.name: cam.whole}, layer_map=cam.small, layer=cam.address
        )
    if result.method == "attention":
        return structs.replace(result, attributions={source.name: rollout(prediction, source)})
    if result.method == "occlusion":
        return structs.replace(result, attributions=parts.occlusion(prediction))
    result = structs.replace(result, layer=", ".join(source.addresses))
    if result.method == "gradient":
        return structs.replace(result, attributions=gradients.gradient(prediction))
    if result.method == "gradient-x-input":
        return structs.replace(result, attributions=gradients.gradient_x_input(prediction))
    integral = gradients.integrated_gradients(prediction, steps)
    return structs.replace(
        result,
        attributions=integral.attributions,
        n_steps=integral.steps,
        convergence_error=float(integral.errors[0]),
        converged=bool(integral.converged[0]),
    )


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
    if not windows:
        raise InputError("the first row is all padding", "Give it some tokens.")
    add_up = torch.mean if result.method in _SAME_ALL_OVER_A_PART else torch.sum
    weights = [float(add_up(values[window])) for window in windows]
    return structs.replace(
        result,
        parts=tuple(map(InputPart, names, weights)),
        removal=parts.removal(prediction, source, windows, weights),
    )


def _with_lens(result: Explanation, scores: dict[str, torch.Tensor], words: Words) -> Explanation:
    steps = []
    for address, own in scores.items():
        probabilities = _probabilities(own[0].float(), words)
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


def lens(prediction: Prediction, layer: str | None) -> dict[str, torch.Tensor]:
    """For each block, the scores that come out when its result stands in for the last block's.

    That is the model's own head only if the answer depends on nothing but the last block's result,
    which a run on a blank input shows. `layer` picks other tensors to read, through the same head.
    """
    if prediction.positions is None or not prediction.has_classes:
        raise InputError("the logit lens needs a language model", "Try integrated-gradients.")
    program = prediction.program
    blocks = [call.address for call in _blocks(program)]
    if not blocks and layer is None:
        raise InputError("found no run of like blocks", "Name them with layer, as in 'layers.*'.")
    targets = selection.select(program, layer or blocks)
    notify_of_guesses("reading", [(target.address, target.doubt) for target in targets])
    last = blocks[-1] if blocks else targets[-1].address
    picks = [target.address for target in targets]
    results = prediction.run(prediction.leaves, [*picks, last], output=False).activations
    blank = prediction.blank_leaves()

    def through_head(address: str) -> torch.Tensor:
        if results[address].shape != results[last].shape:
            raise InputError(
                f"{address!r} has another shape than {last!r}, so the head can't read it",
                "Name like blocks with layer, as in 'layers.*'.",
            )
        return prediction.scores_in(prediction.run(blank, replace={last: results[address]}).output)

    if not is_close(prediction.scores, through_head(last)):
        raise InputError(
            f"the answer depends on more than the result of {last!r}, so no head can be told apart",
            "Try integrated-gradients.",
        )
    return {address: through_head(address) for address in picks}


def _blocks(program: Program) -> list[Call]:
    """The last of the outermost runs of numbered modules. Their classes may alternate."""
    runs: dict[str, list[Call]] = defaultdict(list)
    for call in program.calls.all:
        container, _, number = call.path.rpartition(".")
        if number.isdecimal() and not is_torch_leaf(call):
            runs[container].append(call)
    several = [run for run in runs.values() if len(run) > 1]
    return min(reversed(several), key=lambda run: run[0].depth, default=[])


def rollout(prediction: Prediction, source: DataInput) -> torch.Tensor:
    """How much of each token reaches those that the answer is read from, through every layer.

    Each layer is the mean of its heads, averaged with the identity for the residual path. The
    answer is read from the tokens whose last attention has a gradient: a class token, the last
    token, or all that are pooled.
    """
    addresses = _every_attention(prediction.program)
    if not addresses or len(prediction.sources) > 1:
        raise _not_one_stack()
    trace = prediction.run(prediction.leaves, addresses, gradients=True)
    maps, given = list(trace.activations.values()), prediction.leaves[source.place]
    rows, tokens = len(given), maps[0].shape[-1]
    for own in maps:
        has_heads_as_rows = own.dim() == 3 and rows == 1
        if own.shape[-2:] != (tokens, tokens) or not (len(own) == rows or has_heads_as_rows):
            raise _not_one_stack()
    gradient = trace.gradients[list(trace.activations)[-1]]
    if gradient is None or not gradient.any():
        raise InputError("the answer doesn't depend on the last attention", "Try occlusion.")
    is_read = gradient.reshape(rows, -1, tokens, tokens).any(3).any(1)

    identity = reach = torch.eye(tokens, device=maps[0].device)
    for own in maps:
        reach = (own.float().reshape(rows, -1, tokens, tokens).mean(1) + identity) / 2 @ reach
    if source.kind == "tokens" and tokens == given.shape[1]:
        return _mean_row(reach, is_read)
    if source.kind != "image":
        raise _not_one_stack()
    grids = Grids(prediction.program, prediction.program.user_inputs[source.name].name, given)
    if (patches := grids.patches(tokens)) is None:
        raise _not_one_stack()
    is_class_token = is_read.clone()
    is_class_token[:, patches.span] = False
    shares = _mean_row(reach, is_class_token if is_class_token.any() else is_read)
    return grids.over_image(patches.planes(shares[:, :, None]))


def _mean_row(reach: torch.Tensor, is_read: torch.Tensor) -> torch.Tensor:
    return (reach * is_read[:, :, None]).sum(1) / is_read.sum(1, keepdim=True).clamp_min(1)


def _every_attention(program: Program) -> list[str]:
    """An address for each, or none if some attention has no module to itself."""
    try:
        targets = selection.select(program, "**#probs")
    except NotFoundError:
        return []
    addresses = {target.value: target.address for target in targets}
    return list(addresses.values()) if len(addresses) == len(attentions(program)) else []


def _not_one_stack() -> InputError:
    return InputError(
        "attention rollout needs one stack of layers that attend over the input's tokens",
        "Try integrated-gradients.",
    )
