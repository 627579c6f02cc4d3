"""pt2 pack"""

from pathlib import Path
from typing import Any

import click

import pt2kit
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, show


@options.verb("pack")
@click.argument("files", nargs=-1, required=True, metavar="[NAME=]FILE...")
@options.output("The archive to write. It may be one of the inputs.")
@options.program_option
@click.option("--strip", is_flag=True, help="Remove source text, absolute paths and sample values.")
@click.option("--no-weights", is_flag=True, help="Leave out the weights' data, for a bug report.")
@click.option("--drop-unused", is_flag=True, help="Leave out the weights that no node reads.")
@click.option("--device", metavar="DEVICE", help="Retarget the programs, to cpu or cuda:0 say.")
@click.option("--plain-outputs", is_flag=True, help="Return dicts and tuples, not other classes.")
@click.option(
    "--save-weights",
    type=options.PATH,
    help="Write the weights as safetensors.",
)
@click.option("--load-weights", type=options.PATH, help="Swap in a safetensors checkpoint.")
@click.option("--processor", metavar="hf:ID", help="Store that model's labels and processor.")
@options.ignored_import
def command(
    files: tuple[str, ...],
    out: str | None,
    program: str | None,
    no_weights: bool,
    save_weights: str | None,
    as_json: bool,
    **choices: Any,
) -> None:
    """Write programs into one archive, with each weight stored once.

    \b
    Examples:
      pt2 pack prefill=a.pt2 decode=b.pt2 -o both.pt2
      pt2 pack both.pt2 --program decode -o decode.pt2
      pt2 pack old.pt2 --strip -o new.pt2
    """
    if not out and not save_weights:
        raise click.UsageError("Give -o OUT, or --save-weights FILE.")
    sources = [_labelled(text) for text in files]
    result = pt2kit.pack(
        sources, out, name=program, weights=not no_weights, save_weights=save_weights, **choices
    )
    if save_weights:
        note(f"saved the weights to {save_weights}")
    show(result, as_json)


def _labelled(text: str) -> str | tuple[str, str]:
    label, equals, path = text.partition("=")
    return (label, path) if label and equals and not Path(text).exists() else text
