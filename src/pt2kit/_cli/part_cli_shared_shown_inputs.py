"""What a capture's page shows of the input."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from pt2kit._cli.shared.inputs import Fed
    from pt2kit._cli.shared.inputs import Feeding
    from pt2kit._ir.program import Program

hide_input = click.option(
    "--hide-input", is_flag=True, help="Keep the text and the image out of the --html page."
)


def shown_inputs(
    program: Program, feeding: Feeding, fed: Fed, objective: str | None, *, hides: bool
) -> dict[str, Any]:
    """As the options of `pt2kit.view`."""
    from pt2kit._interpret.part_explain_words import Words
    from pt2kit._runtime.masks import real_tokens

    facts = {"objective": objective or ""}
    if hides:
        return {"facts": facts}
    shown: dict[str, Any] = {"facts": facts | {"inputs": fed.source}}
    if feeding.texts and "input_ids" in fed.columns:
        words = Words(program, feeding.processor)
        ids = fed.columns["input_ids"][0]
        real = real_tokens(program, fed.columns, "input_ids")
        mask = [True] * len(ids) if real is None else real[0].tolist()
        pairs = zip(ids.tolist(), mask, strict=True)
        shown["tokens"] = [words.token(number) if is_real else None for number, is_real in pairs]
    images = (
        leaf for leaf in fed.leaves if getattr(leaf, "ndim", 0) == 4 and leaf.shape[1] in (1, 3)
    )
    if feeding.is_given and (batch := next(images, None)) is not None:
        shown["image"] = batch[0]
    return shown
