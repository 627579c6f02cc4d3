"""A program as an nn.Module with the original tree, on the same executor."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from pt2kit._archive.source import DeviceLike
from pt2kit._errors import InputError, RunError, listing
from pt2kit._ir.graph.state import is_training
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import aliased_calls, may_be_tied_only
from pt2kit._ir.weights import MUTATION_ROLES, Role
from pt2kit._notices import notify
from pt2kit._runtime.batch.lanes import Batch, run_batch
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.executor.narrowing import Narrowing, is_narrowing
from pt2kit._runtime.executor.plan import Options, Plan, compile_plan
from pt2kit._runtime.executor.runner import Runner, structured, write_back
from pt2kit._runtime.inputs import checked_inputs, flat_inputs
from pt2kit._runtime.module.hooks import hook_probes, hook_warning
from pt2kit._runtime.module.submodules import Holder, fix_mode, new_submodule
from pt2kit._runtime.tensors import choose_device, short_name
from pt2kit._runtime.weights import Parts, Weights
from pt2kit._torch import modules as tables


class _Edge(NamedTuple):
    """A submodule's place in the tree, and the settings that the graph has for it."""

    path: str
    parent: nn.Module
    name: str
    part: nn.Module
    settings: dict[str, Any]


class ProgramModule(Holder):
    def __init__(
        self,
        program: Program,
        copies: dict[Hashable, object],
        any_batch: bool,
        device: DeviceLike,
    ) -> None:
        """Build the tree of submodules, and give each its own weights.

        `copies` is shared by the modules of several programs, so that their ties survive.
        """
        super().__init__()
        program.check_unchanged()
        self._program = program
        self._any_batch = any_batch
        self._device = choose_device(program, device)
        self._parts: dict[str, nn.Module] = {"": self}
        self._edges: list[_Edge] = []
        self._constants: dict[str, Any] = {}
        self._places: dict[str, tuple[nn.Module, bool, str]] = {}
        for path in (*program.calls.listed, *program.calls.by_path):
            self._part(path)
        weights = Weights.of(program, self._device)
        weights.require_data(program.weights)
        for name, tensor in weights.private(program.weights, copies).items():
            self._adopt(name, tensor, copies)
        floats = (
            n for n in self._places if program.weights[n].spec.dtype.startswith(("float", "bfloat"))
        )
        self._witness = next(floats, next(iter(self._places), None))
        for part in self._parts.values():
            fix_mode(part, is_training(program))

    def _part(self, path: str) -> nn.Module:
        if path not in self._parts:
            above, _, name = path.rpartition(".")
            parent = self._part(above)
            others = {call.path for call in aliased_calls(self._program).get(path, ())}
            if len(others) == 1 and not may_be_tied_only(self._program, path):
                # One module under both names, as in the model, so that its hooks fire.
                part, settings = self._part(others.pop()), dict[str, Any]()
            else:
                part, settings = new_submodule(self._program, path)
            self._parts[path] = tables.children_of(parent)[name] = part
            settings.pop("inplace", None)  # Tools switch it off for their hooks, which honour that.
            self._edges.append(_Edge(path, parent, name, part, settings))
        return self._parts[path]

    def _adopt(self, name: str, tensor: torch.Tensor, copies: dict[Hashable, Any]) -> None:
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

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> object:
        def moved(value: object) -> object:
            if isinstance(value, Parts):
                return Parts({key: moved(part) for key, part in value.tensors.items()})
            if not isinstance(value, torch.Tensor):
                return value
            new = fn(value)
            # A constant keeps its precision, as in the original: it may be too large for less.
            narrows = is_narrowing((short_name(value.dtype), short_name(new.dtype)))
            return value.to(new.device) if narrows and value.dtype is torch.float32 else new

        self._constants = {name: moved(value) for name, value in self._constants.items()}
        self._device = fn(torch.empty(0, device=self._device)).device
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def forward(self, *args: object, **kwargs: object) -> object:
        """Run the program on the weights that the submodules hold now, and write mutations back."""
        program = self._program
        state = {
            n: tables.tensors_of(part, kind)[key] for n, (part, kind, key) in self._places.items()
        }
        options = Options(
            self._device, torch.is_grad_enabled(), cast=self._cast(state), owns_inputs=True
        )
        leaves = flat_inputs(program, Inputs(args, kwargs))
        batch = Batch.of(program, leaves) if self._any_batch else None
        plan = self._plan(options, has_lanes=bool(batch))
        state |= self._constants
        runner = Runner(program, plan, options, state=state)
        if batch:
            if plan.written or any(b.role in MUTATION_ROLES for b in program.output_bindings):
                raise InputError(
                    "the program changes its state or inputs, so it takes only its own batch size"
                )
            outputs = run_batch(runner, batch, lambda: self._parts)[0]
        else:
            any_float = options.cast is not None
            inputs = checked_inputs(program, leaves, self._device, any_float=any_float)
            outputs = runner.observed(inputs, lambda: self._parts)[0]
            write_back(program, outputs, state, leaves)
        narrowing = Narrowing.of(program, options.cast)
        return structured(program, narrowing.results(outputs) if narrowing else outputs)

    def _plan(self, options: Options, has_lanes: bool) -> Plan:
        """The plan that routes hooked calls through their modules. Warns of what is a guess."""
        program = self._program
        self._check_parts()
        everywhere = tables.has_global_hooks()
        parts = {edge.path: edge.part for edge in self._edges}
        hooked = frozenset(p for p, part in parts.items() if everywhere or tables.has_hooks(part))
        if not hooked:
            return program.memo((options, hooked), lambda: compile_plan(program, options))
        after = frozenset(
            p for p in hooked if everywhere or not tables.has_only_pre_hooks(parts[p])
        )
        key = ("hook warning", hooked, after)
        if warning := program.memo(key, lambda: hook_warning(program, hooked, after)):
            notify(warning)
        return program.memo(
            (options, hooked, has_lanes),
            lambda: compile_plan(
                program, options, hook_probes(program, hooked, has_lanes=has_lanes)
            ),
        )

    def _cast(self, state: Mapping[str, torch.Tensor]) -> tuple[str, str] | None:
        """After `.double()` or `.half()`, the weights' dtype at export and their dtype now."""
        if self._witness is None:
            return None
        before, now = (
            self._program.weights[self._witness].spec.dtype,
            short_name(state[self._witness].dtype),
        )
        return None if before == now else (before, now)

    def _check_parts(self) -> None:
        for edge in self._edges:
            if tables.children_of(edge.parent).get(edge.name) is not edge.part:
                raise RunError(
                    f"the submodule {edge.path!r} was replaced, but the graph has the old one",
                    "Use a forward hook to change what it returns.",
                )
            if not edge.settings.items() <= vars(edge.part).items():
                names = [n for n, v in edge.settings.items() if vars(edge.part).get(n) != v]
                raise RunError(
                    f"{listing(names)} of {edge.path!r} changed, but the graph has the old value",
                    "Set it back, or export the changed model.",
                )
