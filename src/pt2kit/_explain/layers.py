"""The methods that look inside: Grad-CAM, attention rollout and the logit lens."""

from collections import defaultdict

import torch
from torch.nn import functional

from pt2kit._errors import InputError, NotFoundError
from pt2kit._explain.prediction import DataInput, Prediction
from pt2kit._ir import selection
from pt2kit._ir.calls import Call
from pt2kit._ir.guesses import notify_of_guesses
from pt2kit._runtime.axes.tracking import track

_MOST_EXTRA_TOKENS = 8  # a class token, and registers


def _patch_grid(tokens: int, image: torch.Tensor) -> tuple[int, int] | None:
    """The rows and columns of square patches that these tokens can end with."""
    height, width = image.shape[-2:]
    for side in range(1, min(height, width) // 2 + 1):
        rows, columns = height // side, width // side
        if 0 <= tokens - rows * columns <= _MOST_EXTRA_TOKENS:
            return rows, columns
    return None


def _over(image: torch.Tensor, small: torch.Tensor) -> torch.Tensor:
    return functional.interpolate(small.float(), image.shape[-2:], mode="bilinear")


def _as_channels(
    prediction: Prediction, source: DataInput, value: str, tensor: torch.Tensor
) -> torch.Tensor | None:
    """A layer's tensor as `[rows, channels, height, width]`, if it is laid over the image."""
    image = prediction.leaves[source.place]
    if tensor.dim() == 3 and (grid := _patch_grid(tensor.shape[1], image)):
        return tensor[:, -grid[0] * grid[1] :].transpose(1, 2).reshape(len(tensor), -1, *grid)
    if tensor.dim() != 4:
        return None
    given = prediction.program.user_inputs[source.name].name
    mark = track(prediction.program, {given: 2}).marks.get(value)
    if mark and mark.positions and not mark.lost:
        is_channels_last = mark.positions[0].axis == 1
    else:  # Windows and merged patches lose the axis, and a grid is then known by its shape.
        is_channels_last = tensor.shape[1] == tensor.shape[2] != tensor.shape[3]
    tensor = tensor.permute(0, 3, 1, 2) if is_channels_last else tensor
    return tensor if min(tensor.shape[2:]) > 1 else None


def grad_cam(
    prediction: Prediction, source: DataInput, layer: str | None
) -> tuple[torch.Tensor, torch.Tensor, str]:
    """The map over the image, the same at the layer's own size, and the layer's address.

    By default that is the last one over the image that the answer depends on. Among tokens it has
    to be a norm, since a class token reads the patches only through the one before its attention.
    """
    if source.kind != "image":
        raise InputError("grad-cam needs an image", "For text, try integrated-gradients.")
    targets = selection.select(prediction.program, layer or "**")
    trace = prediction.run(prediction.leaves, [layer or "**"], gradients=True)
    for target in reversed(targets):
        tensors = trace.activations.get(target.address), trace.gradients.get(target.address)
        if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            continue
        values, gradient = (_as_channels(prediction, source, target.value, t) for t in tensors)  # type: ignore[arg-type]
        if values is None or gradient is None or not gradient.any():
            continue
        is_norm = target.call is not None and "Norm" in target.call.short_class
        if layer or (not target.guessed and (is_norm or tensors[0].dim() == 4)):  # type: ignore[union-attr]
            notify_of_guesses("explaining at", [(target.address, target.doubt)])
            small = (gradient.mean((2, 3), keepdim=True) * values).sum(1, keepdim=True).relu()
            return _over(prediction.leaves[source.place], small), small, target.address
    raise InputError(
        f"{layer!r} isn't laid over the image, or has no gradient there"
        if layer
        else "the program has no layer that is laid over the image",
        "Name one with layer, or try occlusion.",
    )


def rollout(prediction: Prediction, source: DataInput) -> torch.Tensor:
    """How much of each token reaches the one that answers, through every layer's attention.

    Each layer is the mean of its heads, averaged with the identity for the residual path.
    """
    try:
        targets = selection.select(prediction.program, "**#probs")
    except NotFoundError:
        targets = ()
    addresses = list({target.value: target.address for target in targets}.values())
    maps = (
        list(prediction.run(prediction.leaves, addresses).activations.values()) if addresses else []
    )
    given, last = prediction.leaves[source.place], prediction.last_tokens()
    sizes = {size for own in maps for size in own.shape[-2:]}
    tokens = next(iter(sizes), 0)
    grid = _patch_grid(tokens, given) if source.kind == "image" else None
    is_one_stack = len(sizes) == 1 and len(prediction.sources) == 1
    if (
        not is_one_stack
        or any(len(own) != len(given) for own in maps)
        or not (grid or tokens == given.shape[1])
    ):
        raise InputError(
            "attention rollout needs one stack of layers that attend over the same tokens",
            "Try integrated-gradients.",
        )
    identity = reach = torch.eye(tokens, device=maps[0].device)
    for own in maps:
        reach = (own.float().reshape(len(own), -1, tokens, tokens).mean(1) + identity) / 2 @ reach
    shares = reach[:, 0] if last is None else reach[torch.arange(len(reach)), last]
    return (
        _over(given, shares[:, None, -grid[0] * grid[1] :].unflatten(2, grid)) if grid else shares
    )


def lens(prediction: Prediction, layer: str | None) -> dict[str, torch.Tensor]:
    """For each block, the scores that come out when its result stands in for the last block's."""
    if not prediction.is_sequence:
        raise InputError("the logit lens needs a language model", "Try integrated-gradients.")
    picks = [layer] if layer else [call.address for call in _blocks(prediction)]
    results = prediction.run(prediction.leaves, picks).activations
    if len(results) < 2 or len({result.shape for result in results.values()}) > 1:
        raise InputError("found no run of like blocks", "Name them with layer, as in 'layers.*'.")
    last = list(results)[-1]
    return {
        address: prediction.scores_in(
            prediction.run(prediction.leaves, replace={last: result}).output
        )
        for address, result in results.items()
    }


def _blocks(prediction: Prediction) -> list[Call]:
    """The last of the outermost runs of numbered modules of one class."""
    runs: dict[tuple[str, str], list[Call]] = defaultdict(list)
    for call in prediction.program.calls.all:
        container, _, number = call.path.rpartition(".")
        if number.isdecimal():
            runs[container, call.class_name].append(call)
    several = [run for run in runs.values() if len(run) > 1]
    return max(reversed(several), key=lambda run: -run[0].depth, default=[])
