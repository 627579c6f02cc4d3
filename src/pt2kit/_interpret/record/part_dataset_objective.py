"""An objective such as `logits[:, 281]`, as one loss for each row."""

from collections.abc import Mapping
from typing import Any

import torch

from pt2kit._data.datasets.rows import Batching
from pt2kit._errors import InputError
from pt2kit._data.objective import parse_objective
from pt2kit._ir.program import Program
from pt2kit._runtime.axes.part_observe_padding import output_axes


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

    def __call__(self, output: Any, batch: Any) -> torch.Tensor:
        columns = batch
        if not isinstance(batch, Mapping):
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
