"""An nn.Module as one side of a comparison, watched through hooks on a copy of it."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from pt2kit._analysis.alignment import Site
from pt2kit._compare.sides.protocol import Arguments, Ending, Point, Visit, all_at_once, coarsest
from pt2kit._errors import Error, InputError, first_line
from pt2kit._ir.calls import escape
from pt2kit._runtime.machine import KERNEL_ERRORS
from pt2kit._runtime.state import Held
from pt2kit._torch.memory import version
from pt2kit._torch.pytree import tree_leaves, tree_map

Watch = Callable[[Point, nn.Module, int, list[torch.Tensor]], list[torch.Tensor]]


class EagerSide:
    is_random = True

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        tensors = list(itertools.chain(model.parameters(), model.buffers()))
        self.dtype = coarsest(tensor.dtype for tensor in tensors)
        self.example = next((tensor for tensor in tensors if tensor.is_floating_point()), None)

    def places(self, call: Arguments) -> list[Site]:
        places: dict[str, Site] = {}
        last: list[Any] = [None, None]

        def watch(
            point: Point, module: nn.Module, depth: int, tensors: list[torch.Tensor]
        ) -> list[torch.Tensor]:
            name = type(module).__name__
            if not point.is_input:
                places[point.address] = Site(point.address, name, depth)
                last[:] = [point.address, tensors[0] if tensors else None]
            elif "BatchNorm" in name and tensors and tensors[0] is last[1]:
                before = places[last[0]]
                places[last[0]] = Site(
                    before.address, before.class_name, before.depth, point.address
                )
            return tensors

        _Player(self, ()).watched(call, watch)
        return list(places.values())

    def player(self, addresses: Collection[str]) -> "_Player":
        return _Player(self, addresses)

    def gradients(
        self, call: Arguments, addresses: Collection[str], grad_of: Callable[[Any], Any]
    ) -> Mapping[str, Any]:
        kept: dict[str, torch.Tensor] = {}

        def watch(
            point: Point, _: object, __: int, tensors: list[torch.Tensor]
        ) -> list[torch.Tensor]:
            wanted = not point.is_input and point.address in addresses and torch.is_grad_enabled()
            if not (wanted and tensors and tensors[0].is_floating_point()):
                return tensors
            kept[point.address] = (
                tensors[0] if tensors[0].requires_grad else tensors[0].detach().requires_grad_()
            )
            return [kept[point.address].clone(), *tensors[1:]]

        with torch.enable_grad():
            objective = grad_of(_Player(self, ()).watched(call, watch))
            if not kept or not objective.requires_grad:
                return {}
            return dict(
                zip(
                    kept,
                    torch.autograd.grad(objective, list(kept.values()), allow_unused=True),
                    strict=True,
                )
            )


class _Player:
    def __init__(self, side: EagerSide, addresses: Collection[str]) -> None:
        self._example = side.example
        self._addresses = addresses
        self._inputs: dict[int, Any] = {}
        try:  # The copy shares the parameters, and has buffers and attributes of its own.
            self._model = copy.deepcopy(side.model, {id(p): p for p in side.model.parameters()})
        except (RuntimeError, TypeError):
            self._model = side.model

    def play(self, call: Arguments, visit: Visit) -> Ending:
        def watch(
            point: Point, _: object, __: int, tensors: list[torch.Tensor]
        ) -> list[torch.Tensor]:
            return (
                visit(point, tensors) if point.address in self._addresses and tensors else tensors
            )

        outputs = dict(enumerate(tree_leaves(self.watched(call, watch))))
        state = {
            f"weight:{name}": tensor
            for name, tensor in self._model.named_buffers(remove_duplicate=False)
        }
        return Ending({str(position): value for position, value in outputs.items()}, state)

    def stream(self, call: Arguments, seen: dict[Point, list[Held]]) -> Iterator[Ending]:
        return all_at_once(self, call, seen)

    def watched(self, call: Arguments, watch: Watch) -> Any:
        args, kwargs = tree_map(self._own, call)
        args = () if args is None else args if isinstance(args, tuple | list) else (args,)
        with _hooks(self._model, watch):
            try:
                return self._model(*args, **(kwargs or {}))
            except KERNEL_ERRORS as error:
                if isinstance(error, Error):
                    raise
                raise InputError(
                    f"the eager model failed on these inputs: {first_line(error)}"
                ) from error

    def _own(self, leaf: Any) -> Any:
        """A copy in the model's dtype. A cache that is passed again keeps its writes."""
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in self._inputs:
            like = leaf if self._example is None else self._example
            dtype = like.dtype if leaf.is_floating_point() else leaf.dtype
            self._inputs[id(leaf)] = (leaf, leaf.detach().to(like.device, dtype, copy=True))
        return self._inputs[id(leaf)][1]


def _tensors(value: Any) -> dict[int, torch.Tensor]:
    return {id(leaf): leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)}


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)


@contextmanager
def _hooks(model: nn.Module, watch: Watch) -> Iterator[None]:
    counts: Counter[str] = Counter()
    entered: list[str] = []
    versions: list[dict[int, int]] = []

    def shown(point: Point, module: nn.Module, value: Any, written: Any = ()) -> Any:
        leaves = _tensors(value)
        if leaves:
            leaves |= _tensors(written)
        results = dict(
            zip(leaves, watch(point, module, len(entered), list(leaves.values())), strict=True)
        )
        changed = any(results[key] is not leaf for key, leaf in leaves.items())
        return tree_map(lambda leaf: results.get(id(leaf), leaf), value) if changed else None

    def attach(path: str, module: nn.Module, stack: ExitStack) -> None:
        def before(_: nn.Module, args: Any, kwargs: Any) -> Any:
            entered.append(escape(path) + (f"@{counts[path]}" if counts[path] else ""))
            counts[path] += 1
            given = shown(Point(entered[-1], True), module, (args, kwargs))
            held = _tensors((given or (args, kwargs), list(module.buffers())))
            versions.append({key: _version(tensor) for key, tensor in held.items()})
            return given

        def after(_: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            # A graph can't tell what a call wrote to from what it returned, so both are on offer.
            before, held = versions.pop(), _tensors((args, kwargs, list(module.buffers())))
            written = [
                tensor for key, tensor in held.items() if before.get(key) != _version(tensor)
            ]
            result = shown(Point(entered[-1]), module, output, written)
            entered.pop()
            return result

        stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(module.register_forward_hook(after, with_kwargs=True))

    with ExitStack() as stack:
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                attach(path, module, stack)
        yield
