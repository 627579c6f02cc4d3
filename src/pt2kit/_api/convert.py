"""pt2kit.to_exported"""

from torch.export import ExportedProgram

from pt2kit._api.load import load
from pt2kit._runtime.bridge import to_exported as bridge
from pt2kit._runtime.bridge.sources import Loadable
from pt2kit._runtime.devices import DeviceLike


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
    return bridge.to_exported(load(program), device=device, trust=trust)
