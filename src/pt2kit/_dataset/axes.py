"""Which axes of a captured tensor are the batch and the tokens.

A dynamic size has a symbol, which the file repeats wherever that axis goes. A fixed size may equal
another by chance, so such an axis is followed through the graph.
"""

import torch
from msgspec import Struct

from pt2kit._dataset.rows import Batching, Rows
from pt2kit._dataset.settings import SettingError
from pt2kit._ir.program import Program
from pt2kit._ir.selection import Target
from pt2kit._ir.spec import shape_text
from pt2kit._ir.symbolic import Term, symbols
from pt2kit._runtime.axes.tracking import Tracked, track

MIXED_REMARK = "depends on the other rows of its batch"
ALONE_REMARK = "is that of each row alone, though the model mixes the rows of a batch"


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


class Tokens:
    """The token axis of the inputs: that of the mask, or else of the ids, or else a dynamic one."""

    def __init__(self, batching: Batching, rows: Rows, mask: str | None) -> None:
        self._program = program = batching.program
        self._mask = mask
        columns = batching.columns(rows)
        specs = {p.name: p.spec for p in program.inputs if p.name in columns and p.spec.shape[1:]}
        ids = [name for name, spec in specs.items() if len(spec.shape) == 2 and "int" in spec.dtype]
        dynamic = [name for name, spec in specs.items() if not isinstance(spec.shape[1], int)]
        source = mask or next(iter(ids + dynamic), None)
        self.length: int | None = columns[source].shape[1] if source else None
        alike = [name for name in specs if columns[name].shape[1] == self.length]
        own = [n for n in alike if n.startswith("decoder_") == str(source).startswith("decoder_")]
        self._terms = {str(specs[name].shape[1]) for name in own}
        self._symbols = {symbol for name in own for symbol in symbols(specs[name].shape[1])}

        # The mask belongs to the ids that are named like it, or else to the first input that fits.
        prefix = str(source).removesuffix("mask").removesuffix("attention_")
        others = sorted(
            (name for name in specs if name != mask and self.length in columns[name].shape[1:]),
            key=lambda name: (name not in own, name not in ids, not name.startswith(prefix)),
        )
        seeds = {mask: 1} if mask in specs else {}
        if others and list(columns[others[0]].shape[1:]).count(self.length) == 1:
            seeds[others[0]] = list(columns[others[0]].shape).index(self.length, 1)
        self._own = self._track(seeds)
        if self._own:  # Any other input that must line up with the tokens has them too.
            for name in others:
                if position := self._own.implied.get(program.user_inputs[name].name):
                    seeds.setdefault(name, position.axis)
            self._own = self._track(seeds)
        self._rivals = self._track({n: 1 for n in alike if n in ids and n not in seeds})

    def _track(self, seeds: dict[str, int]) -> Tracked | None:
        values = {self._program.user_inputs[name].name: axis for name, axis in seeds.items()}
        return track(self._program, values) if values else None

    def of(self, address: str, target: Target, tensor: torch.Tensor, batch: int) -> Found:
        """The tensor's token axes. Raises if the file can't tell them."""
        sized = [a for a, size in enumerate(tensor.shape) if size == self.length and a != batch]
        if not sized:
            return Found()
        found, rivals = (
            self._axes(each, target, tensor, sized) for each in (self._own, self._rivals)
        )
        shape = declared_shape(self._program, target)
        if self._symbols and shape is not None:
            found = [a for a in sized if str(shape[a]) in self._terms and a not in rivals] or found
        elif not self._mask:
            found = sorted({*found, *rivals})
        mark = self._own.marks.get(target.value) if self._own else None
        is_lost = not self._symbols and (self._own is None or bool(mark and mark.lost))
        if is_lost and not found and not rivals and len(sized) == 1:
            return Found(tuple(sized), f"axis {sized[0]} is taken for the tokens by its size alone")
        if (is_lost and found != sized) or (self._mask and set(rivals) - set(found)):
            raise SettingError(
                f"can't tell which axis of {address!r}, {shape_text(tensor.shape)}, has the "
                f"{self.length} tokens: something else in the program has that size too",
                "Say which with --token-axis (token_axes= in Python), or skip this address.",
            )
        return Found(tuple(found))

    def _axes(
        self, tracked: Tracked | None, target: Target, tensor: torch.Tensor, sized: list[int]
    ) -> list[int]:
        if tracked is None or self.length is None:
            return []
        axes = _followed(self._program, tracked, target, tensor, self.length)
        if position := tracked.implied.get(target.value):
            axes += [position.axis] if position.is_whole else []
        return [axis for axis in sized if axis in axes]

    def reshaped(self, target: Target) -> set[int]:
        """Axes that grow with the tokens but aren't them, so that the mask doesn't fit."""
        terms = enumerate(declared_shape(self._program, target) or ())
        return {a for a, t in terms if symbols(t) & self._symbols and str(t) not in self._terms}
