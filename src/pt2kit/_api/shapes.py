"""pt2kit.shapes"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import structs

from pt2kit._api.load import load
from pt2kit._archive.source import Loadable
from pt2kit._errors import InputError
from pt2kit._ir.calls.ambiguity import notify_of_guesses
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.addresses import ByAddress
from pt2kit._ir.select.selection import Selectors, Target
from pt2kit._ir.sizes.constraints import Constraints, Dims
from pt2kit._ir.spec import Spec
from pt2kit._report.analysis.static_specs import quantizations, static_spec

if TYPE_CHECKING:
    import torch


def shapes(
    program: Loadable,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    select: Selectors = "%*",
    skip: Selectors = (),
    fake: bool = False,
    dims: Dims | None = None,
    device: "str | torch.device | None" = None,
    trust: bool = False,
) -> Mapping[str, Spec]:
    """Give the shape, dtype, stride and quantisation of values. By default the program is run.

    Args:
        program: A `Program`, or anything that `load` takes.
        args: As for `run`.
        kwargs: As for `run`.
        select: The selectors of the values. By default, all.
        skip: The selectors of what to leave out.
        fake: Run without arithmetic or weights.
        dims: Dynamic sizes, such as `{"input_ids:0": 4}`. With these alone, the file's own
            formulas are used and torch is not needed. `{}` leaves them as formulas.
        device: As for `run`.
        trust: As for `run`.

    Returns:
        The `Spec` of every selected value, by address.

    Raises:
        NotFoundError: A selector picks nothing.
        InputError: The inputs or sizes don't fit the program, or both are given.

    Example:
        print(pt2kit.shapes("model.pt2", select="layers.*", dims={})["layers.1"])
    """
    program = load(program, trust=trust)
    has_inputs = args is not None or kwargs is not None
    if dims and has_inputs:
        raise InputError("give either inputs or dims, not both", "Inputs have their own sizes.")
    targets = selection.select(program, select, skip)
    notify_of_guesses("giving the shape at", ((t.address, t.doubt) for t in targets))
    if dims is not None and not fake and not has_inputs:
        sizes = Constraints.of(program).solve(dims) if dims else {}
        found = {target.address: static_spec(program, target, sizes) for target in targets}
    else:
        found = _by_running(program, targets, args, kwargs, fake, dims, device)
    known = quantizations(program)
    specs = {
        target.address: structs.replace(
            spec, example=(), quantization=spec.quantization or known.get(target.value)
        )
        for target in targets
        if (spec := found.get(target.address))
    }
    return ByAddress(
        specs, {t.address: "lies in a branch or loop that didn't run" for t in targets}
    )


def _by_running(
    program: Program,
    targets: tuple[Target, ...],
    args: object,
    kwargs: Mapping[str, object] | None,
    fake: bool,
    dims: Dims | None,
    device: "str | torch.device | None",
) -> dict[str, Spec]:
    """The specs from a real run, or from a fake one at the sizes of the inputs or of `dims`."""
    from pt2kit._runtime.containers import Inputs
    from pt2kit._runtime.inputs import check_inputs, checked_inputs, flat_inputs
    from pt2kit._runtime.probes.observed_specs import fake_specs, real_specs
    from pt2kit._runtime.tensors import choose_device, spec_of

    place, call = choose_device(program, device), Inputs(args, kwargs)
    if not fake:
        inputs = checked_inputs(program, flat_inputs(program, call), place)
        return real_specs(program, targets, inputs, place)
    if not call.is_given:
        constraints = Constraints.of(program)
        return fake_specs(program, targets, constraints.specs_at(constraints.solve(dims)), place)
    inputs = flat_inputs(program, call)
    check_inputs(program, inputs)
    return fake_specs(program, targets, list(map(spec_of, inputs)), place)
