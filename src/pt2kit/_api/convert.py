"""pt2kit.to_exported, pt2kit.to_module and pt2kit.decompose"""

from collections.abc import Hashable, Mapping

from torch import nn
from torch.export import ExportedProgram

from pt2kit._api.load import load
from pt2kit._api.program_set import Loadables, OneOrMore, ProgramSet, typed_by_source
from pt2kit._archive.source import DeviceLike, Loadable
from pt2kit._deliver.decompose import decompose as decomposed
from pt2kit._runtime.bridge import to_exported as bridge
from pt2kit._runtime.module.program_module import ProgramModule
from pt2kit._torch.modules import children_of


def to_exported(
    program: Loadable, *, device: DeviceLike = None, trust: bool = False
) -> ExportedProgram:
    """The program as stock torch holds one. Nothing from the file is unpickled.

    Args:
        program: A `Program`, or anything that `load` takes.
        device: Where to put the weights and the graph.
        trust: As for `run`.

    Returns:
        A `torch.export.ExportedProgram` with its own copy of the weights. A container class that
        isn't registered becomes a dict.

    Raises:
        RunError: An operator isn't registered, or a weight needs `trust`.

    Example:
        print(pt2kit.to_exported("model.pt2").graph_signature)
    """
    return bridge.to_exported(load(program, trust=trust), device=device)


def to_module(
    program: Loadable | Mapping[str, Loadable],
    *,
    any_batch: bool = False,
    device: DeviceLike = None,
    trust: bool = False,
) -> nn.Module:
    """An `nn.Module` that owns a copy of the weights, and acts as the original did.

    Hooks on its submodules fire, with a warning where their tensors had to be guessed. Submodules
    of torch.nn's classes are instances of them.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        any_batch: Take any batch size.
        device: As for `run`.
        trust: As for `run`.

    Returns:
        The module. For `{name: program}` it is a `ModuleDict`, whose members share the state that
        the programs do.

    Raises:
        RunError: The weights have no data, or need `trust`.

    Example:
        model = pt2kit.to_module("model.pt2")
        model.get_submodule("layers.1").register_forward_hook(lambda *_: print("called"))
    """
    if not isinstance(program, Mapping):
        return ProgramModule(load(program, trust=trust), {}, any_batch, device)
    members, copies = nn.ModuleDict(), dict[Hashable, object]()
    for name, source in program.items():
        own = load(source, trust=trust)
        children_of(members)[name] = ProgramModule(own, copies, any_batch, device)
    return members


@typed_by_source
def decompose(program: Loadables, *, name: str | None = None, trust: bool = False) -> OneOrMore:
    """Lower the program to Core ATen operators, and make it functional.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        name: Which of several programs to edit. By default, all.
        trust: As for `run`.

    Returns:
        A new `Program`. Each node has the module and source line of the one that it came from.
        Several programs come as a dict, which `save` takes.

    Raises:
        RunError: Torch can't decompose it.

    Example:
        pt2kit.save(pt2kit.decompose("model.pt2"), "core.pt2")
    """
    return ProgramSet(program, name).edited(lambda own: decomposed(load(own, trust=trust)))
