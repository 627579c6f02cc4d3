"""Which axes of a captured tensor are the batch and the tokens."""

from collections.abc import Callable, Mapping

import torch
from msgspec import structs

from pt2kit._dataset.rows import Batching, Rows
from pt2kit._dataset.settings import SettingError
from pt2kit._ir.program import Program
from pt2kit._ir.selection import Target
from pt2kit._ir.spec import shape_text
from pt2kit._ir.symbolic import Term, symbols

Tensors = Mapping[str, torch.Tensor]
Shapes = Mapping[str, tuple[Term, ...]]


def declared_shapes(program: Program, targets: tuple[Target, ...]) -> Shapes:
    """Shapes as the file has them. It has none for attention probabilities."""
    own = (target for target in targets if target.kind in ("value", "input"))
    return {target.address: program.flow.spec(target.value).shape for target in own}


def batch_axes(
    batching: Batching, shapes: Shapes, rows: Rows, tensors: Tensors, run: Callable[[Rows], Tensors]
) -> dict[str, int | None]:
    """Each tensor's batch axis, if it has one. `tensors` came from running `rows`."""
    count = len(rows.samples)
    axes: dict[str, int | None] = {}
    doubtful = {}
    for address, tensor in tensors.items():
        shape = shapes.get(address, tuple(tensor.shape))
        named = [axis for axis, term in enumerate(shape) if str(term) in batching.terms]
        axes[address] = None
        if address.startswith("weight:"):
            continue
        if batching.fixed == 1 and named[:1] == [0]:
            axes[address] = 0
        elif batching.fixed == 1 or (batching.fixed is None and address in shapes):
            axes[address] = named[0] if len(named) == 1 else None
        elif sized := named or [a for a, size in enumerate(shape) if size == count]:
            doubtful[address] = sized
    if doubtful:
        # An equal size proves nothing. The batch axis is the one that turns with the samples.
        before = tensors if (varied := _varied(batching, rows)) is rows else run(varied)
        after = run(batching.take(varied, [count - 1, *range(count - 1)]))
        for address, sized in doubtful.items():
            if address in before and address in after:
                axes[address] = _turning_axis(before[address], after[address], sized)
    return axes


def _varied(batching: Batching, rows: Rows) -> Rows:
    """The rows, with the first made to differ if they are all alike."""
    lead = rows.inputs[batching.lead]
    if not (lead == lead[0]).all():
        return rows
    inputs = list(rows.inputs)
    inputs[batching.lead] = lead = lead.clone()
    lead[0] = lead[0] / 2 + 0.25 if lead.is_floating_point() else lead[0].long() // 2
    return structs.replace(rows, inputs=inputs)


def _turning_axis(before: torch.Tensor, after: torch.Tensor, axes: list[int]) -> int | None:
    def distance(expected: torch.Tensor) -> float:
        wide = torch.complex128 if after.is_complex() else torch.float64
        gap = (expected.cpu().to(wide) - after.cpu().to(wide)).abs()
        return float(gap.nan_to_num(0, 0, 0).sum())

    if before.shape != after.shape or not (change := distance(before)):
        return None
    turning = [axis for axis in axes if distance(before.roll(1, axis)) < change / 100]
    return turning[0] if len(turning) == 1 else None


class Tokens:
    """The token axis of the inputs: that of the mask, or else of the ids, or else a dynamic one."""

    def __init__(self, batching: Batching, rows: Rows, mask: str | None) -> None:
        program, columns = batching.program, batching.columns(rows)
        specs = {p.name: p.spec for p in program.inputs if p.name in columns and p.spec.shape[1:]}
        ids = (name for name, spec in specs.items() if len(spec.shape) == 2 and "int" in spec.dtype)
        dynamic = (name for name, spec in specs.items() if not isinstance(spec.shape[1], int))
        source = mask or next(ids, None) or next(dynamic, None)
        self.length: int | None = columns[source].shape[1] if source else None
        alike = [name for name in specs if columns[name].shape[1] == self.length]
        own = [n for n in alike if n.startswith("decoder_") == str(source).startswith("decoder_")]
        self._terms = {str(specs[name].shape[1]) for name in own}
        self._symbols = {symbol for name in own for symbol in symbols(specs[name].shape[1])}
        rivals = {str(specs[name].shape[1]) for name in alike if name not in own}
        self._has_rival = mask is not None and bool(rivals & self._terms)
        self._is_width = any(self.length in w.spec.shape for w in program.weights.values())

    def axes(
        self, address: str, tensor: torch.Tensor, batch: int, shape: tuple[Term, ...] | None
    ) -> tuple[int, ...]:
        """The tensor's token axes. Raises if the file can't tell them."""
        sized = [a for a, size in enumerate(tensor.shape) if size == self.length and a != batch]
        last = tensor.dim() - 1
        if self._symbols and shape is not None:
            found, doubtful = [a for a in sized if str(shape[a]) in self._terms], False
        elif address.endswith("#probs"):
            found, doubtful = [a for a in sized if a >= last - 1], False
        else:
            found, doubtful = sized, len(sized) > 1 or (sized == [last] and self._is_width)
        if doubtful or (found and self._has_rival):
            raise SettingError(
                f"can't tell which axis of {address!r}, {shape_text(tensor.shape)}, has the "
                f"{self.length} tokens: something else in the program has that size too",
                "Say which with --token-axis (token_axes= in Python), or skip this address.",
            )
        return tuple(found)

    def reshaped(self, shape: tuple[Term, ...] | None) -> set[int]:
        """Axes that grow with the tokens but aren't them, so that the mask doesn't fit."""
        terms = enumerate(shape or ())
        return {a for a, t in terms if symbols(t) & self._symbols and str(t) not in self._terms}
