"""Whether a program survives stock save and load, and what in the model stops it."""

import ast
import inspect
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from pt2kit._errors import Error
from pt2kit._export.check.advice import Fault, describe
from pt2kit._export.check.case import Case
from pt2kit._export.check.subject import EagerRun, Subject, try_export
from pt2kit._export.diagnose.container_types import unsaveable_faults
from pt2kit._export.diagnose.export_errors import node_place, unplaced
from pt2kit._export.eager.values import is_dense
from pt2kit._runtime.bridge.frames import Place, is_plumbing, parsed
from pt2kit._torch.containers import container_imports, operator_imports
from pt2kit._torch.memory import storage_id
from pt2kit._torch.serde import remembered_type_hints
from pt2kit._torch.subgraphs import all_nodes, is_idle_block
from pt2kit._torch.tracing import load_cause

_LARGE = 1 << 16  # elements


def round_trip(
    exported: torch.export.ExportedProgram, written: Collection[torch.Tensor] = ()
) -> torch.export.ExportedProgram | Exception:
    """The program as stock torch loads it back, or the exception.

    Large plain parameters would only make the trip slow, so one element travels for each, and the
    copy then shares the real ones. `written` are the tensors that it must not share.
    """
    weights, spared = exported.state_dict, {id(tensor) for tensor in written}
    bulky = {name: w for name, w in weights.items() if _is_bulky(w) and id(w) not in spared}
    tokens = {
        id(w): torch.nn.Parameter(w.new_zeros([1] * w.dim()), w.requires_grad)
        for w in bulky.values()
    }
    weights.update({name: tokens[id(w)] for name, w in bulky.items()})
    try:
        loaded = _saved_and_loaded(exported)
    finally:
        weights.update(bulky)
    if not isinstance(loaded, Exception):
        _own_single_bytes([*loaded.state_dict.values(), *loaded.constants.values()])
        loaded.state_dict.update(bulky)
    return loaded


def _own_single_bytes(weights: list[torch.Tensor]) -> None:
    """Torch 2.9 leaves a weight in the `bytes` that it read, and Python shares those of length 1.

    Setting a flag would then change what `b"\\0"` means in the whole process.
    """
    single = [
        (w, storage_id(w)) for w in weights if is_dense(w) and w.untyped_storage().nbytes() == 1
    ]
    copies = {key: w.untyped_storage().clone() for w, key in single}
    with torch.no_grad():
        for weight, key in single:
            weight.set_(copies[key], weight.storage_offset(), weight.shape, weight.stride())


def _is_bulky(weight: object) -> bool:
    return (
        type(weight) is torch.nn.Parameter
        and is_dense(weight)
        and weight.numel() > _LARGE
        and weight.is_contiguous()
        and weight.untyped_storage().nbytes() == weight.nbytes
    )


def _saved_and_loaded(
    exported: torch.export.ExportedProgram,
) -> torch.export.ExportedProgram | Exception:
    with tempfile.TemporaryDirectory(prefix="pt2kit-") as folder:
        path = str(Path(folder, "model.pt2"))
        try:
            torch.export.save(exported, path)
        except Exception as error:
            if isinstance(error, OSError) or "PytorchStreamWriter failed" in str(error):
                raise Error(
                    f"can't save a trial copy of the program: {describe(error)}",
                    "Set TMPDIR to a folder that has room.",
                ) from error
            return error
        try:
            with remembered_type_hints():
                return torch.export.load(path)
        except Exception as error:  # noqa: BLE001
            general = error
        return load_cause(path) or general


def reload_faults(
    case: Case, exported: torch.export.ExportedProgram, error: Exception
) -> list[Fault]:
    """Saving stops at its first problem too, so each known sort is looked for on its own."""
    return [
        *unsaveable_faults(case.subject, case.eager, error),
        *_name_faults(case.subject, case.eager),
        *_sparse_faults(case, exported, error),
        *_block_faults(exported, case, error),
    ] or unplaced(case, "reload", error, round_trip)


def _sparse_faults(
    case: Case, exported: torch.export.ExportedProgram, error: Exception
) -> list[Fault]:
    faults = []
    for name, weight in (exported.state_dict | exported.constants).items():
        if isinstance(weight, torch.Tensor) and weight.layout is not torch.strided:
            owner, _, own_name = name.rpartition(".")
            call = case.eager.calls.get((owner, 0))
            place = _naming_line(call.module, own_name, call.place) if call else case.root
            faults.append(Fault("sparse", place, error, {"name": name}))
    return faults


def _name_faults(subject: Subject, eager: EagerRun) -> list[Fault]:
    """Tries each unusual name of a submodule in a model that has nothing else."""
    faults, errors = [], dict[str, Any]()
    for path, _ in subject.model.named_modules():
        owner, _, name = path.rpartition(".")
        if re.fullmatch(r"\w*", name):
            continue
        if name not in errors:
            trial = torch.nn.Sequential()
            trial.add_module(name, torch.nn.ReLU())
            exported = try_export(trial, (torch.zeros(1),), {})
            errors[name] = exported if isinstance(exported, Exception) else round_trip(exported)
        if isinstance(errors[name], Exception):
            while (owner, 0) not in eager.calls:
                owner = owner.rpartition(".")[0]
            call = eager.calls[owner, 0]
            details = {"name": name, "better": re.sub(r"\W", "_", name)}
            place = _naming_line(call.module, name, call.place)
            faults.append(Fault("module-name", place, errors[name], details))
    return faults


def _naming_line(module: torch.nn.Module, name: str, otherwise: Place) -> Place:
    """The name was given long before the check, so only the source can say where."""
    try:
        lines, first = inspect.getsourcelines(type(module))
        file = inspect.getfile(type(module))
    except (OSError, TypeError):
        return otherwise
    numbers = [first + index for index, text in enumerate(lines) if name in text]
    return (
        Place(otherwise.call, file, numbers[0]) if numbers and not is_plumbing(file) else otherwise
    )


def _block_faults(
    exported: torch.export.ExportedProgram, case: Case, error: Exception
) -> list[Fault]:
    faults = []
    for node in filter(is_idle_block, all_nodes(exported)):
        place = node_place(node, case) or case.root
        faults.append(Fault("idle-block", _enclosing_with(place), error))
    return faults


def _enclosing_with(place: Place) -> Place:
    starts = [
        node.lineno
        for node in ast.walk(parsed(place.file))
        if isinstance(node, ast.With) and node.lineno <= place.line <= (node.end_lineno or 0)
    ]
    return Place(place.call, place.file, max(starts, default=place.line))


def needed_imports(
    exported: torch.export.ExportedProgram, *, plain_outputs: bool
) -> tuple[str, ...]:
    """What a new process must import before stock torch can load the saved program."""
    if exported is None:
        return ()
    specs = [exported.call_spec.in_spec, *([] if plain_outputs else [exported.call_spec.out_spec])]
    modules = [module for spec in specs for module in container_imports(spec).values()]
    for weight in (exported.state_dict | exported.constants).values():
        if not type(weight).__module__.startswith("torch.") and type(weight) is not torch.Tensor:
            modules.append(type(weight).__module__)
    for name, module in operator_imports(exported).items():
        is_importable = module not in ("", "__main__")
        modules.append(module if is_importable else f"the code that defines {name}")
    return tuple(dict.fromkeys(filter(None, modules)))
