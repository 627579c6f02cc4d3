"""pt2 generate"""

import json
from typing import Any

import click

from pt2kit._cli import view
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, show
from pt2kit._ir.allocation import keep_freed_memory
from pt2kit._judge.backends.catalog import is_delivered
from pt2kit._report.text.terminal import safe


def _settings(_: click.Context, __: object, texts: tuple[str, ...]) -> dict[str, object]:
    pairs = (text.partition("=") for text in texts)
    try:
        return {name: json.loads(value) for name, _, value in pairs}
    except ValueError:
        raise click.BadParameter("write NAME=JSON, as in length_penalty=2.0") from None


@options.verb("generate")
@click.argument("file", type=options.PATH)
@click.option("--text", help="The prompt.")
@click.option("--audio", type=options.PATH, help="A WAV file to write down.")
@click.option("--chat", is_flag=True, help="Put the text in the model's chat template.")
@click.option("--truncate", is_flag=True, help="Cut a text that is too long for the encoder.")
@click.option("--max-new-tokens", type=int, metavar="N", help="The most tokens to add.")
@click.option("--min-new-tokens", type=int, metavar="N", help="The fewest.")
@click.option("--num-beams", type=int, metavar="N", help="Above 1, search with N beams.")
@click.option("--repetition-penalty", type=float, help="Above 1, repeats become less likely.")
@click.option("--no-repeat-ngram-size", type=int, metavar="N", help="Let no N tokens come twice.")
@click.option("--temperature", type=float, help="Above 0, tokens are sampled. At 0 they aren't.")
@click.option("--top-k", type=int, metavar="N", help="Sample among the N likeliest tokens.")
@click.option("--top-p", type=float, help="Sample within this much probability.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=JSON",
    callback=_settings,
    help="Another generation setting, by its name in transformers. null turns it off. Repeatable.",
)
@click.option(
    "--seed", type=click.IntRange(0, 2**63 - 1), default=0, metavar="N", help="For sampling."
)
@click.option(
    "--select", multiple=True, metavar="SELECTOR", help="Capture it at every step. Repeatable."
)
@click.option(
    "--patch",
    "patches",
    multiple=True,
    metavar="SELECTOR=zero|FUNC",
    help="Replace a value at every step: by zeros, or by script.py:func of it. Repeatable.",
)
@options.output("Save what --select captured as safetensors, named STEP/ADDRESS.")
@view.html
@click.option("--processor", metavar="hf:ID", help="Use that model's tokenizer and settings.")
@options.device
@options.opening
def command(
    file: str,
    text: str | None,
    select: tuple[str, ...],
    patches: tuple[str, ...],
    out: str | None,
    html: str | None,
    opening: options.Opening,
    as_json: bool,
    **choices: Any,
) -> None:
    """Stream text from a language model.

    FILE is an archive, or an .onnx, .pte or .xml. An option that you leave out follows the
    model's own generation config.

    \b
    Example:
      pt2 generate gpt2.pt2 --text "Once upon a time" --max-new-tokens 20
    """
    if bool(select) != bool(out or html):
        raise click.UsageError("--select and -o go together, or --select and --html.")
    programs = opening.load_to_run(file)

    from pt2kit._api.generate import decoder_and_encoder, generate

    replace = {}
    if patches:
        from pt2kit._cli.capture import replacements
        from pt2kit._runtime.calls import refuse_for_artefacts

        refuse_for_artefacts(patch=is_delivered(file))
        replace = replacements(decoder_and_encoder(programs)[0], patches)
    keep_freed_memory()
    report = generate(
        programs,
        text,
        select=select,
        replace=replace,
        on_text=None if as_json else _stream,
        **choices,
    )
    if as_json or report.text is None:
        show(report, as_json)
    else:
        click.echo()
    if report.ended_by == "max_new_tokens" and choices["max_new_tokens"]:
        note(f"stopped at the length limit, --max-new-tokens {choices['max_new_tokens']}")
    view.save_steps(html, decoder_and_encoder(programs)[0], report, choices["processor"])
    if out:
        from pt2kit._data.tensor_files import write_tensors

        steps = [trace.activations for trace in report.traces]
        named = {f"{n}/{name}": own[name] for n, own in enumerate(steps) for name in own}
        write_tensors(out, named)
        note(f"saved {len(named)} tensors of {len(steps)} steps to {out}")


def _stream(piece: str) -> None:
    click.echo("\n".join(map(safe, piece.split("\n"))), nl=False)
