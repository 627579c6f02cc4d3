"""Activations and gradients at any address, and the `Trace` that holds them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeGuard

import torch
import xxhash
from msgspec import Struct
from torch.autograd.graph import GradientEdge, get_gradient_edge

from pt2kit._archive.source import DeviceLike
from pt2kit._edit.extract import Part
from pt2kit._errors import InputError, RunError, first_line, listing
from pt2kit._ir.calls.ambiguity import Doubt, notify_of_guesses
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import ByAddress, Repeats
from pt2kit._ir.select.selection import (
    Selectors,
    Target,
    as_tuple,
    runs_once,
    select,
    silent_modules,
)
from pt2kit._runtime.batch.lanes import Batch, run_batch
from pt2kit._runtime.containers import SAMPLES, Inputs, calls_of
from pt2kit._runtime.executor.machine import Held, Run
from pt2kit._runtime.executor.plan import Options, Plan, Probes, compile_plan
from pt2kit._runtime.executor.runner import Runner, Session, structured
from pt2kit._runtime.inputs import checked_inputs, flat_inputs
from pt2kit._runtime.probes.taps import (
    add_taps,
    check_replacements,
    patch_doubt,
    patch_targets,
    replaced,
    shown_as,
)
from pt2kit._runtime.tensors import choose_device, overlaps, sample_of, spec_of
from pt2kit._runtime.weights import Parts
from pt2kit._torch.memory import in_vmap
from pt2kit._torch.modes import is_plain_tensor


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """What one run produced, keyed by address in order of execution.

    `ambiguous` lists the selected or replaced addresses whose tensor had to be guessed, and `empty`
    the selected modules that left no node in the graph.
    """

    output: Any
    activations: Mapping[str, torch.Tensor]
    gradients: Mapping[str, torch.Tensor | None]
    ambiguous: tuple[str, ...]
    empty: tuple[str, ...]
    _inputs: Callable[[], str | None] | None = None  # gives their fingerprint

    def __repr__(self) -> str:
        addresses = list(self.activations)
        span = f" ({addresses[0]} ... {addresses[-1]})" if len(addresses) > 2 else f" {addresses}"
        gradients = sum(gradient is not None for gradient in self.gradients.values())
        parts = [f"{len(addresses)} activations{span}", f"{gradients} gradients"]
        if self.ambiguous:
            parts.append(f"{len(self.ambiguous)} ambiguous")
        return f"<Trace: {', '.join(parts)}>"


def made_on(trace: Trace) -> str | None:
    """The fingerprint of the inputs that a trace was made on, if that is known."""
    return trace._inputs() if trace._inputs else None


class RetainedGradients(Mapping[str, torch.Tensor | None]):
    """What the caller's own backward passes have left on the activations so far."""

    def __init__(self, activations: ByAddress[torch.Tensor]) -> None:
        self._activations = activations

    def __getitem__(self, address: str) -> torch.Tensor | None:
        tensor = self._activations[address]
        return tensor.grad if getattr(tensor, "requires_grad", False) else None

    def __iter__(self) -> Iterator[str]:
        return iter(self._activations)

    def __len__(self) -> int:
        return len(self._activations)


def capture(
    program: Program,
    call: Inputs = SAMPLES,
    *,
    select: Selectors = "**",
    skip: Selectors = (),
    grad_of: Callable[[object], torch.Tensor] | None = None,
    replace: Mapping[str, object] | None = None,
    steps: Sequence[object] | None = None,
    output: bool = True,
    keep_graph: bool = False,
    through_no_grad: bool = False,
    any_batch: bool = False,
    device: DeviceLike = None,
) -> Any:
    """`pt2kit.capture`, for a program that is loaded.

    The selection becomes taps in a plan, which is kept for the next call. Each step is one run of
    that plan, and a session carries state from one to the next.
    """
    if grad_of is not None and not callable(grad_of):
        raise InputError(
            f"grad_of must be a function, not {grad_of!r}",
            "For example, grad_of=lambda out: out['logits'][:, 0].sum().",
        )
    if steps is not None and (any_batch or keep_graph):
        raise InputError("steps can't go with any_batch or keep_graph", "Use pt2kit.to_module.")
    options = Options(
        choose_device(program, device),
        backward=grad_of is not None or keep_graph,
        through_no_grad=through_no_grad,
        outputs=output or grad_of is not None or steps is not None,
        owns_inputs=steps is not None,
    )
    changes = check_replacements({} if replace is None else replace)
    picks = (as_tuple(select), as_tuple(skip), tuple(changes))
    session = None if steps is None else Session(program, options.device)

    def one(leaves: list[object]) -> Trace:
        """Run once, take the gradients, and carry the state on to the next step."""
        made_on = deferred_fingerprint(leaves)
        batch = Batch.of(program, leaves) if any_batch else None
        selection = _selection(program, *picks, batch is not None, options)
        notify_of_guesses("replacing", selection.doubted_patches.items())
        patches = {target: changes[selector] for target, selector in selection.patched.items()}
        runner = Runner(program, selection.plan, options, session.state if session else None)
        observer = partial(Collector, keep_graph, patches)
        if batch:
            outputs, recorder = run_batch(runner, batch, observer)
        else:
            owned = session.own(leaves) if session else leaves
            inputs = checked_inputs(program, owned, options.device)
            outputs, recorder = runner.observed(inputs, observer)
        records, gradients = recorder.records, None
        if grad_of is not None:
            gradients = gradients_of(grad_of(structured(program, outputs)), records, keep_graph)
        if not keep_graph:
            outputs = [v.detach() if isinstance(v, torch.Tensor) else v for v in outputs]
        if session:
            outputs = list(map(session.released, outputs))
            for record in records.values():
                record.held.tensor = session.released(record.held.tensor)
            session.carry(outputs, inputs)
        result = structured(program, outputs) if output else None
        trace = _trace(program, selection, records, gradients, result, keep_graph)
        if selection.has_run:  # A single capture leaves nothing behind.
            selection.headroom = highest_block(record.held.tensor for record in records.values())
        selection.has_run = True
        return dataclasses.replace(trace, _inputs=made_on)

    with ExitStack() as modes:
        if options.backward:
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.enable_grad())
        traces = [one(flat_inputs(program, step)) for step in calls_of(call, steps)]
    return traces[0] if steps is None else traces


class Captured(Struct):
    target: Target
    held: Held
    edge: GradientEdge | None = None


class Collector:
    def __init__(self, keep_graph: bool, patches: Mapping[Target, object] | None = None) -> None:
        self._patches = patches or {}
        self.keep_graph = keep_graph
        self.records: dict[str, Captured] = {}
        self._repeats = Repeats()

    def patch(self, target: Target, value: torch.Tensor) -> torch.Tensor:
        return replaced(target.address, value, self._patches[target])

    def see(self, run: Run, target: Target, value: Any, handle: torch.Tensor | None) -> None:
        if isinstance(value, Parts):
            for key, part in value.tensors.items():
                self.see(
                    run, Target(f"{target.address}.{key}", target.value, target.time), part, None
                )
            return
        edge = None
        if handle is not None:
            value, edge = handle, get_gradient_edge(handle)
        if isinstance(value, torch.Tensor):
            value = run.release(value if self.keep_graph else value.detach())
        self.records[self._repeats.name(target.address)] = Captured(target, run.hold(value), edge)


class _Selection(Struct):
    plan: Plan
    targets: tuple[Target, ...]
    patched: dict[Target, str]
    empty: tuple[str, ...]
    doubted_patches: dict[str, Doubt]
    has_run: bool = False
    headroom: torch.UntypedStorage | None = None


def _selection(
    program: Program,
    picks: tuple[str, ...],
    skip: tuple[str, ...],
    patches: tuple[str, ...],
    has_lanes: bool,
    options: Options,
) -> _Selection:
    """What the selectors pick, and a plan that taps and patches it. It is kept on the program."""

    def prepare() -> _Selection:
        targets = tensor_targets(program, select(program, picks, skip))
        patched = patch_targets(program, patches)
        if has_lanes and (
            hidden := [t.address for t in (*targets, *patched) if not runs_once(program, t)]
        ):
            raise InputError(
                f"any_batch can't capture {listing(hidden, 3)} from inside a branch or loop",
                "Each row may take its own path. Leave it out with skip.",
            )
        probes = Probes()
        add_taps(
            program, probes, targets, gradients=options.backward, patched=patched, joint=has_lanes
        )
        empty = set(silent_modules(program, skip))
        silent = tuple(path for path in silent_modules(program, picks) if path not in empty)
        return _Selection(
            plan=compile_plan(program, options, probes),
            targets=targets,
            patched=patched,
            empty=silent,
            doubted_patches={t.address: d for t in patched if (d := patch_doubt(program, t))},
        )

    return program.memo(("capture", picks, skip, patches, has_lanes, options), prepare)


def tensor_targets(program: Program, targets: tuple[Target, ...]) -> tuple[Target, ...]:
    """Patterns also match sizes and other scalars. Those count only if nothing else was picked."""
    return tuple(target for target in targets if program.flow.is_tensor(target.value)) or targets


def gradients_of(
    objective: object, records: dict[str, Captured], keep_graph: bool
) -> dict[str, torch.Tensor | None]:
    """The objective's gradient at each record, or None where none flows.

    It is taken at the edge that was saved at capture, so a later in-place write doesn't move it.
    """
    if not isinstance(objective, torch.Tensor) or objective.numel() != 1:
        got = (
            spec_of(objective) if isinstance(objective, torch.Tensor) else type(objective).__name__
        )
        raise InputError(
            f"the objective must be a tensor with one element, but it is {got}",
            "Reduce it, with .sum() for example.",
        )
    gradients: dict[str, torch.Tensor | None] = dict.fromkeys(records)
    edges = {address: record.edge for address, record in records.items() if record.edge}
    if not edges or not objective.requires_grad:
        return gradients
    try:
        found = torch.autograd.grad(
            objective, list(edges.values()), retain_graph=keep_graph, allow_unused=True
        )
    except RuntimeError as error:
        raise RunError(
            f"the backward pass failed: {first_line(error)}",
            "Select only what lies after that operator, so that gradients needn't pass it.",
        ) from error
    for address, gradient in zip(edges, found, strict=True):
        gradients[address] = (
            gradient.contiguous() if gradient is not None and overlaps(gradient) else gradient
        )
    return gradients


def _trace(
    program: Program,
    selection: _Selection,
    records: dict[str, Captured],
    gradients: dict[str, torch.Tensor | None] | None,
    output: object,
    keep_graph: bool,
) -> Trace:
    """One run's records as a `Trace`, which can say why a selected address has no tensor."""
    tensors = {}
    for address, record in records.items():
        tensor = record.held.tensor
        if keep_graph and record.edge:
            tensor.retain_grad()
        elif record.target.kind == "softmax":
            tensor = shown_as(program, record.target, tensor)
            if gradients and (gradient := gradients[address]) is not None:
                gradients[address] = shown_as(program, record.target, gradient)
        tensors[address] = tensor
    absent = dict.fromkeys(selection.empty, "left no node in the graph, so it has no tensor")
    if len(records) != len(selection.targets):
        absent |= {t.address: "lies in a branch or loop that didn't run" for t in selection.targets}
    activations = ByAddress(tensors, absent)
    by_address: Mapping[str, Any] = ByAddress({}, hint="Pass grad_of= to capture gradients.")
    if gradients is not None:
        by_address = ByAddress(gradients, absent)
    elif keep_graph:
        by_address = RetainedGradients(activations)
    guessed = [address for address, record in records.items() if record.target.guessed]
    ambiguous = tuple(dict.fromkeys([*guessed, *selection.doubted_patches]))
    return Trace(output, activations, by_address, ambiguous, selection.empty)


def values_at(
    program: Program,
    targets: Sequence[Target],
    leaves: list[object],
    device: DeviceLike = None,
) -> dict[str, Any]:
    """The values at some targets, running only what they need."""
    options, probes = Options(choose_device(program, device), outputs=False), Probes()
    add_taps(program, probes, targets)
    runner = Runner(program, compile_plan(program, options, probes), options)
    with torch.no_grad():
        inputs = checked_inputs(program, leaves, options.device)
        records = runner.observed(inputs, lambda: Collector(False))[1].records
    return {address: record.held.tensor for address, record in records.items()}


def with_samples(parent: Program, part: Part, inputs: Inputs = SAMPLES) -> Program:
    seen = values_at(parent, part.inputs, flat_inputs(parent, inputs))
    if any(target.address not in seen for target in part.inputs):
        return part.program  # It lies in a branch that these inputs don't take.
    samples = tuple(sample_of(seen[target.address]) for target in part.inputs)
    return dataclasses.replace(part.program, read_samples=lambda: samples)


# Keeps a dropped trace's memory in the process, for the next capture to use.
#
# glibc hands the top of its heap back to the system as soon as that is free. The next capture would
# then pay a page fault for every page that it fills, which can take longer than the run itself. The
# heap can't shrink past a block that is in use, so it is enough to hold the highest one. All that
# lies below it stays free for any use.


# glibc maps a larger block apart from its heap, so holding one would keep nothing else.
_LARGEST_HEAP_BLOCK = 32 << 20
_LEAST_KEPT, _MOST_KEPT = 1 << 20, 512 << 20


def highest_block(captured: Iterable[object]) -> torch.UntypedStorage | None:
    """The storage to hold, unless there is too little memory to matter or too much to keep."""
    storages = [value.untyped_storage() for value in captured if is_plain_tensor(value)]
    blocks = {own.data_ptr(): own for own in storages if own.nbytes() < _LARGEST_HEAP_BLOCK}
    total = sum(block.nbytes() for block in blocks.values())
    return blocks[max(blocks)] if _LEAST_KEPT <= total <= _MOST_KEPT else None


_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def fingerprint(inputs: Sequence[object]) -> str:
    """Capture files hold this, so it can't change."""
    digest = xxhash.xxh3_64()
    for leaf in inputs:
        if isinstance(leaf, torch.Tensor):
            values = leaf.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous()
            digest.update(repr(tuple(leaf.shape)).encode())
            flat = values.as_strided((values.numel(),), (1,))
            digest.update(flat.view(torch.uint8).numpy().data)
        else:
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def fingerprints(inputs: Sequence[object]) -> Iterator[str]:
    """Of the inputs as they are, and as a model of each floating dtype would get them."""
    yield fingerprint(inputs)
    for dtype in _FLOATS:
        yield fingerprint([v.to(dtype) if _is_float(v) else v for v in inputs])


def deferred_fingerprint(inputs: Sequence[object]) -> Callable[[], str] | None:
    """For a run that is about to start. Reading a device now would stall it, so that is put off."""
    tensors = [leaf for leaf in inputs if isinstance(leaf, torch.Tensor)]
    if in_vmap() or not all(map(_has_plain_data, tensors)):
        return None
    if all(tensor.is_cpu for tensor in tensors):
        return partial(str, fingerprint(inputs))
    copies = [leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in inputs]
    return partial(fingerprint, copies)


def _has_plain_data(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _is_float(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
