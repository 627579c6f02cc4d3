"""A program as an nn.Module with the original tree, on the same executor."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from pt2kit._errors import InputError, RunError
from pt2kit._ir.program import Program, require_program
from pt2kit._ir.state import is_training
from pt2kit._ir.weights import MUTATION_ROLES, Role
from pt2kit._runtime.batching import run_batch
from pt2kit._runtime.devices import DeviceLike, choose_device
from pt2kit._runtime.hooks import hook_probes, pending_forward
from pt2kit._runtime.inputs import checked_inputs, flat_inputs
from pt2kit._runtime.lanes import Batch
from pt2kit._runtime.plan import Options, compile_plan
from pt2kit._runtime.runner import Runner, structured
from pt2kit._runtime.session import write_back
from pt2kit._runtime.tensors import short_name
from pt2kit._runtime.weights import Parts, Weights
from pt2kit._torch import modules as tables


def to_module(
    program: Program | Mapping[str, Program],
    *,
    any_batch: bool = False,
    device: DeviceLike = None,
    trust: bool = False,
) -> nn.Module:
    """An `nn.Module` that owns a copy of the weights, and acts as the original did.

    Hooks on its submodules fire. For `{name: program}` it is a `ModuleDict`, whose members share
    the state that the programs do. With `any_batch`, it takes any batch size.
    """
    copies: dict[Hashable, Any] = {}
    if isinstance(program, Mapping):
        members = nn.ModuleDict()
        for name, own in program.items():
            tables.children_of(members)[name] = ProgramModule(own, copies, any_batch, device, trust)
        return members
    return ProgramModule(program, copies, any_batch, device, trust)


class _Part(nn.Module):
    """Its children can be indexed and iterated, as a Sequential's or a ModuleDict's can."""

    _baked_mode = False

    def __getitem__(self, key: Any) -> Any:
        children = tables.children_of(self)
        return children[key] if isinstance(key, str) else list(children.values())[key]

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()

    def __len__(self) -> int:
        return len(tables.children_of(self))

    def __bool__(self) -> bool:
        return True

    def train(self, mode: bool = True) -> Any:
        if mode != self._baked_mode:
            baked = "training" if self._baked_mode else "eval"
            raise RunError(
                f"the program was exported in {baked} mode, which is baked into its graph",
                f"Export the model again after calling .{'train' if mode else 'eval'}() on it.",
            )
        return super().train(mode)


class Submodule(_Part):
    _path = ""

    def forward(self, *inputs: Any) -> Any:
        path, forward = pending_forward.get() or (None, None)
        if forward is None or path != self._path:
            raise RunError(
                f"{self._path!r} runs only as part of the whole program",
                f"For it alone, use to_module(pt2kit.extract(program, {self._path!r})).",
            )
        return forward(*inputs)


@lru_cache(maxsize=1024)
def _named_class(name: str) -> type[Submodule]:
    """So that the printed tree, and tools that go by class name, see the original's."""
    return type(name if name.isidentifier() else "Module", (Submodule,), {})


class ProgramModule(_Part):
    def __init__(
        self,
        program: Program,
        copies: dict[Hashable, Any],
        any_batch: bool,
        device: DeviceLike,
        trust: bool,
    ) -> None:
        super().__init__()
        require_program(program)
        program.check_unchanged()
        self._program = program
        self._any_batch = any_batch
        self._device = choose_device(program, device)
        self._parts: dict[str, _Part] = {"": self}
        self._edges: list[tuple[_Part, str, _Part]] = []
        self._constants: dict[str, Any] = {}
        self._places: dict[str, tuple[_Part, bool, str]] = {}
        for path in (*program.calls.listed, *program.calls.by_path):
            self._part(path)
        weights = Weights.of(program, self._device, trust)
        weights.require_data(program.weights)
        for name, tensor in weights.private(program.weights, copies).items():
            self._adopt(name, tensor, copies)
        floats = (
            n for n in self._places if program.weights[n].spec.dtype.startswith(("float", "bfloat"))
        )
        self._witness = next(floats, next(iter(self._places), None))
        for part in self._parts.values():
            part.training = part._baked_mode = is_training(program)

    def _part(self, path: str) -> _Part:
        if path not in self._parts:
            above, _, name = path.rpartition(".")
            parent, calls = self._part(above), self._program.calls.by_path.get(path)
            part = self._parts[path] = _named_class(calls[0].short_class if calls else "")()
            part._path = path
            tables.children_of(parent)[name] = part
            self._edges.append((parent, name, part))
        return self._parts[path]

    def _adopt(self, name: str, tensor: Any, copies: dict[Hashable, Any]) -> None:
        weight = self._program.weights[name]
        if weight.role not in (Role.PARAMETER, Role.BUFFER) or isinstance(tensor, Parts):
            self._constants[name] = tensor
            return
        path, _, key = name.rpartition(".")
        owner, is_parameter = self._part(path), weight.role is Role.PARAMETER
        if is_parameter:
            tensor = copies.setdefault(
                (weight.identity, "parameter"), nn.Parameter(tensor, tensor.requires_grad)
            )
        elif not weight.persistent:
            tables.keep_out_of_state_dict(owner, key)
        tables.tensors_of(owner, is_parameter)[key] = tensor
        self._places[name] = (owner, is_parameter, key)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        def moved(value: Any) -> Any:
            if isinstance(value, Parts):
                return Parts({key: moved(part) for key, part in value.tensors.items()})
            return fn(value) if isinstance(value, torch.Tensor) else value

        self._constants = {name: moved(value) for name, value in self._constants.items()}
        self._device = fn(torch.empty(0, device=self._device)).device
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        program = self._program
        state = {
            n: tables.tensors_of(part, kind)[key] for n, (part, kind, key) in self._places.items()
        }
        options = Options(
            self._device, torch.is_grad_enabled(), cast=self._cast(state), owns_inputs=True
        )
        hooked = self._hooked()
        plan = program.memo(
            (options, hooked),
            lambda: compile_plan(
                program, options, hook_probes(program, hooked) if hooked else None
            ),
        )
        state |= self._constants
        runner, leaves = (
            Runner(program, plan, options, state=state),
            flat_inputs(program, args, kwargs),
        )
        if self._any_batch and (batch := Batch.of(program, leaves)):
            if plan.written or any(b.role in MUTATION_ROLES for b in program.output_bindings):
                raise InputError(
                    "the program changes its state or inputs, so it takes only its own batch size"
                )
            return structured(program, run_batch(runner, batch, lambda: self._parts)[0])
        inputs = checked_inputs(program, leaves, self._device, any_float=options.cast is not None)
        outputs = runner.observed(inputs, lambda: self._parts)[0]
        write_back(program, outputs, state, leaves)
        return structured(program, outputs)

    def _cast(self, state: Mapping[str, Any]) -> tuple[str, str] | None:
        """After `.double()` or `.half()`, the dtype that nodes name follows the weights'."""
        if self._witness is None:
            return None
        before, now = (
            self._program.weights[self._witness].spec.dtype,
            short_name(state[self._witness].dtype),
        )
        return None if before == now else (before, now)

    def _hooked(self) -> frozenset[str]:
        for parent, name, part in self._edges:
            if tables.children_of(parent).get(name) is not part:
                raise RunError(
                    f"the submodule {part._path!r} was replaced, but the graph has the old one",
                    "Use a forward hook to change what it returns.",
                )
        everywhere = tables.has_global_hooks()
        return frozenset(
            p for p, part in self._parts.items() if p and (everywhere or tables.has_hooks(part))
        )
