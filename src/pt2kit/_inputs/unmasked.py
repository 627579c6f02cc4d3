"""Padding for a program that takes no mask: harmless for some, and wrong for most."""

from typing import Any

import torch

from pt2kit._errors import Error, InputError
from pt2kit._ir.program import Program
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.run import run
from pt2kit._runtime.runner import named_outputs


def require_harmless_padding(program: Program, leaves: list[Any], mask: torch.Tensor) -> None:
    """Raises unless the shortest text gives the same results without its padding.

    It does in a causal language model, where no token sees those after it.
    """
    if any(
        port.name == "input_ids" and port.spec.shape[1:] == mask.shape[1:]
        for port in program.inputs
    ):
        return  # At a fixed length, a text is padded alike whatever the others are.
    row = int(mask.sum(1).argmin())
    real = mask[row].bool()

    def results(keep: torch.Tensor | slice) -> list[torch.Tensor]:
        """Of a batch in which every text is that one, so that its size suits the program."""
        inputs = [
            leaf[row, keep].expand(len(mask), -1).clone()
            if isinstance(leaf, torch.Tensor) and leaf.shape == mask.shape
            else leaf
            for leaf in leaves
        ]
        with torch.no_grad():
            output = run(program, *unflatten(program.in_tree, iter(inputs)), any_batch=True)
        return [v for v in named_outputs(program, output).values() if isinstance(v, torch.Tensor)]

    padded = results(slice(None))
    try:
        is_harmless = all(map(_starts_with, padded, results(real)))
    except Error:
        is_harmless = False  # The program doesn't take a text so short.
    if not is_harmless:
        raise InputError(
            "the texts differ in length, and the program takes no mask, so padding would change "
            "the shorter ones' results",
            "Give one text at a time, or export the model with its attention_mask.",
        )


def _starts_with(whole: torch.Tensor, part: torch.Tensor) -> bool:
    start = whole[tuple(slice(size) for size in part.shape)]
    if start.shape != part.shape or not part.is_floating_point():
        return torch.equal(start, part)
    tolerance = max(1e-4, 8 * torch.finfo(part.dtype).eps)
    scale = float(part.nan_to_num(0, 0, 0).abs().float().mean())
    return torch.allclose(start, part, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
