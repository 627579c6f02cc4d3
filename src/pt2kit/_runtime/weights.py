"""A program's weights as tensors: mapped in place, and copied only to be written or given away."""

import copy
import io
import pickle
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from msgspec import Struct

from pt2kit._errors import RunError, listing
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Pickled, Storage, Weight
from pt2kit._runtime.tensors import retarget, tensor_on, untyped_storage
from pt2kit._torch.dispatcher import load_script_object
from pt2kit._torch.memory import storage_id

INNER_TENSOR = "export.access_subclass_inner_tensor.default"


class Parts(Struct):
    """A tensor subclass that was never rebuilt: only its inner tensors, by attribute."""

    tensors: dict[str, Any]


def inner_tensor(outer: Any, attribute: str) -> object:
    if isinstance(outer, Parts):
        return outer.tensors[attribute]
    if attribute not in outer.__tensor_flatten__()[0]:
        raise KeyError(attribute)
    return getattr(outer, attribute)


def _copied_object(name: str, value: object) -> object:
    try:
        return copy.deepcopy(value)
    except (RuntimeError, TypeError) as error:
        raise RunError(
            f"the custom object {name!r} can't be copied, and a run might change it: {error}",
            "Make its class picklable, as saving the program also needs.",
        ) from error


class Weights:
    """`shared` has the ids of the storages that nothing may write to."""

    def __init__(self, program: Program, device: torch.device, *, inert: bool = True) -> None:
        """Without `inert`, every subclass is really rebuilt, which takes trust."""
        self._inert = inert
        self._program = program
        self._device = device
        self._storages: dict[Storage, torch.UntypedStorage] = {}
        self._values: dict[str, Any] = {}
        self._unpickled: dict[Storage, Any] = {}
        self.shared: set[int] = set()

    @staticmethod
    def of(program: Program, device: torch.device) -> "Weights":
        return program.memo(("weights", device), lambda: Weights(program, device))

    def mapped(self, name: str) -> Any:
        """The weight for reading only."""
        if name not in self._values:
            with torch.inference_mode(False):
                self._values[name] = self._build(name, self._program.weights[name], None)
        return self._values[name]

    def private(
        self, names: Iterable[str], copies: dict[Hashable, object] | None = None
    ) -> dict[str, Any]:
        """Copies that keep their ties and views. `copies` extends that to other programs."""
        copies = {} if copies is None else copies
        with torch.inference_mode(False):
            return {name: self._build(name, self._program.weights[name], copies) for name in names}

    def require_data(self, names: Iterable[str]) -> None:
        missing = [name for name in names if not self._program.weights[name].has_data]
        if missing:
            raise RunError(
                f"the weights' data is missing from the file: {listing(missing, 4)}",
                "They were meta or fake tensors when it was saved. `pt2 inspect` and "
                "`pt2 shapes --fake` work without them.",
            )

    def _build(self, name: str, weight: Weight, copies: dict[Hashable, Any] | None) -> object:
        if not weight.is_plain:
            return self._object(name, weight, copies)
        device = retarget(weight.spec.device, self._program.home_device, self._device)
        if copies is None:
            if weight.storage not in self._storages:
                self._storages[weight.storage] = untyped_storage(weight.storage, device)
            tensor = tensor_on(self._storages[weight.storage], weight)
            self.shared.add(storage_id(tensor))
            return tensor
        if weight.identity not in copies:
            if weight.storage not in copies:
                source = self._storages.get(weight.storage) or untyped_storage(
                    weight.storage, device
                )
                copies[weight.storage] = source.clone()
            copies[weight.identity] = tensor_on(copies[weight.storage], weight)
        return copies[weight.identity]

    def _object(self, name: str, weight: Weight, copies: dict[Hashable, object] | None) -> object:
        """A weight that is no plain tensor: the live object, its inner tensors, or unpickled."""
        if weight.live is not None:
            value = weight.live
        elif self._inert and self._is_inert(name, weight):
            return self._parts(weight, copies)
        elif self._program.origin.trusted and weight.pickled:
            value = self._unpickle(weight.pickled, fresh=copies is not None)
        else:
            kind = weight.pickled.class_name if weight.pickled else "tensor subclass"
            raise RunError(
                f"the weight {name!r} is a pickled {kind!r}, and rebuilding it runs code",
                "If you trust the file's author, pass trust=True (--trust).",
            )
        if isinstance(value, torch.Tensor):
            value = value if value.device == self._device else value.to(self._device)
            if copies is not None:
                return value.detach().clone().requires_grad_(value.requires_grad)
        elif copies is not None and weight.live is not None:
            return _copied_object(name, value)
        return value

    def _is_inert(self, name: str, weight: Weight) -> bool:
        """Whether it is one of torchao's, and the graph only pulls out its inner tensors."""
        if not (
            weight.parts and weight.pickled and weight.pickled.class_name.startswith("torchao.")
        ):
            return False
        program, flow = self._program, self._program.flow
        values = [flow.root.names[v] for v, own in program.weight_inputs.items() if own == name]
        return all(user.node.target == INNER_TENSOR for v in values for user in flow.users[v])

    def _parts(self, weight: Weight, copies: dict[Hashable, object] | None) -> Parts:
        return Parts(
            {
                key: self._parts(part, copies) if part.parts else self._build(key, part, copies)
                for key, part in weight.parts.items()
            }
        )

    def _unpickle(self, pickled: Pickled, fresh: bool) -> object:
        """The one place where a file's content is executed. It is reached only with trust."""
        if fresh or pickled.storage not in self._unpickled:
            data = bytes(pickled.storage.view())
            try:
                if pickled.format == "torch":
                    value = torch.load(io.BytesIO(data), self._device, weights_only=False)
                else:
                    value = (load_script_object if pickled.format == "script" else pickle.loads)(
                        data
                    )
            except (ImportError, AttributeError, RuntimeError, pickle.UnpicklingError) as error:
                raise RunError(
                    f"can't rebuild the pickled {pickled.class_name!r}: {error}",
                    "Make its class available first, with --import MODULE.",
                ) from error
            if fresh:
                return value if pickled.key is None else value[pickled.key]
            self._unpickled[pickled.storage] = value
        value = self._unpickled[pickled.storage]
        return value if pickled.key is None else value[pickled.key]
