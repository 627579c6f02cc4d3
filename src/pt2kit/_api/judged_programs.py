"""The programs of an archive, for a verb that judges all of them."""

from collections.abc import Mapping

from pt2kit._api.load import load, load_all
from pt2kit._api.program_set import Loadables
from pt2kit._archive.reader import DEFAULT_NAME
from pt2kit._data.decoder import ENCODER
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._runtime.containers import SAMPLES, Inputs
from pt2kit._runtime.inputs import flat_inputs


def programs_in(source: Loadables, trust: bool = False) -> dict[str, Program]:
    """By name, with the main one first."""
    if isinstance(source, Mapping):
        programs = {name: load(own, trust=trust) for name, own in source.items()}
    else:
        programs = load_all(source, trust=trust)
    return {name: programs[name] for name in sorted(programs, key=lambda n: n != DEFAULT_NAME)}


def taker(programs: Mapping[str, Program], inputs: Inputs = SAMPLES) -> str:
    """The program that the user's inputs or dataset are for. The others run on their samples."""
    if not inputs.is_given:
        return ENCODER if ENCODER in programs else next(iter(programs))
    for name, program in programs.items():
        try:
            flat_inputs(program, inputs)
        except InputError:
            continue
        return name
    return next(iter(programs))  # Its error says what doesn't fit.
