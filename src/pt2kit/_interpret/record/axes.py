"""Which axes of a captured tensor are the batch and the tokens.

A dynamic size has a symbol, which the file repeats wherever that axis goes. A fixed size may equal
another by chance, so such an axis is followed through the graph.
"""

from collections.abc import Mapping

import torch
from msgspec import Struct

from pt2kit._data.datasets.rows import Batching, Rows, SettingError
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target
from pt2kit._ir.sizes.symbolic import Term, symbols
from pt2kit._ir.spec import shape_text
from pt2kit._runtime.axes.tracking import Tracked, track
from pt2kit._runtime.masks import Mask, padding_masks

MIXED_REMARK = "depends on the other rows of its batch"
ALONE_REMARK = "is that of each row alone, though the model mixes the rows of a batch"
_LAYERS = ("linear", "addmm", "mm", "matmul", "conv1d", "convolution", "lstm", "gru")


class Found(Struct, frozen=True):
    """Some axes of a tensor, and what the store should say if they aren't certain."""

    axes: tuple[int, ...] = ()
    remark: str = ""


def declared_shape(program: Program, target: Target) -> tuple[Term, ...] | None:
    """The shape as the file has it. It has none for attention probabilities."""
    return program.flow.spec(target.value).shape if target.kind in ("value", "input") else None


def _followed(
    program: Program, tracked: Tracked, target: Target, tensor: torch.Tensor, size: int
) -> list[int]:
    """The axes of a captured tensor that are the followed one, whole."""
    mark = tracked.marks.get(target.value)
    positions = mark.positions if mark else ()
    # Probabilities are shown with their heads apart, where the graph may merge them with the batch.
    unfolded = tensor.dim() - len(tracked.links.shape(target.value))
    axes = [
        position.axis + (unfolded if position.axis else 0)
        for position in positions
        if position.is_whole or (unfolded and position.axis == 0 and position.outer == 1)
    ]
    if target.kind == "fused":  # Its value is the weighted sum, which lacks the keys' axis.
        key = tracked.marks.get(program.flow.steps[target.time].reads[1])
        if key and any(position.axis == tensor.dim() - 2 for position in key.positions):
            axes.append(tensor.dim() - 1)
    return sorted({axis for axis in axes if axis < tensor.dim() and tensor.shape[axis] == size})


class BatchAxis:
    """The batch of the inputs, in any tensor of the program."""

    def __init__(self, batching: Batching) -> None:
        self._batching = batching
        self._program = batching.program
        values = zip(self._program.user_inputs.values(), batching.batched, strict=True)
        self._tracked = track(self._program, {value.name: 0 for value, own in values if own})

    @property
    def may_mix_outputs(self) -> bool:
        marks = map(self._tracked.marks.get, self._program.flow.outputs)
        return any(mark.mixed or mark.unsure for mark in marks if mark)

    def reaches(self, target: Target) -> bool:
        """Whether the tensor depends on the rows at all."""
        return target.value in self._tracked.marks

    def of(self, target: Target, tensor: torch.Tensor, count: int) -> Found:
        """The one axis that has the tensor's `count` rows, if there is one."""
        batching, shape = self._batching, declared_shape(self._program, target)
        if target.address.startswith("weight:"):
            return Found()
        axes = _followed(self._program, self._tracked, target, tensor, count)
        if batching.fixed is None and shape is not None:
            axes = [axis for axis, term in enumerate(shape) if str(term) in batching.terms]
        elif batching.fixed == 1 and len(axes) != 1:
            # The whole tensor is one sample's, so taking any axis of size 1 loses nothing.
            axes = [axis for axis, size in enumerate(tensor.shape) if size == 1]
            axes = [0] if axes[:1] == [0] else axes
        mark = self._tracked.marks.get(target.value)
        remark = ""
        if mark and mark.mixed:
            remark = MIXED_REMARK if batching.fixed != 1 else ALONE_REMARK
        elif mark and batching.fixed != 1 and mark.unsure:
            remark = f"may depend on the other rows of its batch, through %{mark.unsure.name}"
        return Found(tuple(axes) if len(axes) == 1 else (), remark)


class TokenAxis(Struct, eq=False):
    """The token axis that some inputs share. `seeds` has its place in each of them.

    `is_doubtful` if nothing shows whether the `mask` belongs to these tokens.
    """

    seeds: dict[str, int]
    length: int
    tracked: Tracked
    mask: str | None = None
    is_doubtful: bool = False


class Tokens:
    """The token axes of all the inputs, each with its mask if it has one."""

    def __init__(self, batching: Batching, rows: Rows, masks: Mapping[str, Mask]) -> None:
        self._program = program = batching.program
        self._columns = columns = batching.columns(rows)
        self._specs = {
            p.name: p.spec for p in program.inputs if p.name in columns and p.spec.shape[1:]
        }
        self.sequences: list[TokenAxis] = []
        self._unplaced: list[str] = []  # inputs, such as images, with no one axis of tokens
        for mask in masks.values():
            self._add_masked(mask)
        for name in self._specs:
            if name not in padding_masks(program) and not self._is_placed(name):
                self._add_unmasked(name)

    def _is_placed(self, name: str) -> bool:
        return any(name in sequence.seeds for sequence in self.sequences)

    def _is_ids(self, name: str) -> bool:
        return len(self._specs[name].shape) == 2 and "int" in self._specs[name].dtype

    def _track(self, seeds: Mapping[str, int]) -> Tracked:
        values = {self._program.user_inputs[name].name: axis for name, axis in seeds.items()}
        return track(self._program, values)

    def _add_masked(self, mask: Mask) -> None:
        """A mask that the graph doesn't read belongs to the first ids, or input, that it fits."""
        values = self._columns[mask.name]
        length = mask.tokens(values).shape[1]
        sizes = {name: list(self._columns[name].shape) for name in self._specs if name != mask.name}
        fitting = [name for name in sizes if length in sizes[name][1:]]
        fitting.sort(key=lambda name: (name not in mask.covers, not self._is_ids(name)))
        seeds = {}
        if fitting and sizes[fitting[0]][1:].count(length) == 1:
            seeds[fitting[0]] = sizes[fitting[0]].index(length, 1)
        if mask.name in self._specs:
            seeds[mask.name] = 1 if values.shape[1] == length else values.dim() - 1
        if not seeds and fitting:
            seeds[fitting[0]] = sizes[fitting[0]].index(length, 1)
        if not seeds:
            raise SettingError(
                f"the mask {mask.name!r} has {length} tokens, and no input has as many",
                "Name another with --mask (mask= in Python), or '' for none.",
            )
        if not any(map(self._is_placed, seeds)):  # The mask that the user named comes first.
            self._add(TokenAxis(seeds, length, self._track(seeds), mask.name))

    def _add_unmasked(self, name: str) -> None:
        axis = self._token_axis(name)
        if axis is None:
            self._unplaced.append(name)
            return
        sequence = TokenAxis(
            {name: axis}, self._columns[name].shape[axis], self._track({name: axis})
        )
        for other in self.sequences:
            mask = padding_masks(self._program).get(other.mask or "")
            is_rival = other.mask and not mask and other.length == sequence.length
            if (is_rival and not name.startswith("decoder_")) or (mask and name in mask.covers):
                sequence.mask, sequence.is_doubtful = other.mask, True
        self._add(sequence)

    def _add(self, sequence: TokenAxis) -> None:
        """Any other input that must line up with the tokens has them too."""
        for name in self._specs:
            if self._is_placed(name) or name in sequence.seeds:
                continue
            position = sequence.tracked.implied.get(self._program.user_inputs[name].name)
            if position and position.axis:
                sequence.seeds[name] = position.axis
            elif self._is_ids(name) and self._lines_up(name, sequence):
                sequence.seeds[name] = 1
        sequence.tracked = self._track(sequence.seeds)
        self.sequences.append(sequence)

    def _lines_up(self, ids: str, sequence: TokenAxis) -> bool:
        """Whether some value has both on one axis, as positions and tokens come to be."""
        if self._columns[ids].shape[1] != sequence.length:
            return False
        own = self._track({ids: 1})
        length = own.links.shape(self._program.user_inputs[ids].name)[1]
        for value, mark in own.marks.items():
            other = sequence.tracked.marks.get(value)
            for position in set(mark.positions) & set(other.positions if other else ()):
                if position.is_whole and own.links.shape(value)[position.axis] == length:
                    return True
        return False

    def _token_axis(self, name: str) -> int | None:
        """Of features, it is the axis that outlasts the first layer, which consumes the other."""
        shape = self._specs[name].shape
        if self._is_ids(name) or not isinstance(shape[1], int):
            return 1
        if len(shape) != 3:
            return None
        tracked = {axis: self._track({name: axis}).marks for axis in (1, 2)}
        for step in self._program.flow.steps:
            if step.name in tracked[1] and step.node.op in _LAYERS:
                left = [a for a, marks in tracked.items() if marks[step.name].positions]
                return left[0] if len(left) == 1 else None
        return None

    def _terms(self, sequence: TokenAxis) -> list[Term]:
        """The dynamic sizes that the file gives to these tokens."""
        terms = [self._specs[name].shape[axis] for name, axis in sequence.seeds.items()]
        return [term for term in terms if symbols(term)]

    def of(
        self, address: str, target: Target, tensor: torch.Tensor, batch: int
    ) -> dict[int, TokenAxis]:
        """The tensor's token axes. Raises if the file can't tell them."""
        found: dict[int, TokenAxis] = {}
        for sequence in self.sequences:
            for axis in self._axes(sequence, target, tensor):
                if axis == batch:
                    continue
                first = found.setdefault(axis, sequence)
                if sequence.mask not in (None, first.mask):
                    raise _unknown_axis(address, tensor, "two masks lie along one axis")
        shape = declared_shape(self._program, target)
        for axis, size in enumerate(tensor.shape):
            alike = [own for own in self.sequences if own.length == size]
            if axis == batch or axis in found:
                continue
            if shape is not None and symbols(shape[axis]):
                alike = [own for own in alike if str(shape[axis]) in map(str, self._terms(own))]
            else:
                alike = [own for own in alike if not self._terms(own) and _is_lost(own, target)]
                if alike:
                    raise _unknown_axis(
                        address, tensor, "the graph splits or hides them on the way"
                    )
            if len({own.mask for own in alike}) > 1:
                raise _unknown_axis(address, tensor, f"several inputs have {size} tokens")
            if alike:
                found[axis] = alike[0]
        return found

    def _axes(self, sequence: TokenAxis, target: Target, tensor: torch.Tensor) -> list[int]:
        axes = _followed(self._program, sequence.tracked, target, tensor, sequence.length)
        position = sequence.tracked.implied.get(target.value)
        if position and position.is_whole and tensor.shape[position.axis] == sequence.length:
            axes.append(position.axis)
        return axes

    def reshaped(self, target: Target, tensor: torch.Tensor) -> dict[int, TokenAxis]:
        """Axes that come from the tokens. Some may be cut, strided or merged with another."""
        found: dict[int, TokenAxis] = {}
        shape = declared_shape(self._program, target) or ()
        for sequence in self.sequences:
            own = {symbol for term in self._terms(sequence) for symbol in symbols(term)}
            axes = [axis for axis, term in enumerate(shape) if symbols(term) & own]
            for axis in axes if own else _carrying(sequence.tracked, target, tensor):
                found.setdefault(axis, sequence)
        return found

    def has_places(self, target: Target, tensor: torch.Tensor) -> bool:
        """Whether it has a grid or a sequence from an input that has no one token axis."""
        return tensor.dim() > 2 and any(
            _carrying(self._track({name: axis}), target, tensor)
            for name in self._unplaced
            for axis in range(1, len(self._specs[name].shape))
            if len(self._specs[name].shape) > 2
        )


def _carrying(tracked: Tracked, target: Target, tensor: torch.Tensor) -> list[int]:
    mark = tracked.marks.get(target.value)
    axes = [position.axis for position in mark.positions] if mark else []
    return [axis for axis in axes if axis < tensor.dim() and tensor.shape[axis] > 1]


def _is_lost(sequence: TokenAxis, target: Target) -> bool:
    mark = sequence.tracked.marks.get(target.value)
    return mark is not None and mark.lost


def _unknown_axis(address: str, tensor: torch.Tensor, reason: str) -> SettingError:
    return SettingError(
        f"can't tell which axis of {address!r}, {shape_text(tensor.shape)}, has the tokens: "
        f"{reason}",
        "Say which with --token-axis (token_axes= in Python), or skip this address.",
    )
