"""What a finished artefact says of itself: its inputs, and the precision behind each output."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from pt2kit._report.analysis.precision import Precision
from pt2kit._report.analysis.precision import joined
from pt2kit._ir.spec import Spec
from pt2kit._ir.sizes.symbolic import Symbol


class Interface(Struct, frozen=True, kw_only=True):
    """Inputs and outputs are in order. With `is_named`, the file gives them names and shapes."""

    inputs: dict[str, Spec] = {}
    outputs: dict[str, Precision] = {}
    is_named: bool = False


def input_spec(name: str, dtype: str, sizes: Sequence[int | str | None]) -> Spec:
    """A size is a number, or else dynamic. Dynamic ones of the same name are equal."""
    shape = (
        size if isinstance(size, int) else Symbol(size or f"{name}_{axis}")
        for axis, size in enumerate(sizes)
    )
    return Spec(shape=tuple(shape), dtype=dtype)


def propagated(
    nodes: Iterable[tuple[Iterable[str], Iterable[str], Precision]],
) -> dict[str, Precision]:
    """Each value's precision. A node is what it reads, what it defines, and its own precision."""
    found: dict[str, Precision] = {}
    for reads, defines, own in nodes:
        whole = joined([own, *(found[name] for name in reads if name in found)])
        found.update(dict.fromkeys(defines, whole))
    return found
