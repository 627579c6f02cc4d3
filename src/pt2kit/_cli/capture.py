"""pt2 capture"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from pt2kit._cli import dataset, view
from pt2kit._cli.shared import objectives, options
from pt2kit._cli.shared.console import note, show
from pt2kit._cli.shared.inputs import Feeding, Reading, feeding, reading
from pt2kit._cli.shared.process import import_torch

if TYPE_CHECKING:
    from pt2kit._cli.shared.inputs import Fed, Feeding
    from pt2kit._ir.program import Program


hide_input = click.option(
    "--hide-input", is_flag=True, help="Keep the text and the image out of the --html page."
)


def shown_inputs(
    program: Program, feeding: Feeding, fed: Fed, objective: str | None, *, hides: bool
) -> dict[str, object]:
    """As the options of `pt2kit.view`."""
    from pt2kit._interpret.answers import Words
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


@options.verb("capture")
@click.argument("file", type=options.PATH)
@options.selecting("**")
@objectives.grad
@click.option("--through-no-grad", is_flag=True, help="Let gradients pass no_grad blocks.")
@click.option("--no-output", is_flag=True, help="Run only the nodes that the selection needs.")
@click.option(
    "--patch",
    "patches",
    multiple=True,
    metavar="SELECTOR=zero|FILE|FUNC",
    help="Replace values by zeros, by script.py:func of them, or by the tensors of a capture "
    "file; SELECTOR=FILE takes only some of those. Repeatable.",
)
@options.any_batch
@feeding
@reading("Record every sample to the folder -o, or resume")
@dataset.recording
@options.output("A safetensors file, with gradients under grad/ADDRESS. With --dataset, a folder.")
@view.html
@hide_input
@options.device
@options.opening
def command(
    file: str,
    select: tuple[str, ...],
    skip: tuple[str, ...],
    grad: str | None,
    through_no_grad: bool,
    no_output: bool,
    patches: tuple[str, ...],
    any_batch: bool,
    feeding: Feeding,
    reading: Reading,
    recording: dataset.Recording,
    out: str | None,
    html: str | None,
    hide_input: bool,
    device: str | None,
    opening: options.Opening,
    as_json: bool,
) -> None:
    """Get any module's activations and gradients.

    \b
    Example:
      pt2 capture model.pt2 --select 'encoder.layer.*' --grad 'logits[:,argmax]'
    """
    from pt2kit._ir.select import selection

    for_one_run = {"--input": feeding.inputs, "--dim": feeding.dims, "--patch": patches}
    if recording.is_wanted(
        reading,
        for_one_run
        | {
            "--html": html,
            "--text": feeding.texts,
            "--image": feeding.images,
            "--audio": feeding.sounds,
        },
    ):
        dataset.record_dataset(
            file,
            out,
            opening,
            reading,
            recording,
            as_json,
            select=select,
            skip=skip,
            grad_of=grad,
            through_no_grad=through_no_grad,
            seed=feeding.seed,
            device=device,
            processor=feeding.processor,
        )
        return
    program = opening.load(file)
    targets = selection.select(program, select, skip)
    import_torch()

    import torch

    from pt2kit._api.capture import capture, save_trace
    from pt2kit._cli.shared.patches import replacements
    from pt2kit._runtime.probes.summaries import capture_report

    grad_of = objectives.objective(program, grad)
    fed = feeding.feed(program)
    with torch.no_grad():
        trace = capture(
            program,
            fed.args,
            fed.kwargs,
            select=select,
            skip=skip,
            grad_of=objectives.on_inputs(grad_of, fed),
            replace=replacements(program, patches),
            any_batch=any_batch,
            output=not no_output,
            through_no_grad=through_no_grad,
            device=device,
        )
    if out:
        note(f"saved {save_trace(trace, out)} tensors to {out}")
    if html:
        shown = shown_inputs(program, feeding, fed, grad, hides=hide_input)
        view.save_page(html, program, trace, **shown)
    show(capture_report(trace, targets, fed.source, grad), as_json)
