"""Runs a plan without changing the program or the caller's tensors, once or in a session."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch.autograd.graph import saved_tensors_hooks

from pt2kit._errors import RunError, first_line
from pt2kit._ir.allocation import paused_collection
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Ref, SourceLine, source_line
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import Address
from pt2kit._ir.weights import GRADIENT_ROLES, MUTATION_ROLES, Role
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.executor.machine import (
    RUN,
    Run,
    SharedWrite,
    StepFailure,
    restore_for_backward,
)
from pt2kit._runtime.executor.plan import Options, Plan, memory_of
from pt2kit._runtime.inputs import restrided
from pt2kit._runtime.tensors import copy_with_strides, spec_of, tensor_on, weight_of
from pt2kit._runtime.weights import Weights
from pt2kit._torch.memory import in_vmap, storage_id
from pt2kit._torch.modes import below_autograd
from pt2kit._torch.pytree import tree_leaves

T = TypeVar("T")


def structured(program: Program, outputs: list[object]) -> object:
    """The outputs as the model returns them. A joint graph's gradients follow, in a tuple."""
    result = unflatten(program.out_tree, iter(program.results_among(outputs)))
    pairs = zip(program.output_bindings, outputs, strict=True)
    gradients = [value for binding, value in pairs if binding.role in GRADIENT_ROLES]
    return (result, *gradients) if gradients else result


def named_outputs(program: Program, result: object) -> dict[str, Any]:
    """What `run` returned, by name."""
    gradients = [f"grad/{b.target}" for b in program.output_bindings if b.role in GRADIENT_ROLES]
    return dict(zip((*program.user_outputs, *gradients), tree_leaves(result), strict=True))


class Runner:
    """`state` replaces weights by tensors that the caller owns, and that may be written to."""

    def __init__(
        self,
        program: Program,
        plan: Plan,
        options: Options,
        state: Mapping[str, object] | None = None,
    ) -> None:
        self.program = program
        self.plan = plan
        self.options = options
        self._weights = Weights.of(program, options.device)
        self._state = state or {}
        self._entries: dict[int, list[int]] = {}

    def run(self, inputs: list[object]) -> list[object]:
        """The graph's outputs."""
        return self.observed(inputs, lambda: None)[0]

    def observed(
        self, inputs: list[object], make_observer: Callable[[], T]
    ) -> tuple[list[object], T]:
        """The graph's outputs, and the observer that the plan's probes reported to."""

        def attempt(values: list[object]) -> tuple[list[object], T]:
            observer = make_observer()
            with self.started(values, observer) as state, self.autograd(state):
                return self.finished(state, self.plan.body(state.slots)), observer

        return self.retrying(attempt, inputs)

    def retrying(self, attempt: Callable[[list[object]], T], inputs: list[object]) -> T:
        while True:
            try:
                return attempt(inputs)
            except SharedWrite as write:
                # The write came through an alias that no schema declares. Copy, and start over.
                slots = set(self._entries.get(write.storage, ())) - self.plan.written
                if not slots:
                    raise RunError("the program writes to a weight that can't be copied") from None
                self.plan.written |= slots
            except RunError:
                # Export drops `contiguous()` where it did nothing, so views may need that layout.
                conformed = restrided(self.program, inputs)
                if conformed is None or (self.plan.written and self.options.owns_inputs):
                    raise
                inputs = conformed

    @contextmanager
    def started(self, inputs: list[object], observer: object) -> Iterator[Run]:
        """A run with its inputs and weights in their slots."""
        if len(self._state) < len(self.program.weights) or not self._state:
            self.program.check_unchanged()
        plan = self.plan
        # Where every run reads the same mapped weights, they are put in their slots only once.
        is_reusable = not (self._state or plan.has_writes or self.options.backward)
        filled = plan.filled[1] if is_reusable and plan.filled[0] is self._weights else None
        slots = (filled or plan.slots).copy()
        state = Run(slots, plan.has_writes, observer)
        state.weights = self._weights.shared
        try:
            if not filled:
                with paused_collection():
                    self._place_weights(state)
                plan.filled = (self._weights, slots.copy()) if is_reusable else plan.filled
            slots[RUN] = state
            self._place_inputs(state, inputs)
            yield state
        except StepFailure as failure:
            raise self._explain(failure) from failure.__cause__
        finally:
            state.close()

    def autograd(self, state: Run) -> AbstractContextManager[object]:
        if self.options.skips_autograd:
            return below_autograd()
        if in_vmap() and not self.options.backward:
            return torch.no_grad()
        if not self.options.backward:
            # Some kernels are chosen by grad mode, so it stays on, but nothing is kept for it.
            return (
                saved_tensors_hooks(_forget, _forget) if torch.is_grad_enabled() else nullcontext()
            )
        if self.plan.has_writes:
            return saved_tensors_hooks(state.save_for_backward, restore_for_backward)
        return nullcontext()

    def finished(self, state: Run, outputs: list[object]) -> list[object]:
        if not self.options.backward:
            outputs = [
                v.detach() if isinstance(v, torch.Tensor) and v.requires_grad else v
                for v in outputs
            ]
        return [state.release(value) for value in outputs]

    def _place_weights(self, state: Run) -> None:
        """Fill the weights' slots: from the given state, copied if written to, or else mapped."""
        plan, weights, slots = self.plan, self._weights, state.slots
        own = [(slot, name) for slot, name in plan.weights if name not in self._state]
        if not plan.has_data:
            weights.require_data(name for _, name in own)
            plan.has_data = len(own) == len(plan.weights)
        copies = weights.private(name for slot, name in own if slot in plan.written)
        for slot, name in plan.weights:
            if name in self._state:
                slots[slot] = self._state[name]
            elif name in copies:
                slots[slot] = copies[name].detach() if self.options.backward else copies[name]
            else:
                value = slots[slot] = weights.mapped(name)
                if self.options.backward and type(value) is torch.Tensor:
                    # Each run has its own leaves, so that no gradient lands in the program.
                    slots[slot] = value.detach().requires_grad_(value.requires_grad)
        self._entries = {}
        for slot, _ in own if plan.has_writes else ():
            self._entries.setdefault(storage_id(slots[slot]), []).append(slot)

    def _place_inputs(self, state: Run, inputs: list[Any]) -> None:
        """Fill the inputs' slots. Those of one storage are copied together if one is written."""
        plan, slots = self.plan, state.slots
        groups: dict[int, list[int]] = {}
        for slot, value, operand in zip(
            plan.inputs, inputs, self.program.user_inputs.values(), strict=True
        ):
            if isinstance(value, torch.Tensor) and not self.options.owns_inputs:
                if self.options.backward and value.is_inference():
                    value = value.clone()
                elif self.options.backward and not value.requires_grad:
                    value = value.detach()  # It may be made to require grad.
                groups.setdefault(storage_id(value), []).append(slot)
            if isinstance(operand, Ref):
                slots[slot] = value
        for storage, group in groups.items() if plan.has_writes else ():
            if plan.written.isdisjoint(group):
                state.inputs.add(storage)
                self._entries.setdefault(storage, []).extend(group)
            else:
                for slot, copy in zip(group, _copies([slots[slot] for slot in group]), strict=True):
                    slots[slot] = copy

    def _explain(self, failure: StepFailure) -> RunError:

        slots = failure.slots

        def value_of(name: str) -> object:
            return slots[self.plan.value_slots[name]] if name in self.plan.value_slots else None

        return node_error(self.program, failure.step, failure.__cause__ or failure, value_of)


def _copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of inputs that share a storage, and that must go on seeing each other's writes."""
    if len(tensors) == 1 or not storage_id(tensors[0]) or any(t.requires_grad for t in tensors):
        copies = {id(tensor): copy_with_strides(tensor) for tensor in tensors}
        return [copies[id(tensor)] for tensor in tensors]
    storage = tensors[0].untyped_storage().clone()
    return [tensor_on(storage, weight_of(tensor)) for tensor in tensors]


def _forget(_: object) -> Any:
    return None


def node_error(
    program: Program, step: Step, error: BaseException, value_of: Callable[[str], object]
) -> RunError:
    module = program.calls.owners[step.index].address
    inputs = {program.weight_inputs.get(name, name): value_of(name) for name in step.reads}
    return describe_failure(
        step.name, step.node.target, module, source_line(step.node), inputs, error
    )


def describe_failure(
    name: str,
    target: str,
    module: str,
    source: SourceLine | None,
    inputs: Mapping[str, object],
    error: BaseException,
) -> RunError:
    specs = ", ".join(
        f"{key}: {spec_of(value)}" for key, value in inputs.items() if value is not None
    )
    place = f"module {module!r}" if module else "the root module"
    hint = f"Its inputs: {specs or 'none'}"
    if source:
        hint = f"At {source}\n  {hint}"
    return RunError(f"node %{name} ({target}) failed in {place}: {first_line(error)}", hint)


class Session:
    """Owns copies of what the program mutates. Its runs need `Options.owns_inputs`."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._program = program
        memory = memory_of(program)
        returned = {b.target for b in program.output_bindings if b.role in MUTATION_ROLES}
        mutated = {
            n
            for value, n in program.weight_inputs.items()
            if memory.writers(value) or n in returned
        }
        storages = {program.weights[name].storage for name in mutated}
        names = [name for name, weight in program.weights.items() if weight.storage in storages]
        self.state = _detached(Weights.of(program, device).private(names))
        self._written = [
            isinstance(value, Ref) and (value.name in returned or bool(memory.writers(value.name)))
            for value in program.user_inputs.values()
        ]
        self._copies: dict[int, tuple[Any, torch.Tensor]] = {}

    def own(self, leaves: list[object]) -> list[object]:
        """The inputs of one call. A cache that is passed again has the last call's writes in it."""
        inputs = []
        for leaf, is_written in zip(leaves, self._written, strict=True):
            if is_written and isinstance(leaf, torch.Tensor):
                if id(leaf) not in self._copies:
                    self._copies[id(leaf)] = (leaf, copy_with_strides(leaf.detach()))
                leaf = self._copies[id(leaf)][1]
            inputs.append(leaf.detach() if isinstance(leaf, torch.Tensor) else leaf)
        return inputs

    def carry(self, outputs: list[Any], inputs: list[Any]) -> dict[str, torch.Tensor]:
        """End a call, and give the state by address."""
        program = self._program
        write_back(program, outputs, self.state, inputs)
        self.state = _detached(self.state)
        named = zip(program.user_inputs, inputs, self._written, strict=True)
        state = {
            str(Address("weight", n)): v
            for n, v in self.state.items()
            if isinstance(v, torch.Tensor)
        }
        state |= {
            str(Address("input", name)): leaf for name, leaf, is_written in named if is_written
        }
        return state

    def released(self, value: Any) -> Any:
        """The value, copied if it lies in state that the next call will change."""
        owned = (*self.state.values(), *(copy for _, copy in self._copies.values()))
        return value.clone() if storage_id(value) in set(map(storage_id, owned)) - {0} else value


def _detached(state: Mapping[str, object]) -> dict[str, object]:
    return {name: v.detach() if isinstance(v, torch.Tensor) else v for name, v in state.items()}


def write_back(
    program: Program, outputs: list[Any], state: Mapping[str, Any], inputs: list[Any]
) -> None:
    """A functional graph returns its mutations."""
    names = [b.target for b in program.input_bindings if b.role is Role.USER_INPUT]
    for binding, value in zip(program.output_bindings, outputs, strict=True):
        if binding.role is Role.USER_INPUT_MUTATION:
            inputs[names.index(binding.target)].copy_(value)
        elif binding.role in MUTATION_ROLES:
            state[binding.target].detach().copy_(value.detach())
