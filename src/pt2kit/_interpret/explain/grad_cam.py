"""Grad-CAM, for convolutions and for vision transformers.

It needs to know which of a program's tensors lie over its image, and how. A size that fits is no
proof of that, so `Grids` follows the image through the graph.
"""

import torch
from msgspec import Struct
from torch.nn import functional

from pt2kit._errors import InputError
from pt2kit._interpret.explain.prediction import DataInput, Prediction
from pt2kit._ir.calls.ambiguity import notify_of_guesses
from pt2kit._ir.graph.aliasing import VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.selection import Target
from pt2kit._ir.sizes.constraints import Constraints

_LAST_AXIS_NORMS = ("LayerNorm", "RMSNorm")


_KEEP_THE_PLANE = ("conv", "pool2d", "upsample", "pad")  # parts of operators' names
_MIX_AXES = (VIEWS - {"slice", "split", "split_with_sizes", "chunk", "expand", "expand_as"}) | {
    "matmul",
    "bmm",
    "einsum",
    "linear",
}


class Patches(Struct, frozen=True):
    """Among some tokens, a grid of patches row by row, from the token `start` on."""

    start: int
    rows: int
    columns: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.rows * self.columns)

    def planes(self, tokens: torch.Tensor) -> torch.Tensor:
        """`[batch, tokens, channels]` as `[batch, channels, rows, columns]`."""
        return torch.unflatten(tokens[:, self.span].transpose(1, 2), 2, (self.rows, self.columns))


class Grids:
    """`image` is the tensor that the program is given as the flow's value `name`."""

    def __init__(self, program: Program, name: str, image: torch.Tensor) -> None:
        self._flow = program.flow
        self.image = image
        self._sizes = dict(Constraints.of(program).example_sizes())
        for term, size in zip(self._flow.spec(name).shape, image.shape, strict=True):
            if not isinstance(term, int):
                self._sizes[str(term)] = size
        self.planar = {name}
        for step in self._flow.steps:
            self.planar.update(own for own in step.defines if self._keeps_plane(step, own))
        height, width = image.shape[2:]
        known = sorted({self._shape(own)[2:] for own in self.planar})
        cut = [(height // side, width // side) for side in range(1, min(height, width) // 2 + 1)]
        self.known = [grid for grid in (*known, *cut) if min(grid) > 1]

    def patches(self, tokens: int) -> Patches | None:
        """Where the patches lie among this many tokens.

        A class token, registers or queries are joined to the patches by a `cat`, whose operands
        say where those start.
        """
        for step in self._flow.steps:
            if step.node.op not in ("cat", "concat") or len(shape := self._shape(step.name)) != 3:
                continue
            if step.node.argument("dim", 0) % 3 == 1 and shape[1] == tokens:
                parts = [step.value(part) for part in step.node.argument("tensors")]
                lengths = [self._shape(part)[1] for part in parts if part]
                # Of parts that could be a grid, the longest is the patches.
                if found := self._grid_of(
                    max(lengths), sum(lengths[: lengths.index(max(lengths))])
                ):
                    return found
        return self._grid_of(tokens, 0)

    def over_image(self, planes: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(planes.float(), self.image.shape[2:], mode="bilinear")

    def _grid_of(self, count: int, start: int) -> Patches | None:
        fitting = (grid for grid in self.known if grid[0] * grid[1] == count)
        return next((Patches(start, *grid) for grid in fitting), None)

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._flow.spec(name).at(self._sizes).sizes)

    def _keeps_plane(self, step: Step, result: str) -> bool:
        """Whether the step makes `[batch, channels, height, width]` from a tensor that is so."""
        if not self._flow.is_tensor(result) or len(shape := self._shape(result)) != 4:
            return False
        op = step.node.op
        if "conv" in op:
            return True
        sources = [name for name in step.reads if name in self.planar]
        if any(word in op for word in _KEEP_THE_PLANE):
            return bool(sources)
        if op == "permute" and self._undoes_channels_last(step):
            return True
        is_mixing = op in _MIX_AXES or "attention" in op
        return not is_mixing and any(self._shape(name)[2:] == shape[2:] for name in sources)

    def _undoes_channels_last(self, step: Step) -> bool:
        grids = {self._shape(name)[2:] for name in self.planar}
        order = tuple(axis % 4 for axis in step.node.argument("dims"))
        return order == (0, 3, 1, 2) and self._shape(step.name)[2:] in grids


class NoLayerError(InputError):
    """Nothing that was selected lies over the image."""


class Cam(Struct):
    """The map at the size of the image, and at that of the layer at `address`."""

    whole: torch.Tensor
    small: torch.Tensor
    address: str


def grad_cam(prediction: Prediction, source: DataInput, layer: str | None) -> Cam:
    """The channels of a layer, each weighted by its mean gradient, where their sum is positive.

    By default the layer is the last one over the image that the answer depends on. Among tokens it
    has to be a norm, since a class token reads the patches only through the one before its
    attention.
    """
    if source.kind != "image":
        raise InputError(
            "grad-cam needs an image, as [rows, channels, height, width]",
            "Try integrated-gradients.",
        )
    program = prediction.program
    grids = Grids(program, program.user_inputs[source.name].name, prediction.leaves[source.place])
    targets = selection.select(program, layer or "**")
    if layer is None:
        targets = tuple(
            target
            for target in targets
            if not target.guessed and (target.value in grids.planar or _is_norm(target))
        )
    trace = prediction.run(prediction.leaves, [own.address for own in targets], gradients=True)
    for target in reversed(targets):
        if (gradient := trace.gradients.get(target.address)) is None:
            continue
        values = _as_planes(grids, target, trace.activations[target.address])
        gradient = _as_planes(grids, target, gradient)
        if values is not None and gradient is not None and gradient.any():
            notify_of_guesses("explaining at", [(target.address, target.doubt)])
            weights = gradient.float().mean((2, 3), keepdim=True)
            small = (weights * values).sum(1, keepdim=True).relu()
            # A block often hands its result up through its parents, whose names say less.
            innermost = next(own for own in targets if own.value == target.value)
            return Cam(whole=grids.over_image(small), small=small, address=innermost.address)
    if layer:
        raise NoLayerError(
            f"{layer!r} isn't laid over the image, or has no gradient there",
            "Name another layer, or leave it out.",
        )
    raise NoLayerError(
        "the program has no layer that is laid over the image",
        "Name one with layer, or try occlusion.",
    )


def _is_norm(target: Target) -> bool:
    """Whether it is a norm whose channels are the last axis."""
    return target.call is not None and target.call.short_class.endswith(_LAST_AXIS_NORMS)


def _as_planes(grids: Grids, target: Target, tensor: torch.Tensor) -> torch.Tensor | None:
    """A layer's tensor as `[rows, channels, height, width]`, if it is laid over the image."""
    if tensor.shape[:1] != grids.image.shape[:1] or target.address.endswith("#probs"):
        return None
    if target.value in grids.planar:
        return tensor if min(tensor.shape[2:]) > 1 else None
    if tensor.dim() == 3 and (patches := grids.patches(tensor.shape[1])):
        return patches.planes(tensor)
    if tensor.dim() != 4:
        return None
    is_last, is_first = (tensor.shape[axis : axis + 2] in grids.known for axis in (1, 2))
    if is_last and (_is_norm(target) or not is_first):
        return tensor.permute(0, 3, 1, 2)
    return tensor if is_first and not is_last else None
