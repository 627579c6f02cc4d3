"""Which of a program's inputs takes a text, and whether padding it changes the results."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pt2kit._errors import Error, InputError
from pt2kit._ir.program import Program
from pt2kit._runtime.arrays import Array, is_array, to_array
from pt2kit._runtime.artefact import Artefact, as_input
from pt2kit._runtime.calls import named_results
from pt2kit._runtime.masks import padding_masks

# For each main tensor that a processor makes, its rank and a part of its dtype's name.
_FORMS = {
    "input_ids": (2, "int"),
    "pixel_values": (4, "float"),
    "input_values": (2, "float"),
    "input_features": (3, "float"),
}


def input_for(program: Program, made: str) -> str | None:
    """The input that takes a processor's main tensor.

    A stock export names its inputs after the model's arguments, such as `x`. Where there is only
    one beside the masks, and it has the right form, no other can be meant.
    """
    if made.endswith("_mask") or made == "token_type_ids":
        return None
    if made in program.user_inputs:
        return made
    if made not in _FORMS or _FORMS.keys() & program.user_inputs.keys():
        return None
    rank, kind = _FORMS[made]
    specs = {port.name: port.spec for port in program.inputs if port.spec.kind == "tensor"}
    fitting = [name for name, s in specs.items() if len(s.shape) == rank and kind in s.dtype]
    if fitting and len(specs) > 1:
        specs = {name: s for name, s in specs.items() if name not in padding_masks(program)}
    return next((name for name in fitting if specs.keys() == {name}), None)


def is_harmless_padding(program: Program, leaves: list[Any], mask: Any) -> bool:
    """Whether the shortest text gives the same results without its padding, which is on the right.

    It does in a causal language model, where no token sees those after it. At a fixed length the
    padding can't be left out, so it is replaced by other tokens.
    """
    ids = input_for(program, "input_ids") or ""
    is_fixed = _is_fixed(program, mask)
    if is_fixed and _finds_its_padding(program, ids):
        return True
    unchanged = padding_masks(program) if is_fixed else {}
    mask = to_array(mask)
    row = int(mask.sum(1).argmin())
    real = mask[row] != 0

    def results(change: Callable[[Array], Array]) -> list[Any]:
        """Of a batch in which every text is that one, so that its size suits the program."""
        import torch

        from pt2kit._runtime.axes.tracking import output_axes
        from pt2kit._runtime.inputs import from_numpy

        inputs = []
        for name, leaf in zip(program.user_inputs, leaves, strict=True):
            if is_array(leaf) and leaf.shape == mask.shape:
                text = to_array(leaf)[row]
                text = text if name in unchanged else change(text)
                leaf = as_input(program, np.tile(text, (len(mask), 1)))
            inputs.append(leaf)
        any_batch = not isinstance(program, Artefact)
        tensors = []
        for name, value in named_results(program, inputs, any_batch=any_batch).items():
            if is_array(value):
                value = from_numpy(value) if isinstance(value, np.ndarray) else value
                for axis in output_axes(program, name, {ids: 1}) if is_fixed else ():
                    value = value.index_select(
                        axis, torch.tensor(real.nonzero()[0]).to(value.device)
                    )
                tensors.append(value)
        return tensors

    padded = results(lambda text: text)
    try:
        if is_fixed:
            other = results(lambda text: np.where(real, text, text[real][-1]))
        else:
            other = results(lambda text: text[real])
    except Error:
        return False  # The program doesn't take a text so short.
    return all(map(_starts_with, padded, other))


def require_harmless_padding(program: Program, leaves: list[Any], mask: Any) -> None:
    """For a program that takes no mask."""
    if is_harmless_padding(program, leaves, mask):
        return
    if _is_fixed(program, mask):
        raise InputError(
            f"the program takes {mask.shape[1]} tokens and no mask, so it would read the padding "
            "of a shorter text as text",
            "Export the model with its attention_mask or with a dynamic length. If it was trained "
            "on padded texts, give the padded input_ids yourself.",
        )
    raise InputError(
        "the texts differ in length, and the program takes no mask, so padding would change "
        "the shorter ones' results",
        "Give one text at a time, or export the model with its attention_mask.",
    )


def _is_fixed(program: Program, mask: Array) -> bool:
    ids = input_for(program, "input_ids")
    return any(p.name == ids and p.spec.shape[1:] == mask.shape[1:] for p in program.inputs)


def _finds_its_padding(program: Program, ids: str) -> bool:
    """Whether it compares the ids with a number, as in `input_ids != pad_id`."""
    users = program.flow.users[program.user_inputs[ids].name]
    return any(step.node.op in ("eq", "ne", "gt") for step in users)


def _starts_with(whole: Any, part: Any) -> bool:
    from pt2kit._runtime.metrics import Tolerance, measure

    start = whole[tuple(slice(size) for size in part.shape)]
    return start.shape == part.shape and measure(part, start, Tolerance()).ok
