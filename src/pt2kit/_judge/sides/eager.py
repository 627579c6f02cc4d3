"""An nn.Module as one side of a comparison."""

import copy
import itertools
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pt2kit._errors import Error, InputError, first_line
from pt2kit._ir.select.addresses import Address
from pt2kit._judge.outputs import named_leaves
from pt2kit._judge.sides.protocol import Ending, Player, Point, Side, Visit, unvisited
from pt2kit._report.analysis.alignment import Site
from pt2kit._report.analysis.precision import (
    Precision,
    joined,
    precision_of,
    reads_only_shapes,
    wraps_integers,
)
from pt2kit._runtime.bridge.frames import CallFollower, CallId, address
from pt2kit._runtime.containers import Inputs
from pt2kit._torch.containers import Args, Kwargs
from pt2kit._torch.memory import storage_id
from pt2kit._torch.modes import Watching, write_count
from pt2kit._torch.pytree import tree_leaves, tree_map

# A `Visit` that is also told the module, and how deep its call lies.
Watch: TypeAlias = Callable[[Point, nn.Module, int, list[torch.Tensor]], list[torch.Tensor]]


class EagerSide(Side):
    """It runs a copy of the model, on copies of the inputs in the model's dtype.

    With `own_inputs`, it runs the model itself on just those, and the caller restores its state.
    """

    engine = "eager"
    is_random = True
    can_be_corrected = True
    takes_any_shape = True

    def __init__(self, model: nn.Module, own_inputs: Inputs | None = None) -> None:
        self.model = model
        self.own_inputs = own_inputs
        tensors = list(itertools.chain(model.parameters(), model.buffers()))
        self.example = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        self.device_type = tensors[0].device.type if tensors else "cpu"
        self._surveyed: tuple[Inputs, list[Site], dict[str, Precision]] | None = None

    def input_dtypes(self, call: Inputs) -> list[tuple[str, torch.Tensor, torch.dtype]]:
        if self.example is None:
            return []
        named = named_leaves({**dict(enumerate(call[0] or ())), **(call[1] or {})})
        floats = {n: v for n, v in named.items() if torch.is_tensor(v) and v.is_floating_point()}
        return [(name, value, self.example.dtype) for name, value in floats.items()]

    def precisions(self, call: Inputs) -> Mapping[str, Precision]:
        return self._survey(call)[1]

    def sites(self, call: Inputs) -> list[Site]:
        return self._survey(call)[0]

    def _survey(self, call: Inputs) -> tuple[list[Site], dict[str, Precision]]:
        """A model shows its calls and its dtypes only by running, and one run shows both."""
        if self._surveyed is None or self._surveyed[0] is not call:
            tracker = _PrecisionTracker()
            try:
                sites, result = self._followed(call, Watching(tracker.note))
            except InputError:  # Some operators can't be watched.
                sites, result = self._followed(call, None)
                tracker.note("", [*self.model.parameters()], result)
            outputs = named_leaves(result).items()
            self._surveyed = call, sites, {name: tracker.of(value) for name, value in outputs}
        return self._surveyed[1:]

    def _followed(self, call: Inputs, mode: Watching | None) -> tuple[list[Site], object]:
        sites: dict[str, Site] = {}
        last_address, last_result = "", None

        def watch(
            point: Point, module: nn.Module, depth: int, tensors: list[torch.Tensor]
        ) -> list[torch.Tensor]:
            nonlocal last_address, last_result
            name = type(module).__name__
            if not point.is_input:
                sites[point.address] = Site(point.address, name, depth)
                last_address, last_result = point.address, next(iter(tensors), None)
            elif "BatchNorm" in name and tensors and tensors[0] is last_result:
                before = sites[last_address]
                sites[last_address] = Site(
                    before.address, before.class_name, before.depth, folds_into=point.address
                )
            return tensors

        result = _EagerPlayer(self, ()).watched(call, watch, mode)
        return list(sites.values()), result

    def player(self, addresses: Collection[str]) -> Player:
        return _EagerPlayer(self, addresses)

    def gradients(
        self,
        call: Inputs,
        addresses: Collection[str],
        grad_of: Callable[[object], torch.Tensor],
        *,
        through_no_grad: bool = False,
    ) -> Mapping[str, torch.Tensor | None]:
        kept: dict[str, torch.Tensor] = {}

        def watch(
            point: Point, _: object, __: int, tensors: list[torch.Tensor]
        ) -> list[torch.Tensor]:
            wanted = not point.is_input and point.address in addresses and torch.is_grad_enabled()
            if not (wanted and tensors and tensors[0].is_floating_point()):
                return tensors
            first = tensors[0]
            kept[point.address] = first if first.requires_grad else first.detach().requires_grad_()
            return [kept[point.address].clone(), *tensors[1:]]

        with torch.enable_grad():
            objective = grad_of(_EagerPlayer(self, ()).watched(call, watch))
            if not kept or not objective.requires_grad:
                return {}
            found = torch.autograd.grad(objective, list(kept.values()), allow_unused=True)
        return dict(zip(kept, found, strict=True))

    def made_by(self, address: str, call: Inputs) -> list[torch.Tensor]:
        collector = _OwnResults(address)
        _EagerPlayer(self, ()).watched(call, lambda *shown: shown[-1], collector)
        return collector.tensors


class _EagerPlayer(Player):
    def __init__(self, side: EagerSide, addresses: Collection[str]) -> None:
        self._side = side
        self._addresses = addresses
        self._copies = WeakIdKeyDictionary()
        self._model = side.model
        if side.own_inputs is None:
            # The copy shares the parameters, and has buffers and attributes of its own.
            shared = {id(parameter): parameter for parameter in side.model.parameters()}
            with suppress(RuntimeError, TypeError):
                self._model = copy.deepcopy(side.model, shared)

    def play(self, call: Inputs, visit: Visit = unvisited) -> Ending:
        def watch(
            point: Point, _: object, __: int, tensors: list[torch.Tensor]
        ) -> list[torch.Tensor]:
            is_wanted = point.address in self._addresses and tensors
            return visit(point, tensors) if is_wanted else tensors

        outputs = named_leaves(self.watched(call, watch if self._addresses else None))
        buffers = self._model.named_buffers(remove_duplicate=False)
        return Ending(outputs, {str(Address("weight", name)): tensor for name, tensor in buffers})

    def watched(
        self, call: Inputs, watch: Watch | None, mode: "_OwnResults | Watching | None" = None
    ) -> object:
        args, kwargs = self._side.own_inputs or tree_map(self._own, call)
        follower = _Showing(self._model, watch) if watch else None
        if isinstance(mode, _OwnResults) and follower:
            mode.open_calls = follower.open_calls
        with follower.following() if follower else nullcontext(), mode or nullcontext():
            try:
                return self._model(*args, **kwargs)
            except Error:
                raise
            except Exception as error:  # The user's code is being judged.
                raise InputError(
                    f"the eager model failed on these inputs: {first_line(error)}"
                ) from error

    def _own(self, leaf: object) -> object:
        """A copy in the model's dtype. A cache that is passed again keeps its writes."""
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf not in self._copies:
            like = leaf if self._side.example is None else self._side.example
            dtype = like.dtype if leaf.is_floating_point() else leaf.dtype
            self._copies[leaf] = leaf.detach().to(like.device, dtype, copy=True)
        return self._copies[leaf]


class _PrecisionTracker:
    """Hands the precision of each operator's arguments on to the memory of its results."""

    def __init__(self) -> None:
        self._by_memory: dict[int, Precision] = {}

    def of(self, value: object) -> Precision:
        if not isinstance(value, torch.Tensor):
            return Precision()
        own = precision_of(str(value.dtype).removeprefix("torch."), is_computed=False)
        if wraps_integers(value) or (value.dtype is torch.int8 and value.dim() > 1):
            own |= Precision(quantizers=1)
        return own | self._by_memory.get(storage_id(value), own)

    def note(self, operator: str, arguments: object, result: object) -> None:
        name = operator.partition(".")[2].partition(".")[0]
        operands = [] if reads_only_shapes(name) else list(_tensors(arguments).values())
        given = joined(map(self.of, operands)) | Precision(quantizers=int("quantize" in operator))
        for tensor in _tensors(result).values():
            memory = storage_id(tensor)
            is_view = memory in map(storage_id, operands) and not name.endswith("_")
            if memory and not is_view:
                self._by_memory[memory] = given | precision_of(str(tensor.dtype).split(".")[1])


class _Showing(CallFollower):
    """Shows `watch` the tensors that enter and leave each submodule, and uses what it returns."""

    def __init__(self, model: nn.Module, watch: Watch) -> None:
        super().__init__(model)
        self._watch = watch

    def around(
        self,
        call: CallId,
        module: nn.Module,
        run: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        if not call[0]:
            return run(*args, **kwargs)
        args, kwargs = self._shown(Point(address(call), True), module, (args, kwargs), [])
        held = _tensors((args, kwargs, list(module.buffers()))).values()
        before = [(tensor, write_count(tensor)) for tensor in held]
        output = run(*args, **kwargs)
        # A graph can't tell what a call wrote to from what it returned, so both are on offer.
        written = [tensor for tensor, count in before if write_count(tensor) != count]
        return self._shown(Point(address(call)), module, output, written)

    def _shown(
        self, point: Point, module: nn.Module, value: object, written: list[torch.Tensor]
    ) -> Any:
        leaves = _tensors(value)
        if leaves:
            leaves |= _tensors(written)
        shown = self._watch(point, module, len(self.open_calls) - 1, list(leaves.values()))
        results = dict(zip(leaves, shown, strict=True))
        if all(results[key] is leaf for key, leaf in leaves.items()):
            return value
        return tree_map(lambda leaf: results.get(id(leaf), leaf), value)


class _OwnResults(TorchFunctionMode):
    """Keeps what each torch function returns while one call's own code is running."""

    def __init__(self, wanted: str) -> None:
        super().__init__()
        self.open_calls: list[CallId] = []
        self.tensors: list[torch.Tensor] = []
        self._wanted = wanted

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if self.open_calls and address(self.open_calls[-1]) == self._wanted:
            self.tensors += [tensor.detach().clone() for tensor in _tensors(result).values()]
        return result


def _tensors(value: object) -> dict[int, torch.Tensor]:
    return {id(leaf): leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)}
