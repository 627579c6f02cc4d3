"""Several calls of a program in a row, with its state carried from each to the next."""

from collections.abc import Mapping
from typing import Any

import torch

from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import Address
from pt2kit._ir.weights import MUTATION_ROLES, Role
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.tensors import copy_with_strides
from pt2kit._runtime.weights import Weights
from pt2kit._torch.memory import storage_id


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

    def own(self, leaves: list[Any]) -> list[Any]:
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
