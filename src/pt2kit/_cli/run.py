"""pt2 run"""

import sys

import click
from msgspec import structs

from pt2kit._cli import view
from pt2kit._cli.shared import objectives, options
from pt2kit._cli.shared.console import note, show
from pt2kit._cli.shared.inputs import Fed, Feeding, feeding
from pt2kit._cli.shared.process import import_torch
from pt2kit._ir.program import Program
from pt2kit._report.results.report import Report
from pt2kit._report.results.runs import Profile, RunReport

_SMALL = 32  # An output with at most this many elements is given in full.


@options.verb("run")
@click.argument("file", type=options.PATH)
@click.option("--profile", is_flag=True, help="Give time and memory per module and per operator.")
@click.option(
    "--timeline",
    type=options.PATH,
    help="Profile, and save a timeline that Perfetto opens.",
)
@click.option(
    "--find-nan",
    is_flag=True,
    help="Name the node where a NaN or infinity was born. Exits 1 if there is one.",
)
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    help="How many of the likeliest answers to give.  [default: 5]",
)
@objectives.grad
@options.any_batch
@feeding
@options.output("Save the outputs as safetensors.")
@view.html
@options.device
@options.opening
def command(
    file: str,
    profile: bool,
    timeline: str | None,
    find_nan: bool,
    top: int | None,
    grad: str | None,
    any_batch: bool,
    feeding: Feeding,
    out: str | None,
    html: str | None,
    device: str | None,
    opening: options.Opening,
    as_json: bool,
) -> None:
    """Run a program and summarise its outputs."""
    if sum((profile or bool(timeline), find_nan, any_batch)) > 1:
        raise click.UsageError("--profile, --find-nan and --any-batch can't go together.")
    if grad and not find_nan:
        raise click.UsageError("--grad goes with --find-nan. For gradients, use `pt2 capture`.")
    if html and not (profile or timeline):
        raise click.UsageError("--html goes with --profile. For the graph alone, use `pt2 view`.")
    program = opening.load(file)
    import_torch()

    import torch

    grad_of = objectives.objective(program, grad)
    fed = feeding.feed(program)
    with torch.no_grad():
        report: Report = _outputs(program, fed, device, any_batch, out, top)
        if profile or timeline:
            report = _profile(program, fed, device, timeline)
            view.save_page(html, program, report)
    if find_nan:
        from pt2kit._api.diagnostics import find_nan as search

        grad_of = objectives.on_inputs(grad_of, fed)
        report = search(program, fed.args, fed.kwargs, grad_of=grad_of, device=device)
    show(report, as_json)
    sys.exit(0 if getattr(report, "ok", True) else 1)


def _outputs(
    program: Program,
    fed: Fed,
    device: str | None,
    any_batch: bool,
    out: str | None,
    top: int | None,
) -> RunReport:
    import torch

    from pt2kit._api.run import run
    from pt2kit._data.tensor_files import write_tensors
    from pt2kit._interpret.answers import answers
    from pt2kit._runtime.executor.runner import named_outputs
    from pt2kit._runtime.probes.summaries import summarize

    outputs = named_outputs(
        program, run(program, fed.args, fed.kwargs, any_batch=any_batch, device=device)
    )
    if out:
        write_tensors(out, {k: v for k, v in outputs.items() if not isinstance(v, str | None)})
        note(f"saved the outputs to {out}")
    scores = dict(outputs)
    if {"past_keys_0", "input_ids"} <= fed.columns.keys() and "logits" in outputs:
        # A decoder with a cache scores only its last position, which is all that an answer reads.
        scores["logits"] = outputs["logits"].expand(*fed.columns["input_ids"].shape, -1)
    found = answers(program, fed.columns, scores, top or 5)
    if top and not found:
        note("--top has no answers to rank; `pt2 pack --processor` stores a model's labels")
    plain = {
        k: v for k, v in outputs.items() if type(v) is torch.Tensor and v.layout == torch.strided
    }
    return RunReport(
        inputs=fed.source,
        outputs=tuple(summarize(*item) for item in outputs.items()),
        values={
            name: tensor.tolist()
            for name, tensor in plain.items()
            if tensor.numel() <= _SMALL
            and not (tensor.is_complex() or tensor.is_quantized or tensor.is_meta)
        },
        answers=found,
    )


def _profile(program: Program, fed: Fed, device: str | None, timeline: str | None) -> Profile:
    from pt2kit._api.diagnostics import profile
    from pt2kit._cli.shared.process import keep_freed_memory

    keep_freed_memory()
    report = profile(program, fed.args, fed.kwargs, timeline=timeline, device=device)
    if timeline:
        note(f"saved the timeline to {timeline}; open it in Perfetto")
    return structs.replace(report, inputs=fed.source)
