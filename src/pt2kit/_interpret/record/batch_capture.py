"""Runs one batch: its activations, each row's loss, and each row's own gradient."""

from collections.abc import Mapping

import torch
from msgspec import Struct

from pt2kit._data.datasets.rows import Batching, Rows, call_user
from pt2kit._data.objective import parse_objective
from pt2kit._errors import InputError
from pt2kit._interpret.record.settings import Settings
from pt2kit._ir.program import Program
from pt2kit._runtime.axes.tracking import output_axes
from pt2kit._runtime.containers import call_of
from pt2kit._runtime.probes.capture import capture
from pt2kit._runtime.tensors import choose_device, spec_of
from pt2kit._torch.modes import seeded_generators

Axes = Mapping[str, int | None]


class Traced(Struct):
    activations: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]
    losses: torch.Tensor | None
    ambiguous: tuple[str, ...]


class BatchCapturer:
    def __init__(self, batching: Batching, settings: Settings) -> None:
        self._batching = batching
        self._settings = settings
        self.device = choose_device(batching.program, settings.device)

    def trace(self, rows: Rows, counted: slice = slice(None)) -> Traced:
        """Gradients are those of the summed losses of the `counted` rows."""
        program, settings = self._batching.program, self._settings
        losses: list[torch.Tensor] = []

        def objective(output: object) -> torch.Tensor:
            assert callable(settings.grad_of)
            batch = self._batching.as_given(rows, self.device)
            found = call_user("grad_of", settings.grad_of, output, batch)
            losses.append(_one_per_row(found, len(rows.samples)))
            return losses[0][counted].sum()

        # Random operators draw the same on any rank, and after a resume.
        with torch.no_grad(), seeded_generators((settings.seed + rows.samples[0]) % 2**63):
            trace = capture(
                program,
                call_of(program, rows.inputs),
                select=settings.select,
                skip=settings.skip,
                grad_of=objective if settings.grad_of else None,
                output=False,
                through_no_grad=settings.through_no_grad,
                device=self.device,
            )
        return Traced(
            {address: _dense(value) for address, value in trace.activations.items()},
            {a: _dense(value) for a, value in trace.gradients.items() if value is not None},
            losses[0].detach() if losses else None,
            trace.ambiguous,
        )

    def mixes_rows(self, rows: Rows, axes: Axes) -> bool:
        """Whether one row's loss reaches another row, as it does through batch statistics."""
        count = len(rows.samples)
        for row in (0, count - 1) if self._settings.grad_of and count > 1 else ():
            others = [other for other in range(count) if other != row]
            for address, gradient in self.trace(rows, slice(row, row + 1)).gradients.items():
                if (axis := axes[address]) is not None and gradient.movedim(axis, 0)[others].any():
                    return True
        return False

    def trace_row_by_row(self, rows: Rows, count: int, axes: Axes) -> Traced:
        """For a program that mixes rows: one backward pass for each of the first `count`."""
        traced = self.trace(rows, slice(count))
        traced.gradients = {address: whole.clone() for address, whole in traced.gradients.items()}
        for row in range(count):
            for address, gradient in self.trace(rows, slice(row, row + 1)).gradients.items():
                if (axis := axes.get(address)) is not None:
                    traced.gradients[address].select(axis, row).copy_(gradient.select(axis, row))
        return traced


def _one_per_row(losses: object, count: int) -> torch.Tensor:
    if isinstance(losses, torch.Tensor) and losses.is_floating_point():
        has_rows_first = count == 1 or losses.shape[:1] == (count,)
        if losses.numel() == count and has_rows_first:
            return losses.reshape(count)
    raise InputError(
        f"grad_of must return one float for each of {count} rows, but gave {spec_of(losses)}",
        "Don't reduce over the batch: pass reduction='none' to a loss function.",
    )


def _dense(value: object) -> torch.Tensor:
    tensor = torch.as_tensor(value)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


class RowObjective:
    """The objective, applied to each row as to a batch of one."""

    def __init__(self, program: Program, text: str) -> None:
        self.text = text
        self._objective = parse_objective(program, text)
        # Stores hold a hash of exactly this, so it can't change without stopping their resumes.
        self.described_by = (
            "Batching",
            "list",
            ["list", self._objective.output, "list", text],
            text,
        )
        self._batching = batching = Batching(program)
        batched = {
            name: 0 for name, own in zip(batching.names, batching.batched, strict=True) if own
        }
        self._axes = output_axes(program, self._objective.output, batched)

    def __call__(self, output: object, batch: object) -> torch.Tensor:
        if isinstance(batch, Mapping):
            columns = batch
        else:
            items = batch if isinstance(batch, tuple) else (batch,)
            columns = dict(zip(self._batching.program.arguments, items, strict=False))
        if self._batching.fixed == 1:
            return self._objective(output, columns)
        if len(self._axes) != 1:
            raise InputError(
                f"{self.text!r} needs an output with one axis for the batch",
                "Give --grad script.py:func, which returns one loss for each row.",
            )
        matrices = {name: v for name, v in columns.items() if getattr(v, "ndim", 0) >= 2}
        losses = [
            self._objective.of_tensor(part, {n: v[row : row + 1] for n, v in matrices.items()})
            for row, part in enumerate(self._objective.tensor_in(output).split(1, self._axes[0]))
        ]
        return torch.stack(losses)
