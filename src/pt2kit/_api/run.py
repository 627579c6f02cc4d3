"""pt2kit.run"""

from collections.abc import Mapping
from typing import Any

from pt2kit._api.load import load
from pt2kit._runtime import run as runtime
from pt2kit._runtime.bridge.sources import Loadable
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.devices import DeviceLike


def run(
    program: Loadable,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    any_batch: bool = False,
    device: DeviceLike = None,
    trust: bool = False,
) -> Any:
    """Run the program. Neither it nor the inputs are changed.

    Args:
        program: A `Program`, or anything that `load` takes. Load it once to run it often.
        args: The positional inputs, as in `torch.export.export`. Without these or `kwargs`, the
            archive's sample inputs are used.
        kwargs: The keyword inputs.
        any_batch: Take any size for the first axis where export fixed it.
        device: Where to run, such as "cpu" or "cuda:0".
        trust: Allow weights that need real unpickling, which runs code from the file.

    Returns:
        What the model would. It is attached to autograd only if an input requires grad.

    Raises:
        InputError: The inputs don't fit the program.
        RunError: The program can't run here, or a node failed.

    Example:
        output = pt2kit.run("model.pt2", torch.tensor([[1, 2, 3]]))
    """
    return runtime.run(
        load(program, trust=trust), Inputs(args, kwargs), any_batch=any_batch, device=device
    )
