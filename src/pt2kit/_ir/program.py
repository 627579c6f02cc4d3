"""A program: a graph, its signature and its weights."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct, structs

from pt2kit._errors import InputError
from pt2kit._ir.allocation import paused_collection
from pt2kit._ir.graph.flow import Flow
from pt2kit._ir.graph.nodes import Graph, Operand, Ref
from pt2kit._ir.spec import Spec
from pt2kit._ir.tree import LEAF, Key, Tree, dict_of, tuple_of
from pt2kit._ir.weights import RESULT_ROLES, WEIGHT_ROLES, BytesStorage, Role, Storage, Weight

if TYPE_CHECKING:
    from pt2kit._ir.calls.call_tree import Calls


T = TypeVar("T")
_MEMO_SIZE = 64
_WITH_MEMOS: weakref.WeakSet[Program] = weakref.WeakSet()


class Binding(Struct, frozen=True):
    """The role of one graph input or output, and the weight or input that it stands for."""

    role: Role
    target: str = ""


class Port(Struct, frozen=True):
    """An input or output. `module` is the path of the module that computed an output."""

    name: str
    role: Role
    spec: Spec
    module: str | None = None


class Signature(tuple[Port, ...]):
    """Every input, then every output."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


class ModuleSignature(Struct, frozen=True):
    """What a call took and returned, for the modules that export was asked to preserve."""

    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    in_tree: Tree
    out_tree: Tree
    argument_names: tuple[str, ...] | None = None


class Origin(Struct, frozen=True):
    """Where a program came from, and what its archive held beside it."""

    path: str = ""
    torch_version: str = ""
    schema: tuple[int, int] = (8, 20)
    layout: str = "memory"
    verifiers: tuple[str, ...] = ("TRAINING",)
    opsets: Mapping[str, int] = {}
    metadata: Mapping[str, str] = {}
    extras: Mapping[str, Storage] = {}  # the members that belong to no program, by path
    documents: Mapping[str, bytes] = {}  # its JSON, for the fields that we don't know
    trusted: bool = False
    checks: tuple[Callable[[], None], ...] = ()  # each raises if a mapped file has changed


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """An exported program. It never changes: an edit returns a new one.

    The public attributes are `name`, `inputs`, `outputs`, `signature` and `weights`.
    """

    name: str
    graph: Graph
    input_bindings: tuple[Binding, ...]
    output_bindings: tuple[Binding, ...]
    weights: Mapping[str, Weight]
    in_tree: Tree
    out_tree: Tree
    argument_names: tuple[str, ...] | None = None
    output_names: Mapping[str, str] = field(default_factory=dict)  # by place, where renamed
    ranges: Mapping[str, tuple[int | None, int | None]] = field(default_factory=dict)
    guards: tuple[str, ...] = ()
    modules: Mapping[str, ModuleSignature | None] = field(default_factory=dict)
    read_samples: Callable[[], tuple[Any, ...] | None] = lambda: None
    origin: Origin = field(default_factory=Origin)

    @cached_property
    def signature(self) -> Signature:
        """Every input and output of the graph, with weights, mutations and gradients."""
        from pt2kit._ir.calls.call_tree import responsible_module

        spec_of = self.graph.spec_of
        user_names = iter(self.user_inputs)
        inputs = tuple(
            Port(
                next(user_names) if b.role is Role.USER_INPUT else b.target, b.role, spec_of(value)
            )
            for b, value in zip(self.input_bindings, self.graph.inputs, strict=True)
        )
        places = iter(self.user_outputs)
        outputs = tuple(
            Port(
                next(places) if binding.role in RESULT_ROLES else binding.target,
                binding.role,
                spec_of(value),
                responsible_module(self, value),
            )
            for binding, value in zip(self.output_bindings, self.graph.outputs, strict=True)
        )
        signature = Signature(inputs + outputs)
        signature.inputs, signature.outputs = inputs, outputs
        return signature

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The inputs that the caller gives, flattened."""
        return tuple(
            Port(name, Role.USER_INPUT, self.graph.spec_of(value))
            for name, value in self.user_inputs.items()
        )

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The outputs that the caller gets, flattened and named by their place in the result."""
        return tuple(port for port in self.signature.outputs if port.role in RESULT_ROLES)

    @cached_property
    def arguments(self) -> dict[Key, Tree]:
        """The arguments of `forward`, positional ones first, by name or else by position."""
        positional, keywords = self.in_tree.children
        names = self.argument_names or ()
        named = {names[i] if i < len(names) else i: tree for i, tree in positional.items()}
        return named | dict(keywords.items())

    @cached_property
    def input_paths(self) -> list[tuple[Key, ...]]:
        """For each user input, its argument and the keys that lead to it from there."""
        return [(key, *path) for key, tree in self.arguments.items() for path in tree.paths()]

    @cached_property
    def user_inputs(self) -> dict[str, Operand]:
        pairs = zip(self.input_bindings, self.graph.inputs, strict=True)
        own = [(binding, value) for binding, value in pairs if binding.role is Role.USER_INPUT]
        names = [
            path[0] if len(path) == 1 and isinstance(path[0], str) else binding.target
            for path, (binding, _) in zip(self.input_paths, own, strict=True)
        ]
        return dict(zip(_distinct(names), (value for _, value in own), strict=True))

    def results_among(self, outputs: Sequence[T]) -> list[T]:
        """Of one item for each of the graph's outputs, those that the model returns."""
        pairs = zip(self.output_bindings, outputs, strict=True)
        return [value for binding, value in pairs if binding.role in RESULT_ROLES]

    @cached_property
    def user_outputs(self) -> dict[str, Operand]:
        values = self.results_among(self.graph.outputs)
        places = output_places(self.out_tree.paths())
        names = [self.output_names.get(place, place) for place in places]
        return dict(zip(_distinct(names), values, strict=True))

    @cached_property
    def weight_inputs(self) -> dict[str, str]:
        """The weight behind each graph input that is one."""
        pairs = zip(self.input_bindings, self.graph.inputs, strict=True)
        return {
            value.name: binding.target
            for binding, value in pairs
            if binding.role in WEIGHT_ROLES and isinstance(value, Ref)
        }

    @cached_property
    def home_device(self) -> str:
        """The accelerator that it was exported on, or else the CPU."""
        specs = [weight.spec for weight in self.weights.values()] + [p.spec for p in self.inputs]
        return next((spec.device for spec in specs if spec.device not in ("cpu", "meta")), "cpu")

    @cached_property
    def flow(self) -> Flow:
        first: dict[Hashable, str] = {}
        ties = {
            value: first.setdefault(self.weights[name].identity, value)
            for value, name in self.weight_inputs.items()
        }
        return Flow(self.graph, ties)

    @cached_property
    def calls(self) -> Calls:
        from pt2kit._ir.calls.call_tree import Calls

        with paused_collection():
            return Calls(self)

    @cached_property
    def _memo(self) -> dict[Hashable, Any]:
        _WITH_MEMOS.add(self)
        return {}

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Something derived from this program, kept while it is among the recently used."""
        memo = self._memo
        value: T | None = memo.pop(key, None)
        memo[key] = value = compute() if value is None else value
        if len(memo) > _MEMO_SIZE:
            memo.pop(next(iter(memo)), None)
        return value

    def __copy__(self) -> Program:
        return self

    def __deepcopy__(self, memo: object) -> Program:
        return self

    def __reduce__(self) -> tuple[Callable[..., Program], tuple[object, ...]]:
        """A pickle holds the weights' bytes, so it needs neither the file nor this process."""

        return restored, (portable_fields(self),)

    def check_unchanged(self) -> None:
        for check in self.origin.checks:
            check()

    def __repr__(self) -> str:
        inputs = ", ".join(f"{port.name}: {port.spec}" for port in self.inputs)
        outputs = ", ".join(f"{port.name}: {port.spec}" for port in self.outputs)
        size = f"{len(self.flow.steps)} nodes, {len(self.weights)} weights"
        return f"<Program {self.name!r} ({inputs}) -> ({outputs}), {size}>"


def forget_derived(check: Callable[[], None]) -> None:
    """Drop the plans and tensors of every program that maps the file which `check` watches."""
    for program in list(_WITH_MEMOS):
        if check in program.origin.checks:
            program._memo.clear()


def output_places(paths: list[tuple[Key, ...]]) -> list[str]:
    """The names that outputs have by the keys that lead to them, as in `hidden_states.0`."""
    return _distinct([".".join(map(str, path)) or "output" for path in paths])


def _distinct(names: list[str]) -> list[str]:
    """Places can print alike (`1` and `'1'`), but names are keys."""
    seen: dict[str, None] = {}
    for position, name in enumerate(names):
        while name in seen:
            name = f"{name}_{position}"
        seen[name] = None
    return list(seen)


def require_program(program: object) -> None:
    if not isinstance(program, Program):
        raise InputError(
            f"expected a pt2kit.Program, not a {type(program).__name__}",
            "pt2kit.load makes one from a file or an ExportedProgram.",
        )


def signature_only(
    inputs: Mapping[str, Spec], outputs: Iterable[str] = (), origin: Origin | None = None
) -> Program:
    """It has no nodes, so it can't run. `origin` may bring a description with its processor."""
    results = dict.fromkeys(outputs, LEAF)
    return Program(
        name="model",
        graph=Graph(tuple(map(Ref, inputs)), (), (None,) * len(results), dict(inputs)),
        input_bindings=tuple(Binding(Role.USER_INPUT, name) for name in inputs),
        output_bindings=(Binding(Role.USER_OUTPUT),) * len(results),
        weights={},
        in_tree=tuple_of(tuple_of(*[LEAF] * len(inputs)), dict_of({})),
        out_tree=dict_of(dict(results)),
        argument_names=tuple(inputs),
        origin=origin or Origin(),
    )


def portable_fields(program: Program) -> dict[str, object]:
    """The program's fields for `restored`. Storages that were one stay one, which keeps ties."""

    @cache
    def held(storage: Storage) -> BytesStorage:
        return BytesStorage(storage.view())

    def portable(weight: Weight) -> Weight:
        pickled = weight.pickled
        return structs.replace(
            weight,
            storage=held(weight.storage),
            pickled=pickled and structs.replace(pickled, storage=held(pickled.storage)),
            parts={name: portable(part) for name, part in weight.parts.items()},
        )

    program.check_unchanged()
    samples = program.read_samples()
    if samples is not None:
        samples = tuple(portable(leaf) if isinstance(leaf, Weight) else leaf for leaf in samples)
    extras = {name: held(storage) for name, storage in program.origin.extras.items()}
    fields = {field.name: getattr(program, field.name) for field in dataclasses.fields(program)}
    return fields | {
        "weights": {name: portable(weight) for name, weight in program.weights.items()},
        "read_samples": samples,
        "origin": structs.replace(program.origin, extras=extras, checks=()),
    }


def restored(fields: dict[str, Any]) -> Program:
    samples = fields["read_samples"]
    fields["read_samples"] = lambda: samples
    fields["weights"] = MappingProxyType(fields["weights"])
    return Program(**fields)
