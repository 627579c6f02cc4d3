"""pt2kit.to_module"""

from collections.abc import Mapping

from torch import nn

from pt2kit._api.load import load
from pt2kit._runtime.bridge.sources import Loadable
from pt2kit._runtime.module import program_module as module
from pt2kit._runtime.devices import DeviceLike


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
    if isinstance(program, Mapping):
        programs = {name: load(source) for name, source in program.items()}
        return module.to_module(programs, any_batch=any_batch, device=device, trust=trust)
    return module.to_module(load(program), any_batch=any_batch, device=device, trust=trust)
