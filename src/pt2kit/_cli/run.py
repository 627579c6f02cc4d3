"""pt2 run"""

import click

from pt2kit._cli import options
from pt2kit._cli.console import note, show
from pt2kit._cli.feeding import Feeding, feeding


@options.verb("run")
@click.argument("file", type=options.PATH)
@feeding
@options.output("Save the outputs as safetensors.")
@options.device
@options.opening
def command(
    file: str,
    feeding: Feeding,
    out: str | None,
    device: str | None,
    opening: options.Opening,
    as_json: bool,
) -> None:
    """Run a program and summarise its outputs."""
    options.spare_input(out, file)
    program = opening.load(file)

    import torch

    from pt2kit._api.tensor_files import write_tensors
    from pt2kit._results.tensors import RunReport
    from pt2kit._runtime.runner import named_outputs, run
    from pt2kit._runtime.summaries import summarize

    fed = feeding.feed(program)
    with torch.no_grad():
        outputs = named_outputs(program, run(program, fed.args, fed.kwargs, device=device))
    if out:
        write_tensors(
            out, {k: v for k, v in outputs.items() if v is not None and type(v) is not str}
        )
        note(f"saved the outputs to {out}")
    show(RunReport(fed.source, tuple(summarize(*item) for item in outputs.items())), as_json)
