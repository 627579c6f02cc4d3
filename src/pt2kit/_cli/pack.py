"""pt2 pack"""

import os
import re
from pathlib import Path

import click

from pt2kit._archive.packing import Packing
from pt2kit._archive.reader import DEFAULT_NAME, Archive
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, show
from pt2kit._errors import InputError, listing
from pt2kit._ir.program import Program
from pt2kit._report.results.edits import Packed
from pt2kit._runtime.bridge.save import prepared, write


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
    strip: bool,
    no_weights: bool,
    drop_unused: bool,
    device: str | None,
    plain_outputs: bool,
    save_weights: str | None,
    load_weights: str | None,
    processor: str | None,
    as_json: bool,
) -> None:
    """Write programs into one archive, with each weight stored once.

    \b
    Examples:
      pt2 pack prefill=a.pt2 decode=b.pt2 -o both.pt2
      pt2 pack both.pt2 --program decode -o decode.pt2
      pt2 pack old.pt2 --strip -o new.pt2
    """
    from pt2kit._api import weights

    if not out and not save_weights:
        raise click.UsageError("Give -o OUT, or --save-weights FILE.")
    programs, paths = _gather(files, program)
    before = sum(map(os.path.getsize, paths))
    if save_weights:
        if len(programs) > 1:
            raise InputError("--save-weights takes one program", "Choose it with --program.")
        weights.save_weights(next(iter(programs.values())), save_weights)
        note(f"saved the weights to {save_weights}")
    if not out:
        show(
            Packed(
                str(save_weights), tuple(programs), before, os.path.getsize(str(save_weights)), {}
            ),
            as_json,
        )
        return
    if load_weights:
        programs = weights.with_weights(programs, load_weights)
    if processor:
        from pt2kit._archive.description import with_description
        from pt2kit._data.processors.describe import describe

        description = describe(processor)
        programs = {name: with_description(p, description) for name, p in programs.items()}
    storages = {weight.storage for p in programs.values() for weight in p.weights.values()}
    ready = {
        name: prepared(
            p,
            strip=strip,
            weights=not no_weights,
            device=device,
            plain_outputs=plain_outputs,
            drop_unused=drop_unused,
        )
        for name, p in programs.items()
    }
    packing = write(ready, out)
    after = os.path.getsize(out)
    dropped = 0
    if drop_unused and not no_weights:
        left = {weight.storage for p in ready.values() for weight in p.weights.values()}
        dropped, storages = sum(storage.nbytes for storage in storages - left), storages & left
    savings = _savings(packing, sum(storage.nbytes for storage in storages), no_weights)
    savings["weights that no node reads"] = dropped
    rest = "graphs, samples and padding"
    if strip:
        rest = f"source text, {rest}"
    if program:
        rest = f"other programs, {rest}"
    savings[rest] = before - after - sum(savings.values())
    show(
        Packed(out, tuple(programs), before, after, {why: n for why, n in savings.items() if n}),
        as_json,
    )


def _gather(files: tuple[str, ...], wanted: str | None) -> tuple[dict[str, Program], set[str]]:
    """A lone program is called `model`, as torch.export.load needs. Several go by their files."""
    programs: dict[str, Program] = {}
    archives: dict[str, Archive] = {}
    for text in files:
        label, equals, path = text.partition("=")
        if not equals or Path(text).exists():
            label, path = "", text
        archive = archives.get(path) or archives.setdefault(path, Archive(path))
        is_picked = wanted is not None and (len(files) == 1 or len(archive.names) > 1)
        if is_picked:
            names = [archive.pick(wanted)]
        elif label or len(archive.names) < 2:
            names = [archive.pick(None)]
        else:
            names = archive.names
        if archive.compiled:
            note(f"left out the compiled library in {path}, which would no longer match")
        for name in names:
            if label:
                own = label
            elif len(names) == 1 and len(files) == 1:
                own = DEFAULT_NAME
            elif len(names) == 1 and name == DEFAULT_NAME:
                own = re.sub(r"\W", "_", Path(path).stem)
            else:
                own = name
            if own in programs:
                raise InputError(
                    f"two programs would be named {own!r}",
                    f"Name them, as in NAME={path}. There are {listing(programs)}.",
                )
            programs[own] = archive.program(name)
    return programs, set(archives)


def _savings(packing: Packing, held: int, no_weights: bool) -> dict[str, int]:
    removed = held - sum(blob.nbytes for blob in packing.blobs.values())
    if no_weights:
        return {"weights left out": removed}
    return {
        "weights that several programs have, stored once": max(0, removed - packing.unused_bytes),
        "bytes of storages that no weight reads": packing.unused_bytes,
    }
