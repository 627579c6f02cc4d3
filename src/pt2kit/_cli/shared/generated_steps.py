"""pt2 compare --generate"""

from collections.abc import Callable
from typing import Any

from msgspec import structs

from pt2kit._cli.shared.feeding import Feeding
from pt2kit._errors import InputError
from pt2kit._generate.decoder import Decoder
from pt2kit._generate.loop import Sampling, continuation
from pt2kit._generate.stepping import Stepper
from pt2kit._inputs.hub.description import Description, description_of
from pt2kit._inputs.hub.processors import processor_for
from pt2kit._ir.program import Program
from pt2kit._results.comparison import Comparison
from pt2kit._runtime.containers import unflatten


class _Parted(Exception):
    """Ends the generation."""


def first_difference(
    program: Program,
    feeding: Feeding,
    most: int,
    device: str | None,
    compare: Callable[[Any, Any], Comparison],
) -> Comparison:
    """The comparison of the first step that differs, or else of the last.

    The program generates greedily, and both sides get each step's inputs, its cache included.
    """
    if len(feeding.texts) != 1 or feeding.inputs or feeding.images or feeding.sounds:
        raise InputError("--generate needs one --text, and no other input")
    stepper = Stepper(program, device)
    if stepper.has_state or "decoder_input_ids" in program.user_inputs:
        raise InputError(
            "--generate takes a decoder that has no encoder, and keeps no state of its own",
            "List the calls with --steps.",
        )
    decoder, (text,) = Decoder(stepper, {}), feeding.texts
    results: list[Comparison] = []

    def judge(*_: object) -> None:
        results.append(compare(*unflatten(program.in_tree, iter(decoder.last_inputs))))
        if not results[-1].ok:
            raise _Parted

    prompt = processor_for(program, feeding.processor).ids(text)
    decoding = (description_of(program) or Description()).decoding
    try:
        continuation(decoder, prompt, decoding, Sampling(), most, judge)
        steps = f"the last of {len(results)} steps of generation from {text!r}, which all agree"
    except _Parted:
        steps = f"step {len(results) - 1} of generation from {text!r}, the first that differs"
    return structs.replace(results[-1], inputs=steps)
