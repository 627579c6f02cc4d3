"""Classes among a model's inputs and outputs that export can't take apart, or can't save."""

import dataclasses
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.sizes import leaf_names
from pt2kit._export.check.subject import EagerRun, Subject, try_export
from pt2kit._export.eager.walker import LineLog
from pt2kit._runtime.bridge import frames as places
from pt2kit._runtime.bridge.frames import ROOT, Place
from pt2kit._torch.containers import container_imports, flatten, unsaveable_types

_BASIC = (torch.Tensor, type(None), bool, int, float, str)


class _Probe(torch.nn.Module):
    def __init__(self, returned: object = None) -> None:
        super().__init__()
        self.give: Callable[[], Any] = lambda: returned

    def forward(self, x: torch.Tensor, given: object = None) -> object:
        return x + 1, self.give()


def opaque_types(subject: Subject, eager: EagerRun) -> dict[type, Fault]:
    """Asks export itself about each unusual leaf, with a model that does nothing else."""
    found: dict[type, Fault] = {}
    inputs, x = eager.inputs, torch.zeros(1)
    leaves = flatten(inputs.copied())[0]
    for name, leaf in zip(leaf_names(subject.model, inputs), leaves, strict=True):
        if _is_unusual(leaf) and type(leaf) not in found:
            error = try_export(_Probe(), (x, leaf), {})
            if isinstance(error, Exception):
                details = {"name": name, "type": _name(type(leaf)), "remedy": _remedy(leaf, "Pass")}
                found[type(leaf)] = Fault("input-type", eager.calls[ROOT].place, error, details)
    for leaf in flatten(eager.output)[0]:
        if _is_unusual(leaf) and type(leaf) not in found:
            error = try_export(_Probe(leaf), (x,), {})
            if isinstance(error, Exception):
                details = {"type": _name(type(leaf)), "remedy": _remedy(leaf, "Return")}
                place = _birthplace(subject, eager, type(leaf))
                found[type(leaf)] = Fault("output-type", place, error, details)
    return found


def unsaveable_faults(
    subject: Subject, eager: EagerRun, error: BaseException | None
) -> list[Fault]:
    faults = []
    sides = {"input": (eager.inputs.args, eager.inputs.kwargs), "output": eager.output}
    for side, value in sides.items():
        for kind in dict.fromkeys(unsaveable_types(flatten(value)[1])):
            place = (
                _birthplace(subject, eager, kind) if side == "output" else eager.calls[ROOT].place
            )
            faults.append(
                Fault("unsaveable-type", place, error, {"side": side, "type": _name(kind)})
            )
    for kind in own_output_types(eager):
        details = {"type": _name(kind), "module": kind.__module__}
        faults.append(Fault("own-type", _birthplace(subject, eager, kind), None, details))
    return faults


def own_output_types(eager: EagerRun) -> list[type]:
    """The classes of the output that only the user's own code registers.

    Whoever calls the program has the classes of its inputs, and can install a library's.
    """
    given = container_imports(flatten((eager.inputs.args, eager.inputs.kwargs))[1])
    found = []
    for kind, module in container_imports(flatten(eager.output)[1]).items():
        file = getattr(sys.modules.get(module or ""), "__file__", None)
        by_base = any("__init_subclass__" in vars(base) for base in kind.__mro__[1:-1])
        if file and not places.is_installed(file) and not by_base and kind not in given:
            found.append(kind)
    return found


def _is_unusual(leaf: object) -> bool:
    return not isinstance(leaf, torch.Tensor) and type(leaf) not in _BASIC


def _name(kind: type) -> str:
    is_library = kind.__module__.startswith(("torch", "numpy"))
    return f"{kind.__module__}.{kind.__name__}" if is_library else kind.__name__


def _remedy(leaf: object, verb: str) -> str:
    name = type(leaf).__name__
    if any(kind.__module__.startswith("transformers.cache") for kind in type(leaf).__mro__):
        return (
            "It is the key-value cache that transformers keeps for generating text. Export with "
            "use_cache=False, in the inputs or on model.config. To export generation with a cache, "
            "see transformers.integrations.executorch."
        )
    if dataclasses.is_dataclass(leaf) and verb == "Pass":
        return (
            f"Call torch.export.register_dataclass({name}, serialized_type_name='my.{name}') "
            f"beside the class, or pass its fields as a tuple or dict."
        )
    if isinstance(leaf, np.ndarray | np.generic):
        return f"{verb} a tensor instead: torch.as_tensor(array)."
    if verb == "Return":
        return "Return its tensors in a plain tuple or dict."
    return (
        "Pass its tensors in a plain tuple or dict, or register the class with "
        "torch.utils._pytree.register_pytree_node, giving a serialized_type_name."
    )


def _birthplace(subject: Subject, eager: EagerRun, kind: type) -> Place:
    """The first line after which the object that the model returned is in the user's hands."""
    is_kind: Callable[[Any], bool] = lambda value: type(value) is kind  # noqa: E731

    def held(frame: FrameType, returned: object) -> list[object]:
        if is_kind(frame.f_locals.get("self")):  # It is still being made.
            return []
        return list(filter(is_kind, flatten((dict(frame.f_locals), returned), is_kind)[0]))

    log = LineLog(None, held)
    run = subject.run(eager.inputs, watch=log.attach)
    returned = {id(leaf) for leaf in flatten(run.output, is_kind)[0]}
    for moment in log.in_order:
        if any(id(item) in returned for item in moment.note):
            return moment.place
    return places.definition(subject.model.forward, ROOT) or subject.origin
