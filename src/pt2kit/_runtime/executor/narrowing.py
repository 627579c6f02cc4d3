"""Runs a program on weights of less precision than it was exported with, as after `.half()`.

A float32 export shows `x.float()` and `x.to(y.dtype)` as the same cast. Lowering the first would
overflow a norm, so every dtype that a node names is kept. A value goes back down where it next
meets a weight, or leaves the program, unless the model itself raised it for good.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from pt2kit._ir.calls.boundary import is_renaming, outputs_of, weight_derived
from pt2kit._ir.graph.aliasing import is_in_place
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Operand, Ref, TorchEnum, refs, source_line
from pt2kit._ir.graph.state import is_state
from pt2kit._ir.program import Program
from pt2kit._runtime.tensors import torch_constant

_CASTS = ("to", "_to_copy", "type_as", "_assert_tensor_metadata")
# Layers, whose kernels want their input in the dtype of their weights.
_LAYERS = re.compile(r"linear|matmul|mm$|mv$|einsum|conv|_norm|lstm|gru|rnn|prelu|attention")
_PROMOTING_WRITES = ("add_", "sub_", "mul_", "div_", "copy_")
_NAMES_A_FLOAT = re.compile(r"float|double")
_FOLLOWS_A_TENSOR = re.compile(r"dtype|type_as")


def is_narrowing(cast: tuple[str, str] | None) -> bool:
    if cast is None:
        return False
    old, new = map(torch_constant, cast)
    return bool(new.is_floating_point and new.itemsize < old.itemsize)


class Narrowing:
    """Where values change between the exported (wide) dtype and the weights' (narrow) one."""

    def __init__(self, program: Program, cast: tuple[str, str]) -> None:
        self._program = program
        self._name = cast[0]
        self._wide, self._narrow = map(torch_constant, cast)
        self._raised: set[str] = set()  # wide because the model asks for it
        self._cast_back: set[str] = set()  # made from a cast of something raised
        self._casts_back: set[str] = set()  # those casts themselves
        # What a cast did nothing to at export. Each is the name that later nodes use for it.
        self._upcasts: dict[str, Step] = {}
        self._lifts: dict[int, set[str]] = {}  # by step, the operands to raise first
        self._drops: dict[int, set[str]] = {}  # and those to lower first
        self._follow()

    @staticmethod
    def of(program: Program, cast: tuple[str, str] | None) -> "Narrowing | None":
        if cast is None or not is_narrowing(cast):
            return None
        return program.memo(("narrowing", cast), lambda: Narrowing(program, cast))

    def adapted(
        self, step: Step, args: Sequence[Operand], function: Callable[..., object]
    ) -> Callable[..., object]:
        """The step's function, made to take operands of both dtypes."""
        if self._keeps_buffer(step):
            return _first
        names = [[step.value(ref) or "" for ref in refs([arg])] for arg in args]
        places = [place for place, own in enumerate(names) if any(map(self._is_wide, own))]
        if not places:
            return function
        if any(map(self._is_too_large, args)):
            function = partial(self._with_finite_literals, function)
        if len(places) > 1 and step.node.op not in _CASTS:
            function = self._unified(step, names, places, function)
        for dtype, table in ((self._wide, self._lifts), (self._narrow, self._drops)):
            changed = table.get(step.index, set())
            if own := [place for place in places if changed.intersection(names[place])]:
                function = partial(self._with_dtype, dtype, own, function)
        return function

    def results(self, outputs: list[object]) -> list[object]:
        """The graph's outputs, each in the dtype that the model would give."""
        flow, results = self._program.flow, []
        for operand, value in zip(self._program.graph.outputs, outputs, strict=True):
            name = flow.root.names[operand.name] if type(operand) is Ref else ""
            if name and self._is_wide(name):
                cast = self._upcasts.get(name)
                if cast and not cast.defines:
                    is_raised = self._program.calls.owners[cast.index].parent is None
                else:
                    is_raised = name in self._raised and not self._is_original(
                        name, len(flow.steps)
                    )
                value = self._cast(value, self._wide if is_raised else self._narrow)
            results.append(value)
        return results

    def _follow(self) -> None:
        """Sort the values into raised, cast back and neither, in one pass over the steps."""
        derived = weight_derived(self._program)
        for step in self._program.flow.steps:
            raised = self._raised_reads(step)
            made = [name for name in step.defines if self._is_wide(name)]
            has_narrow_weight = any(
                name in derived and name not in raised and self._is_wide(name)
                for name in step.reads
            )
            if self._names_wide_dtype(step) and step.reads:
                self._follow_cast(step, made, is_raised=step.reads[0] in raised)
            elif has_narrow_weight and _LAYERS.search(step.node.op):
                continue
            elif not self._cast_back.isdisjoint(step.reads):
                self._cast_back.update(made)
            elif raised:
                self._raised.update(made)

    def _follow_cast(self, step: Step, made: list[str], is_raised: bool) -> None:
        is_explicit = _is_explicit(step, is_raised)
        if not step.defines:  # After decomposing, a check of the dtype is all that is left of it.
            if self._precedes_cast(step) or not self._is_wide(step.reads[0]):
                return
            if is_explicit:
                self._upcasts[step.reads[0]] = step
            elif is_raised:
                self._raised.discard(step.reads[0])
                self._cast_back.add(step.reads[0])
                self._casts_back.add(step.reads[0])
            return
        if made and not is_raised and is_renaming(self._program, step):
            self._upcasts[made[0]] = step
        if is_explicit:
            self._raised.update(made)
        elif is_raised or step.reads[0] in self._cast_back:
            self._cast_back.update(made)
            self._casts_back.update(made)

    def _raised_reads(self, step: Step) -> set[str]:
        """Those of the step's operands that are raised. Notes which need a cast to be as meant."""
        raised = set()
        for name in step.reads:
            cast = self._upcasts.get(name)
            if self._is_original(name, step.index):
                if cast and cast.defines and not self._keeps_buffer(cast):
                    self._drops.setdefault(step.index, set()).add(name)
            elif cast and (not cast.defines or self._keeps_buffer(cast)):
                if not (is_in_place(step.node) and name == step.reads[0]):
                    self._lifts.setdefault(step.index, set()).add(name)
                    raised.add(name)
            elif name in self._raised:
                raised.add(name)
        return raised

    def _is_original(self, name: str, time: int) -> bool:
        """A cast that did nothing renames its operand, also for readers outside its module."""
        cast = self._upcasts.get(name)
        if cast is None:
            return False
        owner = self._program.calls.owners[cast.index]
        if owner.parent is None or time <= owner.steps[-1].index:
            return False
        return outputs_of(self._program, owner).values[:1] != (name,)

    def _keeps_buffer(self, step: Step) -> bool:
        """A buffer that is written to under its cast's name has to stay the buffer."""
        program = self._program
        if step.node.op != "to" or not is_renaming(program, step):
            return False
        writers = program.calls.memory.writers(step.name)
        return is_state(program, step.reads[0]) and max(writers, default=0) > step.index

    def _precedes_cast(self, check: Step) -> bool:
        following = self._program.flow.steps[check.index + 1 : check.index + 2]
        return any(step.node.op in _CASTS[:2] and step.reads == check.reads for step in following)

    def _names_wide_dtype(self, step: Step) -> bool:
        if step.node.op == "type_as":
            return True
        is_factory = step.node.op.startswith("new_") or step.node.op.endswith("_like")
        return not is_factory and step.node.argument("dtype") == TorchEnum("dtype", self._name)

    def _unified(
        self, step: Step, names: list[list[str]], places: list[int], function: Callable[..., object]
    ) -> Callable[..., object]:
        if is_in_place(step.node):
            if step.node.op in _PROMOTING_WRITES or places[0] != 0:
                return function
            return partial(self._like_target, places, function)
        derived = weight_derived(self._program)
        weights = [place for place in places if derived.issuperset(names[place])]
        others = [name for place in places if place not in weights for name in names[place]]
        meets_weight = _LAYERS.search(step.node.op) or self._casts_back.issuperset(others)
        return partial(self._alike, places, weights if meets_weight else [], function)

    def _alike(
        self,
        places: list[int],
        weights: list[int],
        function: Callable[..., object],
        *args: object,
        **kwargs: object,
    ) -> object:
        """Down to a narrow weight if there is one, and else up. Scalars follow, as in torch."""
        tensors = [t for place in places for t in _tensors(args[place])]
        dtypes = {t.dtype for t in tensors if t.dim()} or {t.dtype for t in tensors}
        is_low = any(t.dtype is self._narrow for place in weights for t in _tensors(args[place]))
        dtype = self._wide if self._wide in dtypes and not is_low else self._narrow
        sized = [place for place in places if any(t.dim() for t in _tensors(args[place]))]
        return self._with_dtype(dtype, sized or places, function, *args, **kwargs)

    def _like_target(
        self, places: list[int], function: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        if not isinstance(args[0], torch.Tensor):
            return function(*args, **kwargs)
        return self._with_dtype(args[0].dtype, places, function, *args, **kwargs)

    def _with_dtype(
        self,
        dtype: torch.dtype,
        places: list[int],
        function: Callable[..., object],
        *args: object,
        **kwargs: object,
    ) -> object:
        cast = [
            self._cast(arg, dtype) if place in places else arg for place, arg in enumerate(args)
        ]
        return function(*cast, **kwargs)

    def _with_finite_literals(
        self, function: Callable[..., object], *args: Any, **kwargs: object
    ) -> Any:
        """A mask's `finfo(x.dtype).min` follows the dtype of the tensor that it meets."""
        if all(t.dtype is not self._wide for t in _tensors(list(args))):
            most = torch.finfo(self._narrow).max
            args = tuple(math.copysign(most, a) if self._is_too_large(a) else a for a in args)
        return function(*args, **kwargs)

    def _is_too_large(self, literal: Operand) -> bool:
        return type(literal) is float and abs(literal) == torch.finfo(self._wide).max

    def _is_wide(self, name: str) -> bool:
        flow = self._program.flow
        return flow.is_tensor(name) and flow.spec(name).dtype == self._name

    def _cast(self, value: object, dtype: torch.dtype) -> object:
        if isinstance(value, list):
            return [self._cast(item, dtype) for item in value]
        if isinstance(value, torch.Tensor) and value.dtype in (self._wide, self._narrow):
            return value.to(dtype)
        return value


def _is_explicit(step: Step, is_raised: bool) -> bool:
    """Whether the model names the wide dtype here, and doesn't take it from another tensor."""
    method = step.node.metadata.get("torch_fn", "").rpartition(".")[2]
    if method in ("float", "double"):
        return True
    if step.node.op == "type_as" or method == "type_as" or (is_raised and step.node.op in _CASTS):
        return False
    line = source_line(step.node)
    code = line.code if line else ""
    return bool(_NAMES_A_FLOAT.search(code)) or not _FOLLOWS_A_TENSOR.search(code)


def _first(tensor: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    return tensor


def _tensors(value: object) -> list[torch.Tensor]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]
