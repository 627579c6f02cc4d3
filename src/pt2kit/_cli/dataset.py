"""pt2 capture --dataset"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click
from msgspec import Struct, structs

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, progress, show
from pt2kit._cli.shared.inputs import Reading
from pt2kit._errors import InputError

if TYPE_CHECKING:
    from pt2kit._notices import Progress

_LOG_SECONDS = 30


class Recording(Struct):
    batch_size: int | None = None
    keep: tuple[str, ...] = ()
    pool: str | None = None
    mask: str | None = None
    token_axis: tuple[int, ...] = ()
    dtype: str | None = None
    stats: bool = False
    skip_bad: bool = False
    shard_size: int | None = None
    per_sample: str | None = None
    no_recheck: bool = False
    ray: str | None = None
    workers: int | None = None

    def is_wanted(self, reading: Reading, rivals: dict[str, object]) -> bool:
        """Whether --dataset was given. `rivals` are the options that can't go with it."""
        if reading.dataset is not None:
            if given := [flag for flag, value in rivals.items() if value]:
                raise InputError(f"{given[0]} can't go with --dataset", "Give one or the other.")
            return True
        for field in self.__struct_fields__:
            if getattr(self, field) != getattr(Recording(), field):
                raise InputError(f"--{field.replace('_', '-')} needs --dataset")
        return False


def _count(flag: str, help: str) -> Any:
    return click.option(flag, type=click.IntRange(1), metavar="N", help=help)


recording = options.grouped(
    "recording",
    Recording,
    _count(
        "--batch-size",
        "Samples in a batch. It needs --dataset, as do the options down to --workers.  "
        "[default: the program's, or 16]",
    ),
    click.option("--keep", multiple=True, metavar="COLUMN", help="Store it too. Repeatable."),
    click.option(
        "--pool",
        metavar="HOW",
        help="mean, max, first or last over the tokens; the same with axes, as in mean:2,3; or "
        "script.py:func of (activation, gradient, batch).",
    ),
    click.option("--mask", metavar="COLUMN", help="Marks padding.  [default: the program's masks]"),
    click.option(
        "--token-axis",
        multiple=True,
        type=int,
        metavar="AXIS",
        help="The axis that has the tokens, where the file can't tell. Repeatable.",
    ),
    click.option("--dtype", metavar="DTYPE", help="Store floats as this, such as bfloat16."),
    click.option("--stats", is_flag=True, help="Keep only statistics and histograms."),
    click.option("--skip-bad", is_flag=True, help="List bad samples in the manifest, and go on."),
    _count("--shard-size", "Rows in a shard.  [default: 256, or fewer to fit 64 MB]"),
    click.option(
        "--per-sample",
        type=click.Choice(["full", "norm"]),
        is_flag=False,
        flag_value="full",
        help="Give weight: addresses one gradient for each row, or its norm.",
    ),
    click.option(
        "--no-recheck",
        is_flag=True,
        help="On resuming, take your functions to be unchanged if the first shard is.",
    ),
    click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster, or on a 'local' one."),
    _count("--workers", "Ray actors.  [default: one for each CPU, or GPU with --device cuda]"),
)


def record_dataset(
    file: str,
    out: str | None,
    opening: options.Opening,
    reading: Reading,
    recording: Recording,
    as_json: bool,
    **choices: Any,
) -> None:
    """`choices` are the keywords of `record` that a single capture has too."""
    if out is None:
        raise InputError("--dataset needs a folder to write to", "Add -o DIR.")

    from pt2kit._api.record import record
    from pt2kit._data.datasets.files import Dataset
    from pt2kit._interpret.record.settings import own_rank

    choices |= structs.asdict(recording)
    choices["token_axes"] = choices.pop("token_axis")
    choices["recheck"] = not choices.pop("no_recheck")
    # Ray's actors map a path for themselves, but have to be sent a copy of a loaded program.
    program = opening.load(file) if opening.program or opening.trust else file
    dataset = Dataset(str(reading.dataset), columns=reading.columns, truncate=reading.truncate)
    speaks = own_rank().index == 0
    with _progress_bar(speaks) as update:
        store = record(program, dataset, out, imports=opening.imports, progress=update, **choices)
    if speaks:
        show(store.report(), as_json)


@contextmanager
def _progress_bar(shown: bool) -> Iterator[Progress]:
    """A bar on a terminal, and in a log a line now and then."""
    if not shown:
        yield lambda *_: None
        return
    start = logged = time.monotonic()

    def update(done: int, total: int | None, stage: str) -> None:
        nonlocal logged
        now = time.monotonic()
        rate = done / max(now - start, 1e-6)
        draw(done, total, f"{rate:,.1f} samples/s")
        if now - logged > _LOG_SECONDS and not sys.stderr.isatty():
            logged = now
            left = f" of {total:,}, {(total - done) / rate / 60:,.1f} min left" if total else ""
            note(f"recorded {done:,} samples{left}, {rate:,.1f} a second")

    with progress("Recording") as draw:
        yield update
