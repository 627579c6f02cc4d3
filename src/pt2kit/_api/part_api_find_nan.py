"""pt2kit.find_nan"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pt2kit._api.load import load
from pt2kit._runtime.bridge.sources import Loadable
from pt2kit._judge import nan
from pt2kit._report.results.part_results_nan_origin import NanOrigin
from pt2kit._runtime.devices import DeviceLike


def find_nan(
    program: Loadable,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    grad_of: Callable[[Any], torch.Tensor] | None = None,
    device: DeviceLike = None,
    trust: bool = False,
) -> NanOrigin:
    """Name the node, weight or input behind the NaN or infinity that reaches an output.

    An infinity that the model writes on purpose, as in an attention mask, is no fault.

    Args:
        program: A `Program`, or anything that `load` takes.
        args: As for `run`.
        kwargs: As for `run`.
        grad_of: Maps the output to one number. If the outputs are sound, its gradients at the
            parameters and inputs are searched too.
        device: As for `run`.
        trust: As for `run`.

    Returns:
        A `NanOrigin`, which is `ok` if there is nothing to report.

    Raises:
        InputError: The inputs don't fit the program.
        RunError: The program can't run here, or a node failed.

    Example:
        print(pt2kit.find_nan("model.pt2").address)
    """
    return nan.find_nan(load(program), args, kwargs, grad_of=grad_of, device=device, trust=trust)
