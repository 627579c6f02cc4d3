"""Rounds a layer's weight to integers: 8 bits by channel, or 4 bits in groups.

The results are mapped from temporary files, so a model near the size of memory can be rounded.
"""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from msgspec import Struct

from pt2kit._ir.allocation import release_freed_memory

GROUP = 32  # weights that share a scale in 4 bits
FULL_RANGE = 127

_CHUNK = 1 << 22  # weights that are worked on at a time
_CACHED = 1 << 17  # weights that stay in the processor's cache through many passes
_MOST_COLUMNS = 2560
_BLOCK = 32  # columns whose errors are passed on in one product
_CLIPPINGS = (1.06, 1.03, 1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81, 0.77)
_DAMPING = 0.1  # More than is usual, as real inputs are unlike the text that a model writes itself.
_LEAST_SCALE = 1e-12  # XNNPACK refuses a scale of zero.
_LEAST_SPOOLED = 1 << 18


class Rounded(Struct, frozen=True, kw_only=True):
    """A weight is its `levels` times its `scales`. In 4 bits, the levels are packed.

    PT2E's operator for 8 bits also takes `zero_points`, which are all 0.
    """

    bits: int
    levels: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor | None = None


def in_8_bits(weight: torch.Tensor, most: int) -> Rounded:
    """Each output channel's largest magnitude becomes the level `most`."""
    levels, scales = _spooled(weight.shape, torch.int8), torch.empty(len(weight))
    for place, rows in _chunks(weight.flatten(1)):
        scales[place] = (rows.abs().amax(1) / most).clamp_min(_LEAST_SCALE)
        levels.flatten(1)[place] = (rows / scales[place, None]).round_()
    zeros = torch.zeros_like(scales, dtype=torch.int8)
    return Rounded(bits=8, levels=levels, scales=scales, zero_points=zeros)


def in_4_bits(weight: torch.Tensor, inputs: torch.Tensor | None) -> Rounded:
    """With rows of the layer's real `inputs`, each rounding error is made up for by the others."""
    count, width = weight.shape
    levels = torch.empty(count, width, dtype=torch.int8)
    scales = _spooled((count, width // GROUP), torch.bfloat16)
    # Making up for errors costs the cube of the columns, so a wide layer is done in parts.
    span = GROUP * math.ceil(width / GROUP / math.ceil(width / _MOST_COLUMNS))
    for start in range(0, width, span):
        columns, groups = slice(start, start + span), slice(start // GROUP, (start + span) // GROUP)
        compensation = None if inputs is None else _Compensation(inputs[:, columns])
        for place, rows in _chunks(weight[:, columns]):
            levels[place, columns], scales[place, groups] = _rounded(rows, compensation)
    # A row's first half goes in the low four bits, and its second half in the high ones.
    low, high = levels.chunk(2, dim=1)
    packed = _spooled(low.shape, torch.int8)
    torch.bitwise_or(low.bitwise_and_(15), high.bitwise_left_shift_(4), out=packed)
    return Rounded(bits=4, levels=packed, scales=scales)


def _rounded(
    rows: torch.Tensor, compensation: "_Compensation | None"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels and the scales."""
    importance = compensation.importance if compensation else torch.ones(rows.shape[1])
    cached = rows.split(max(1, _CACHED // rows.shape[1]))
    scales = torch.cat([_group_scales(part, importance) for part in cached])
    steps = scales.float().repeat_interleave(GROUP, 1)
    levels = compensation.levels(rows, steps) if compensation else _nearest(rows / steps)
    return levels, scales


def _nearest(values: torch.Tensor) -> torch.Tensor:
    return values.round_().clamp_(-8, 7)


def _group_scales(rows: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """Of a few scales near the one that clips nothing, each group's with the least error.

    They are in bfloat16, which is what XNNPACK keeps, so every runtime gets the same weights.
    """
    groups, importance = rows.unflatten(1, (-1, GROUP)), importance.view(-1, GROUP)
    widest = torch.maximum(groups.amax(2) / 7, groups.amin(2) / -8)
    best, least = widest.bfloat16(), torch.full_like(widest, torch.inf)
    for clipping in _CLIPPINGS:
        scale = (widest * clipping).clamp_min(_LEAST_SCALE).bfloat16()
        step = scale.float()[..., None]
        error = _nearest(groups / step).mul_(step).sub_(groups).square_().mul_(importance).sum(2)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return best


class _Compensation:
    """GPTQ (Frantar and others, 2022): columns are rounded in turn, and later ones make up for it.

    The layer's squared error on its inputs X is a quadratic form in the weights' errors, with the
    matrix H = X'X. So once a column is rounded, the best change to the remaining ones has a closed
    form: the column's error times a row of the upper Cholesky factor of H's inverse. The columns
    with the largest inputs go first, while most others are still free to help.
    """

    def __init__(self, inputs: torch.Tensor) -> None:
        products = inputs.T @ inputs
        diagonal = products.diagonal()
        # Few rows say little about many columns, so they are trusted less.
        damping = _DAMPING * max(1.0, 4 * inputs.shape[1] / len(inputs))
        diagonal += damping * diagonal.mean() + _LEAST_SCALE
        self._order = diagonal.argsort(descending=True)
        # With the order reversed, the inverse of H's lower factor is the factor that we want.
        backwards = self._order.flip(0)
        products = products[backwards[:, None], backwards]
        lower = torch.linalg.cholesky(products)
        products.zero_().diagonal().fill_(1)
        self._factor = torch.linalg.solve_triangular(lower, products, upper=False).flip(0, 1)
        # What a column's squared error costs, after the later ones have made up for it.
        self.importance = self._factor.diagonal()[self._order.argsort()] ** -2

    def levels(self, rows: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        factor = self._factor
        columns, steps = rows.T[self._order].contiguous(), steps.T[self._order].contiguous()
        levels = torch.empty_like(columns)
        for start in range(0, len(columns), _BLOCK):
            end = min(start + _BLOCK, len(columns))
            for at in range(start, end):
                column = columns[at]
                levels[at] = _nearest(column / steps[at])
                # From here on, the column holds its error.
                column.addcmul_(levels[at], steps[at], value=-1).div_(factor[at, at])
                columns[at + 1 : end].addr_(factor[at, at + 1 : end], column, alpha=-1)
            columns[end:].addmm_(factor[start:end, end:].T, columns[start:end], alpha=-1)
        return levels[self._order.argsort()].T.contiguous()


def _chunks(matrix: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """Some rows at a time in float32, with their place."""
    count = max(1, _CHUNK // matrix.shape[1])
    for start in range(0, len(matrix), count):
        place = slice(start, start + count)
        yield place, matrix[place].float().contiguous()


def _spooled(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor to fill. A large one lies in a file, which goes when it does."""
    count = math.prod(shape)
    if count * dtype.itemsize < _LEAST_SPOOLED:
        return torch.empty(shape, dtype=dtype)
    release_freed_memory()
    with tempfile.TemporaryDirectory(prefix="pt2-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "weight")
        path.write_bytes(bytes(count * dtype.itemsize))  # A full disk fails here, and not in a map.
        return torch.from_file(str(path), shared=True, size=count, dtype=dtype).view(shape)
