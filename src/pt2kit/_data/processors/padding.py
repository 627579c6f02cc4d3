"""Which of a program's inputs takes a text, and whether padding it changes the results."""

from collections.abc import Callable

import torch

from pt2kit._errors import Error, InputError
from pt2kit._ir.program import Program
from pt2kit._runtime.axes.tracking import output_axes
from pt2kit._runtime.containers import Inputs, unflatten
from pt2kit._runtime.executor.runner import named_outputs
from pt2kit._runtime.masks import padding_masks
from pt2kit._runtime.metrics import Tolerance, measure
from pt2kit._runtime.run import run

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


def is_harmless_padding(program: Program, leaves: list[object], mask: torch.Tensor) -> bool:
    """Whether the shortest text gives the same results without its padding, which is on the right.

    It does in a causal language model, where no token sees those after it. At a fixed length the
    padding can't be left out, so it is replaced by other tokens.
    """
    ids = input_for(program, "input_ids") or ""
    is_fixed = _is_fixed(program, mask)
    if is_fixed and _finds_its_padding(program, ids):
        return True
    unchanged = padding_masks(program) if is_fixed else {}
    row = int(mask.sum(1).argmin())
    real = mask[row].bool()

    def results(change: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
        """Of a batch in which every text is that one, so that its size suits the program."""
        inputs = []
        for name, leaf in zip(program.user_inputs, leaves, strict=True):
            if isinstance(leaf, torch.Tensor) and leaf.shape == mask.shape:
                text = leaf[row] if name in unchanged else change(leaf[row])
                leaf = text.expand(len(mask), -1).clone()
            inputs.append(leaf)
        with torch.no_grad():
            output = run(program, Inputs(*unflatten(program.in_tree, iter(inputs))), any_batch=True)
        tensors = []
        for name, value in named_outputs(program, output).items():
            if isinstance(value, torch.Tensor):
                for axis in output_axes(program, name, {ids: 1}) if is_fixed else ():
                    value = value.index_select(axis, real.nonzero().flatten().to(value.device))
                tensors.append(value)
        return tensors

    padded = results(lambda text: text)
    try:
        if is_fixed:
            other = results(lambda text: text.where(real, text[real][-1]))
        else:
            other = results(lambda text: text[real])
    except Error:
        return False  # The program doesn't take a text so short.
    return all(map(_starts_with, padded, other))


def require_harmless_padding(program: Program, leaves: list[object], mask: torch.Tensor) -> None:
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


def _is_fixed(program: Program, mask: torch.Tensor) -> bool:
    ids = input_for(program, "input_ids")
    return any(p.name == ids and p.spec.shape[1:] == mask.shape[1:] for p in program.inputs)


def _finds_its_padding(program: Program, ids: str) -> bool:
    """Whether it compares the ids with a number, as in `input_ids != pad_id`."""
    users = program.flow.users[program.user_inputs[ids].name]
    return any(step.node.op in ("eq", "ne", "gt") for step in users)


def _starts_with(whole: torch.Tensor, part: torch.Tensor) -> bool:
    start = whole[tuple(slice(size) for size in part.shape)]
    return start.shape == part.shape and measure(part, start, Tolerance()).ok
