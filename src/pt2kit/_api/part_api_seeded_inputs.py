"""pt2kit.seeded_inputs"""

from collections.abc import Mapping
from typing import Any

from pt2kit._api.load import load
from pt2kit._runtime.bridge.sources import Loadable
from pt2kit._runtime import seeded_inputs as seeded
from pt2kit._runtime.containers import unflatten


def seeded_inputs(
    program: Loadable, *, seed: int = 0, dims: Mapping[Any, int] | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Make up random inputs that are valid for the graph, without touching torch's random state.

    Integers stay inside the tables that they index, and masks hide nothing.

    Args:
        program: A `Program`, or anything that `load` takes.
        seed: The same seed gives the same inputs.
        dims: Dynamic sizes, such as `{"input_ids:0": 4}`. The others are as at export.

    Returns:
        `(args, kwargs)`, on the CPU.

    Raises:
        InputError: The program can't take those sizes, or an input can't be made up.

    Example:
        args, kwargs = pt2kit.seeded_inputs("model.pt2", dims={"input_ids:0": 4})
        output = pt2kit.run("model.pt2", args, kwargs)
    """
    program = load(program)
    args, kwargs = unflatten(program.in_tree, iter(seeded.seeded_inputs(program, seed, dims)))
    return args, kwargs
