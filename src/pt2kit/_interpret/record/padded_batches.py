"""Runs texts of uneven length in sorted, padded batches, where that changes no row."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from msgspec import structs

from pt2kit._data.datasets.rows import Bad, Batching, Rows
from pt2kit._errors import InputError, RunError
from pt2kit._interpret.record.reducer import Reduced
from pt2kit._runtime.masks import Mask, padding_masks
from pt2kit._runtime.metrics import is_close

Values = dict[str, Any]
TokenAxes = dict[str, tuple[int, ...]]


def _only_mask(batching: Batching) -> Mask | None:
    masks = list(padding_masks(batching.program).values())
    return masks[0] if len(masks) == 1 else None


def token_inputs(batching: Batching) -> list[int]:
    """The positions of the mask and of the inputs that line up with it, if its length is free."""
    shapes = {port.name: port.spec.shape for port in batching.program.inputs}
    mask = _only_mask(batching)
    if mask is None or batching.most == 1:
        return []
    own = shapes[mask.name]
    if len(own) != 2 or isinstance(own[1], int):
        return []
    return [
        position
        for position, (name, shape) in enumerate(shapes.items())
        if batching.batched[position]
        and shape[1:]
        and (str(shape[1]) == str(own[1]) or (name in mask.covers and len(shape) == 2))
    ]


class PaddedShard:
    """Computes a shard's rows ahead, and hands them out as if each had run at its own length.

    The row with the most padding is also run alone. That shows which axes hold the tokens, and
    whether padding changes anything. If it does, or if a batch fails, those rows run unpadded.
    """

    def __init__(
        self,
        batching: Batching,
        items: Iterable[Rows | Bad],
        reduce: Callable[[Rows], Reduced],
        size: int,
    ) -> None:
        self._batching = batching
        self._reduce = reduce
        self._inputs = token_inputs(batching)
        mask = _only_mask(batching)
        assert mask is not None
        self._mask, self._mask_place = mask, batching.names.index(mask.name)
        self._rows: dict[int, Values] = {}
        good = sorted((item for item in items if isinstance(item, Rows)), key=self._length)
        groups = [good[start : start + size] for start in range(0, len(good), size)]
        groups.sort(key=lambda group: self._length(group[0]) - self._length(group[-1]))
        if not good or self._length(good[0]) == self._length(good[-1]):
            return
        axes = None
        for group in groups:
            if (reduced := self._padded(group)) is None:
                continue
            if axes is None and (axes := self._trial(group, reduced)) is None:
                return
            for row, item in enumerate(group):
                self._rows[item.samples[0]] = _cut(reduced.values, row, axes, self._length(item))

    def reduce(self, rows: Rows) -> Reduced:
        if any(sample not in self._rows for sample in rows.samples):
            return self._reduce(rows)
        parts = [self._rows.pop(sample) for sample in rows.samples]
        values: Values = {}
        for name, first in parts[0].items():
            own = [part[name] for part in parts]
            values[name] = [text for (text,) in own] if isinstance(first, list) else torch.cat(own)
        return Reduced(values=values, counted={}, entries={})

    def _length(self, item: Rows) -> int:
        return int(item.inputs[self._mask_place].shape[1])

    def _padded(self, group: list[Rows]) -> Reduced | None:
        """The results of one batch, padded on the right."""
        filled = []
        for item in group:
            inputs, missing = list(item.inputs), self._length(group[-1]) - self._length(item)
            for position in self._inputs:
                value = inputs[position]
                padding = value.new_zeros(1, missing, *value.shape[2:])
                if position == self._mask_place:
                    padding = self._mask.values(padding.bool(), value.dtype)
                inputs[position] = torch.cat([value, padding], dim=1)
            filled.append(structs.replace(item, inputs=inputs))
        if len(set(map(self._batching.kind, filled))) > 1:
            return None
        try:
            return self._reduce(self._batching.join(filled))
        except (InputError, RunError):
            return None  # The ordinary run names the sample that is to blame.

    def _trial(self, group: list[Rows], padded: Reduced) -> TokenAxes | None:
        """Each value's token axes, if the shortest row is the same alone as in its batch."""
        lengths = self._length(group[0]), self._length(group[-1])
        if lengths[0] == lengths[1]:
            return None
        try:
            alone = self._reduce(group[0]).values
        except (InputError, RunError):
            return None
        tensors = {name: own for name, own in alone.items() if isinstance(own, torch.Tensor)}
        axes = {}
        for name, own in tensors.items():
            sizes = list(zip(own.shape, padded.values[name].shape, strict=False))[1:]
            axes[name] = tuple(axis for axis, pair in enumerate(sizes, 1) if pair == lengths)
        cut = _cut(padded.values, 0, axes, lengths[0])
        return axes if all(is_close(own, cut[name]) for name, own in tensors.items()) else None


def _cut(values: Values, row: int, axes: TokenAxes, length: int) -> Values:
    own = {name: value[row : row + 1] for name, value in values.items()}
    for name, along in axes.items():
        for axis in along:
            own[name] = own[name].narrow(axis, 0, length)
    return own
