"""pt2kit.reduce"""

from collections.abc import Callable, Mapping

from pt2kit._api.load import load
from pt2kit._runtime.bridge.sources import Loadable
from pt2kit._judge import reduce as debug
from pt2kit._ir.program import Program


def reduce(
    program: Loadable,
    fails: Callable[[Program], object],
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    on_progress: Callable[[Program, int], None] | None = None,
) -> Program:
    """Shrink a failing program to a few nodes that still fail.

    Args:
        program: A `Program`, or anything that `load` takes.
        fails: Says whether a part fails. Each part has as its sample inputs the real tensors that
            reached it.
        args: As for `run`.
        kwargs: As for `run`.
        on_progress: Gets the best part so far and the number of tests, after every test.

    Returns:
        A part of the program, as small as can be found, for which `fails` is still true.

    Raises:
        InputError: The whole program doesn't fail.

    Example:
        def has_linear(part):
            return any("linear" in node.operator for node in pt2kit.nodes(part))

        small = pt2kit.reduce("model.pt2", has_linear)
    """
    return debug.reduce(load(program), fails, args, kwargs, on_progress=on_progress)
