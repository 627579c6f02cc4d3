"""Which of a program's tensors lie over its image, and how. A size that fits is no proof."""

import torch
from msgspec import Struct
from torch.nn import functional

from pt2kit._ir.graph.aliasing import VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints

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
