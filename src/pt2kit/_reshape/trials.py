"""Holds a program with a freed size to the original, which takes only the old one."""

from collections.abc import Mapping
from typing import Any

import torch

from pt2kit._compare.judge import Judge
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._errors import Error, RunError
from pt2kit._inputs.seeded import seeded_inputs
from pt2kit._ir.program import Program
from pt2kit._observe.metrics import Sums, summed
from pt2kit._reshape.accuracy import outputs_on, own_data
from pt2kit._reshape.pinning import Bounds
from pt2kit._runtime.axes.position import Position
from pt2kit._runtime.axes.tracking import Tracked
from pt2kit._runtime.batch_axes import step_text

_ROWS = 5


class Trial:
    """`axes` gives the freed axis of each input that has it, by the input's position."""

    def __init__(self, original: Program, candidate: Program, axes: Mapping[int, int]) -> None:
        self._original = original
        self._candidate = candidate
        self._axes = axes
        self._samples = own_data(original).fitting[0].leaves
        first, axis = next(iter(axes.items()))
        self.span: int = self._samples[first].shape[axis]
        self._tolerance = Judge(side := ProgramSide(original), side).policy((None, None)).tolerance
        self.found: dict[str, Sums] = {}

    def of_rows(self, tracked: Tracked, bounds: Bounds) -> list[int]:
        """Run whole batches, beside the original on one lane after another. Gives their sizes."""
        low, high = bounds
        counts = sorted({max(low, 1), min(max(_ROWS, low + 1), high or low + _ROWS)})
        lanes = [self._varied(seed) for seed in range(-(-counts[-1] // self.span))]
        expected = [outputs for _, outputs in lanes]
        for count in counts:
            leaves = [
                torch.cat([lane[place] for lane, _ in lanes], axis)
                .narrow(axis, 0, count)
                .contiguous()
                if (axis := self._axes.get(place)) is not None
                else leaf
                for place, leaf in enumerate(self._samples)
            ]
            for name, value in outputs_on(self._candidate, leaves).items():
                parts = [outputs[name] for outputs in expected]
                joined = self._joined(parts, self._position(tracked, name), count)
                self._compare(name, joined, value, f"a batch of {count}")
        if len(lanes) > 1 and all(map(_is_same, expected[0].values(), expected[-1].values())):
            # The run proves nothing then, and all rests on how the axis was followed.
            for value in self._original.flow.outputs:
                if (mark := tracked.marks.get(value)) and mark.unsure:
                    step = step_text(self._original, mark.unsure)
                    raise RunError(f"nothing shows that the rows stay apart in {step}")
        return counts

    def of_lengths(self, bounds: Bounds) -> list[int]:
        """Run short inputs, beside the original on the same ones padded. Gives their lengths."""
        low, high = max(bounds[0], 1), bounds[1] or self.span
        lengths = sorted({low, (low + high) // 2, high})
        leaves, _ = self._varied(1)
        for length in lengths:
            short, padded = list(leaves), list(leaves)
            for place, axis in self._axes.items():
                if self._is_mask(place):
                    padded[place] = torch.zeros_like(leaves[place])
                    padded[place].narrow(axis, 0, length).fill_(1)
                short[place] = padded[place].narrow(axis, 0, length).contiguous()
            expected = outputs_on(self._original, padded)
            for name, value in outputs_on(self._candidate, short).items():
                start = expected[name]
                if isinstance(value, torch.Tensor) and value.dim() == start.dim():
                    for axis, size in enumerate(value.shape):
                        if size == length and start.shape[axis] == self.span:
                            start = start.narrow(axis, 0, length)
                self._compare(name, start, value, f"a length of {length}, against padding")
        return lengths

    def _compare(self, name: str, expected: Any, value: Any, size: str) -> None:
        if isinstance(expected, torch.Tensor):
            sums = summed(expected, value, self._tolerance, merges=True)
            self.found[name] = self.found.get(name, Sums()) + sums
            problem = sums.problem or f"is off by up to {sums.errors(self._tolerance).max_abs:.3g}"
            is_right = sums.errors(self._tolerance).ok
        else:
            is_right, problem = expected == value, f"is {value!r:.40}, not {expected!r:.40}"
        if not is_right:
            raise RunError(f"at {size}, the output {name!r} {problem}")

    def _position(self, tracked: Tracked, output: str) -> Position | None:
        values = self._original.flow.root.resolve([self._original.user_outputs[output]])
        mark = tracked.marks.get(values[0]) if values else None
        return mark.positions[0] if mark and mark.positions else None

    def _joined(self, parts: list[Any], position: Position | None, count: int) -> Any:
        if position is None or not isinstance(parts[0], torch.Tensor):
            return parts[0]
        axis = position.axis
        split = [part.unflatten(axis, (position.outer, self.span, -1)) for part in parts]
        return torch.cat(split, axis + 1).narrow(axis + 1, 0, count).flatten(axis, axis + 2)

    def _is_mask(self, place: int) -> bool:
        return "mask" in self._original.inputs[place].name

    def _varied(self, seed: int) -> tuple[list[Any], dict[str, Any]]:
        """Inputs that the original takes, unlike those of another seed, and its outputs on them.

        Made-up integers may break a rule that the graph doesn't state, and the samples' own then
        have to do.
        """
        generator = torch.Generator().manual_seed(seed)
        made_up = seeded_inputs(self._original, seed)

        def inputs(*, with_new_integers: bool) -> list[Any]:
            leaves = list(self._samples)
            for place, axis in self._axes.items() if seed else ():
                sample = leaves[place]
                if self._is_mask(place):
                    leaves[place] = _padded(sample, axis, seed)
                elif sample.is_floating_point() or sample.is_complex():
                    leaves[place] = _shuffled(sample, generator) if sample.any() else made_up[place]
                    leaves[place] = leaves[place] * (1 + seed / 16)
                elif with_new_integers and made_up[place].shape == sample.shape:
                    leaves[place] = made_up[place]
                else:
                    leaves[place] = sample.roll(seed, -1)
            return leaves

        try:
            leaves = inputs(with_new_integers=True)
            return leaves, outputs_on(self._original, leaves)
        except Error:
            leaves = inputs(with_new_integers=False)
            return leaves, outputs_on(self._original, leaves)


def _shuffled(sample: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The sample's own values stay in the range that the model expects."""
    order = torch.randperm(sample.numel(), generator=generator)
    return sample.flatten()[order].view(sample.shape)


def _padded(mask: torch.Tensor, axis: int, seed: int) -> torch.Tensor:
    """The mask, with padding of another length at the end of each row."""
    if mask.dim() < 2 or axis == mask.dim() - 1:
        return mask
    result, length = mask.clone(), mask.shape[-1]
    for number, row in enumerate(result.unbind(axis)):
        real = length - (seed + number) * max(1, length // 8) % length
        row[..., real:] = 0 if mask.any() else 1
    return result


def _is_same(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else bool(a == b)
