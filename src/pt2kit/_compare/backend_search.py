"""Judges a compiler against the program itself."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from pt2kit._bridge.to_exported import to_exported
from pt2kit._compare.search import compare_sides
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Arguments, SavedSide
from pt2kit._compare.verdict import describe
from pt2kit._edit.expose import expose_targets
from pt2kit._edit.extract import extract_call
from pt2kit._edit.shipping import with_plain_outputs
from pt2kit._errors import Error, InputError, RunError, first_line
from pt2kit._ir import calls as module_calls
from pt2kit._ir.program import Program
from pt2kit._ir.selection import runs_once, select
from pt2kit._ir.source import source_line
from pt2kit._observe.metrics import Tolerance
from pt2kit._observe.part_inputs import with_samples
from pt2kit._results.comparison import Comparison
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.inputs import flat_inputs
from pt2kit._torch.generators import seeded_generators
from pt2kit._torch.inductor import compile_ahead
from pt2kit._torch.pytree import tree_leaves, tree_map

Backend = Callable[[Any], Callable[..., Any]]


def named_backend(backend: str | Backend) -> Backend:
    if callable(backend):
        return backend
    if backend != "aoti":
        raise InputError(f"there is no back end {backend!r}", "Give 'aoti', or script.py:func.")

    def aoti(exported: Any) -> Callable[..., Any]:
        with tempfile.TemporaryDirectory() as folder:
            return compile_ahead(exported, str(Path(folder, "compiled.pt2")))

    return aoti


class BackendJudge:
    def __init__(
        self, backend: Backend, tolerance: Tolerance, device: DeviceLike, trust: bool
    ) -> None:
        self._backend = backend
        self._tolerance = tolerance
        self._device = device
        self._trust = trust

    def compare(self, program: Program, call: Arguments) -> Comparison:
        whole = self._outputs_only(program, call)
        if whole.ok:
            return whole
        inner = self._exposed(program, call) or whole
        suspects = [c for c in program.calls.all if c.address == inner.culprit][:1]
        # Exposing a tensor can undo a fusion, so only a block that fails alone is believed.
        lineage = suspects[0].lineage()[:-1] if suspects else []
        found = next(self._failing(program, call, lineage), None)
        children = (
            []
            if found and found[0] is lineage[0]
            else (found[0] if found else program.calls.root).children
        )
        while deeper := next(self._failing(program, call, children), None):
            found, children = deeper, deeper[0].children
        rows = (*(row for row in inner.rows if row.kind == "activation"), *whole.rows)
        if found is None:
            verdict = f"{whole.verdict} No module goes wrong when compiled alone."
            return structs.replace(whole, rows=rows, verdict=verdict)
        culprit, own = found[0], next(row for row in found[1].rows if not row.ok)
        source = str(source_line(culprit.steps[-1].node) or "")
        verdict = (
            f"{culprit.address!r} ({culprit.short_class}) goes wrong also when compiled alone: "
            f"{describe(own)}" + f", at {source}" * bool(source) + "."
        )
        rows = tuple(
            structs.replace(r, own=own) if r.address == culprit.address else r for r in rows
        )
        return structs.replace(
            whole, culprit=culprit.address, verdict=verdict, source=source, rows=rows
        )

    def _failing(
        self, program: Program, call: Arguments, blocks: list[module_calls.Call]
    ) -> Iterator[tuple[module_calls.Call, Comparison]]:
        for block in blocks:
            try:
                part = with_samples(program, extract_call(program, block), *call)
                result = self._outputs_only(part, (None, None))
            except Error:
                continue  # It can't stand alone, or the back end can't take it alone.
            if not result.ok:
                yield block, result

    def _outputs_only(self, program: Program, call: Arguments) -> Comparison:
        outputs = dict(zip(program.user_outputs, self._compiled_run(program, call), strict=False))
        return self._against(program, call, SavedSide({}, {}, outputs))

    def _exposed(self, program: Program, call: Arguments) -> Comparison | None:
        targets = [target for target in select(program, "**") if runs_once(program, target)]
        try:
            leaves = self._compiled_run(expose_targets(program, targets), call)
        except Error:
            return None
        tensors = dict(zip((t.address for t in targets), leaves[-len(targets) :], strict=False))
        return self._against(program, call, SavedSide(tensors, {}))

    def _against(self, program: Program, call: Arguments, saved: SavedSide) -> Comparison:
        result = compare_sides(
            ProgramSide(program, self._device, self._trust), saved, [call], self._tolerance
        )
        return structs.replace(result, unpaired_reference=())

    def _compiled_run(self, program: Program, call: Arguments) -> list[Any]:
        exported = to_exported(with_plain_outputs(program), device=self._device, trust=self._trust)
        place = ProgramSide(program, self._device, self._trust).options.device
        leaves = (
            v.to(place, copy=True) if isinstance(v, torch.Tensor) else v
            for v in flat_inputs(program, *call)
        )
        args, kwargs = unflatten(program.in_tree, leaves)
        try:
            compiled = self._backend(exported)
            with torch.no_grad(), seeded_generators(0):
                result = compiled(*args, **kwargs)
        except Error:
            raise
        except Exception as error:
            raise RunError(
                f"the back end failed with {type(error).__name__}: {first_line(error)}",
                "`pt2 reduce --backend` shrinks the program to the nodes that cause this.",
            ) from error
        return tree_leaves(
            tree_map(lambda v: torch.as_tensor(v) if hasattr(v, "shape") else v, result)
        )
