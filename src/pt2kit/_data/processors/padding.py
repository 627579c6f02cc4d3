"""Padding for a program that takes no mask: harmless for some, and wrong for most."""

from collections.abc import Callable
from typing import Any

import torch

from pt2kit._errors import Error, InputError
from pt2kit._ir.program import Program
from pt2kit._runtime.axes.tracking import output_axes
from pt2kit._runtime.containers import Inputs, unflatten
from pt2kit._runtime.executor.runner import named_outputs
from pt2kit._runtime.metrics import Tolerance, measure
from pt2kit._runtime.run import run


def require_harmless_padding(program: Program, leaves: list[Any], mask: torch.Tensor) -> None:
    """Raises unless the shortest text gives the same results without its padding.

    It does in a causal language model, where no token sees those after it. At a fixed length the
    padding can't be left out, so it is replaced by other tokens.
    """
    ids = next((port for port in program.inputs if port.name == "input_ids"), None)
    is_fixed = ids is not None and ids.spec.shape[1:] == mask.shape[1:]
    if is_fixed and _finds_its_padding(program):
        return
    row = int(mask.sum(1).argmin())
    real = mask[row].bool()

    def results(change: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
        """Of a batch in which every text is that one, so that its size suits the program."""
        inputs = [
            change(leaf[row]).expand(len(mask), -1).clone()
            if isinstance(leaf, torch.Tensor) and leaf.shape == mask.shape
            else leaf
            for leaf in leaves
        ]
        with torch.no_grad():
            output = run(program, Inputs(*unflatten(program.in_tree, iter(inputs))), any_batch=True)
        tensors = []
        for name, value in named_outputs(program, output).items():
            if isinstance(value, torch.Tensor):
                for axis in output_axes(program, name, {"input_ids": 1}) if is_fixed else ():
                    value = value.index_select(axis, real.nonzero().flatten().to(value.device))
                tensors.append(value)
        return tensors

    padded = results(lambda text: text)
    try:
        if is_fixed:
            other = results(lambda text: text.where(real, text[real][-1]))
        else:
            other = results(lambda text: text[real])
        is_harmless = all(map(_starts_with, padded, other))
    except Error:
        is_harmless = False  # The program doesn't take a text so short.
    if not is_harmless and is_fixed:
        raise InputError(
            f"the program takes {mask.shape[1]} tokens and no mask, so it would read the padding "
            "of a shorter text as text",
            "Export the model with its attention_mask or with a dynamic length. If it was trained "
            "on padded texts, give the padded input_ids yourself.",
        )
    if not is_harmless:
        raise InputError(
            "the texts differ in length, and the program takes no mask, so padding would change "
            "the shorter ones' results",
            "Give one text at a time, or export the model with its attention_mask.",
        )


def _finds_its_padding(program: Program) -> bool:
    """Whether it compares the ids with a number, as in `input_ids != pad_id`."""
    users = program.flow.users[program.user_inputs["input_ids"].name]
    return any(step.node.op in ("eq", "ne", "gt") for step in users)


def _starts_with(whole: torch.Tensor, part: torch.Tensor) -> bool:
    start = whole[tuple(slice(size) for size in part.shape)]
    return start.shape == part.shape and measure(part, start, Tolerance()).ok
