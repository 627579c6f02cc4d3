"""A float32 program in half precision.

Which value has which dtype is `Narrowing`'s decision, as when a module is run after `.half()`. One
fake run under it shows what every kernel would be given, and casts are put in to match.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from msgspec import Struct, structs

from pt2kit._edit.surgery import Surgery, is_in_reach, reachable_steps
from pt2kit._errors import InputError
from pt2kit._ir.graph import policy
from pt2kit._ir.graph.aliasing import VIEWS, is_in_place
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Operand, Ref, TorchEnum, map_leaves, refs
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.spec import Spec
from pt2kit._ir.weights import MUTATION_ROLES, Role, Weight
from pt2kit._runtime.executor.narrowing import Narrowing
from pt2kit._runtime.executor.operators import bind, kernels
from pt2kit._runtime.executor.plan import Builder, Options, memory_of
from pt2kit._runtime.executor.runner import Runner
from pt2kit._runtime.inputs import sample_inputs
from pt2kit._runtime.probes.observed_specs import fake_tensor, fake_weights
from pt2kit._runtime.tensors import choose_device, sample_of, short_name, torch_constant, weight_of
from pt2kit._runtime.weights import Weights
from pt2kit._torch.fake import new_fake_mode
from pt2kit._torch.pytree import tree_leaves

WIDE = "float32"
_CHECK = "_assert_tensor_metadata"
# The CPU has no half-precision kernel for these.
_NEEDS_WIDE = re.compile(
    r"_?(fft|linalg)_|i?stft|complex|polar|cdist|view_as_complex|histc|quantile"
    r"|grid_sampler|_upsample"
)


class Dtypes(Struct):
    """Of the float32 values, those that become `narrow`, and what each kernel is given.

    `given` has, by step, each positional operand with dtype names in place of its tensors.
    """

    narrow: set[str] = set()
    given: dict[int, list[Any]] = {}
    outputs: list[Any] = []


class _Watching(Narrowing):
    def __init__(self, program: Program, dtype: str, kept: Collection[int]) -> None:
        super().__init__(program, (WIDE, dtype))
        self.seen = Dtypes()
        self._kept = kept

    def adapted(
        self, step: Step, args: Sequence[Operand], function: Callable[..., object]
    ) -> Callable[..., object]:
        watched = partial(self._watch, step, function)
        if step.index not in self._kept:
            return super().adapted(step, args, watched)
        # What is written to or viewed has to stay the tensor that it is.
        is_shared = is_in_place(step.node) or (
            step.node.op in VIEWS and bool(memory_of(self._program).writers(step.name))
        )
        places = [
            place
            for place, arg in enumerate(args)
            if any(self._is_wide(step.value(ref) or "") for ref in refs([arg]))
        ]
        if is_shared and 0 in places:
            return partial(self._like_target, places, watched)
        return partial(self._with_dtype, self._wide, places, watched)

    def _watch(
        self, step: Step, function: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        result = function(*args, **kwargs)
        self.seen.given[step.index] = list(map(_described, args))
        tensors = [ref for ref in refs(step.node.results) if ref.kind == "tensor"]
        for ref, tensor in zip(tensors, _tensors_among(result), strict=False):
            if tensor.dtype is self._narrow and self._is_wide(name := step.scope.names[ref.name]):
                self.seen.narrow.add(name)
        return result


def _tensors_among(result: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _described(value: object) -> object:
    if isinstance(value, list):
        return tuple(map(_described, value))
    return short_name(value.dtype) if isinstance(value, torch.Tensor) else value


class Casting:
    """Makes the program for one set of kept steps after another. Weights are converted once.

    The `shared` storages and inputs tie it to other programs, and stay as they are.
    """

    def __init__(self, program: Program, dtype: str, shared: Collection[Hashable]) -> None:
        specs = [weight.spec for weight in program.weights.values()]
        if not any(spec.dtype == WIDE for spec in (*specs, *(p.spec for p in program.inputs))):
            raise InputError("the program has no float32 weight or input to cast")
        self._program = program
        self._dtype = dtype
        self._shared = shared
        self._device = choose_device(program, None)
        self._converted: dict[Hashable, Weight] = {}
        self._always_kept = {step.index for step in program.flow.steps if _needs_wide(step)}

    def dtypes(self, kept: Collection[int]) -> Dtypes:
        program, kept = self._program, self._always_kept.union(kept)
        narrow_inputs = self._narrow_inputs(kept)
        watching = _Watching(program, self._dtype, kept)
        options = Options(self._device, fake=True, cast=(WIDE, self._dtype))
        plan = Builder(program, options, None, watching).build()
        constraints, dtype = Constraints.of(program), torch_constant(self._dtype)
        specs = constraints.specs_at(constraints.example_sizes())
        with torch.no_grad(), new_fake_mode():
            state = fake_weights(program, self._device)
            for value, name in program.weight_inputs.items():
                if value in narrow_inputs:
                    state[name] = state[name].to(dtype)
            inputs = [fake_tensor(program, spec, self._device) for spec in specs]
            for place, value in enumerate(program.user_inputs.values()):
                if type(value) is Ref and value.name in narrow_inputs:
                    inputs[place] = inputs[place].to(dtype)
            outputs = Runner(program, plan, options, state=state).run(inputs)
            watching.seen.outputs = list(map(_described, watching.results(outputs)))
        watching.seen.narrow |= narrow_inputs
        return watching.seen

    def _narrow_inputs(self, kept: set[int]) -> set[str]:
        """The user's inputs, and the weights that no kept step or upcast reads."""
        program, flow = self._program, self._program.flow
        memory, narrow = memory_of(program), set()
        storages = [
            weight.storage for weight in {w.identity: w for w in program.weights.values()}.values()
        ]
        handed_on = [ref for name, ref in program.user_inputs.items() if name in self._shared]
        for ref in refs(program.graph.inputs):
            value = flow.root.names[ref.name]
            if flow.spec(value).dtype != WIDE or ref in handed_on:
                continue
            if ref.name in program.weight_inputs:
                weight = program.weights[program.weight_inputs[ref.name]]
                readers = self._readers(value)
                is_shared = bool(memory.writers(value)) and storages.count(weight.storage) > 1
                is_shared = is_shared or weight.storage in self._shared
                is_upcast = weight.role is not Role.PARAMETER and any(map(_is_upcast, readers))
                is_kept = any(step.index in kept for step in readers)
                if is_shared or is_upcast or is_kept or not weight.is_plain:
                    continue
            narrow.add(ref.name)
        return narrow

    def _readers(self, value: str) -> list[Step]:
        """Those of the value, and of its views."""
        users = self._program.flow.users
        viewed = [name for step in users[value] if step.node.op in VIEWS for name in step.defines]
        return users[value] + [step for name in viewed for step in self._readers(name)]

    def program(self, dtypes: Dtypes) -> Program:
        """The strides of its specs are still those of the original."""
        program = self._program
        weaver = _Weaver(program, self._dtype, dtypes)
        for value, name in program.weight_inputs.items():
            if value in dtypes.narrow:
                weaver.surgery.set_weight(name, self._weight(name))
        cast = weaver.finish()
        if (samples := sample_inputs(program)) is None:
            return cast
        leaves = tuple(
            sample_of(leaf.to(torch_constant(port.spec.dtype)) if port.spec.dtype else leaf)
            for leaf, port in zip(samples, cast.inputs, strict=True)
        )
        return dataclasses.replace(cast, read_samples=lambda: leaves)

    def _weight(self, name: str) -> Weight:
        old, dtype = self._program.weights[name], torch_constant(self._dtype)
        if old.identity not in self._converted:
            wide = Weights.of(self._program, torch.device("cpu")).mapped(name).detach()
            tensor, lowest = wide.to(dtype), torch.finfo(wide.dtype).min
            if old.role is not Role.PARAMETER:  # A stored mask holds its dtype's lowest number.
                tensor.masked_fill_(wide == lowest, torch.finfo(dtype).min)
            self._converted[old.identity] = weight_of(tensor)
        new = self._converted[old.identity]
        spec = structs.replace(
            new.spec, device=old.spec.device, requires_grad=old.spec.requires_grad
        )
        return Weight(spec, new.storage, old.role, old.persistent)


def _needs_wide(step: Step) -> bool:
    is_foreign = policy.is_custom(step.node.target) or step.node.target in policy.WRAPPERS
    lacks_kernel = bool(_NEEDS_WIDE.match(step.node.op)) and "norm" not in step.node.op
    return is_foreign or lacks_kernel or not is_in_reach(step)


def _is_upcast(step: Step) -> bool:
    return bool(step.node.argument("dtype") == TorchEnum("dtype", WIDE))


class _Weaver:
    """Puts in the casts that make each kernel get what the fake run gave it."""

    def __init__(self, program: Program, dtype: str, dtypes: Dtypes) -> None:
        self.surgery = Surgery(program)
        self._program = program
        self._dtype = dtype
        self._dtypes = dtypes
        self._casts: dict[tuple[str, str, object], Ref] = {}

    def finish(self) -> Program:
        program, surgery = self._program, self.surgery
        for name in self._dtypes.narrow:
            step = program.flow.values[name].step if name in program.flow.values else None
            if name not in program.weight_inputs and (step is None or is_in_reach(step)):
                ref = surgery.ref(name)
                surgery.specs[ref.name] = structs.replace(
                    surgery.specs[ref.name], dtype=self._dtype
                )
        for step in reachable_steps(program):
            self._adapt(step)
        self._adapt_outputs()
        return surgery.finish()

    def _dtype_of(self, value: str) -> str:
        return self._dtype if value in self._dtypes.narrow else self._program.flow.spec(value).dtype

    def _adapt(self, step: Step) -> None:
        node, surgery = step.node, self.surgery
        if node.op == _CHECK:
            if node.argument("dtype") is not None:
                surgery.change(step, "dtype", TorchEnum("dtype", self._dtype_of(step.reads[0])))
            return
        given = self._dtypes.given.get(step.index)
        if step.control:  # Its graphs stay as they are.
            given = [
                map_leaves(operand, lambda leaf: step.scope.graph.spec_of(leaf).dtype or leaf)
                for operand in node.operands
            ]
        elif given is None:  # A cast of a buffer that has to stay the buffer.
            surgery.drop(step)
            surgery.redirect(step.name, surgery.read(step.reads[0]))
            if step.reads[0] in self._dtypes.narrow:
                self._dtypes.narrow.add(step.name)
            return
        positional = bind(node, kernels(self._program).get(node.target))[0]
        for place, (operand, wanted) in enumerate(zip(positional, given, strict=False)):
            adapted = self._as_given(step, operand, wanted)
            if adapted != surgery.operand(step, operand):
                surgery.change(step, place, adapted)

    def _as_given(self, step: Step, operand: Operand, wanted: Any) -> Operand:
        if type(operand) is tuple and type(wanted) is tuple:
            pairs = zip(operand, wanted, strict=True)
            return tuple(self._as_given(step, item, own) for item, own in pairs)
        if type(operand) is float and type(wanted) is float:
            return wanted
        value = step.value(operand)
        if value is None or operand.kind != "tensor" or wanted == self._dtype_of(value):
            return self.surgery.operand(step, operand)
        # One cast serves a whole call, unless the value may change in between.
        is_written = bool(memory_of(self._program).writers(value))
        owner = step.index if is_written else (self._program.calls.owners[step.index], step.scope)
        if (value, wanted, owner) not in self._casts:
            self._casts[value, wanted, owner] = self.surgery.call_before(
                step, *self._cast(value, wanted)
            )
        return self._casts[value, wanted, owner]

    def _cast(self, value: str, dtype: str) -> tuple[str, dict[str, Operand], Ref]:
        source = self.surgery.read(value)
        spec: Spec = structs.replace(self._program.flow.spec(value), dtype=dtype)
        result = self.surgery.fresh(f"{source.name}_{dtype}", spec)
        return "aten._to_copy.default", {"self": source, "dtype": TorchEnum("dtype", dtype)}, result

    def _adapt_outputs(self) -> None:
        program, flow = self._program, self._program.flow
        targets = {
            binding.target: flow.root.names[ref.name]
            for binding, ref in zip(program.input_bindings, program.graph.inputs, strict=True)
            if type(ref) is Ref
        }
        outputs = zip(
            program.output_bindings, program.graph.outputs, self._dtypes.outputs, strict=True
        )
        for position, (binding, operand, wanted) in enumerate(outputs):
            if type(operand) is not Ref or operand.kind != "tensor":
                continue
            value = flow.root.names[operand.name]
            if binding.role in MUTATION_ROLES:
                wanted = self._dtype_of(targets[binding.target])
            if wanted != self._dtype_of(value):
                last = flow.root.steps[-1].index if flow.root.steps else -1
                self.surgery.outputs[position] = self.surgery.add(last, *self._cast(value, wanted))
