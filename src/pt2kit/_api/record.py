"""Activations over a whole dataset."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from pt2kit._api.load import load
from pt2kit._dataset.batches import Progress, open_feed
from pt2kit._dataset.job import Job
from pt2kit._dataset.ranks import own_rank
from pt2kit._dataset.rows import Batching
from pt2kit._dataset.settings import Settings
from pt2kit._dataset.store import Store, open_store
from pt2kit._inputs.fitting import Note
from pt2kit._ir.program import Program
from pt2kit._ir.selection import Selectors, as_tuple
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.tensors import short_name


def record(
    program: Program,
    batches: Any,
    out: str | os.PathLike[str],
    *,
    select: Selectors = "**",
    skip: Selectors = (),
    grad_of: Callable[[Any, Any], torch.Tensor] | None = None,
    through_no_grad: bool = False,
    pool: str | Callable[[Any, Any, Any], torch.Tensor] | None = None,
    mask: str | None = None,
    token_axes: int | Iterable[int] = (),
    dtype: torch.dtype | str | None = None,
    stats: bool = False,
    keep: str | int | Iterable[str | int] = (),
    batch_size: int | None = None,
    shard_size: int | None = None,
    skip_bad: bool = False,
    seed: int = 0,
    device: DeviceLike = None,
    progress: Progress | None = None,
) -> Store:
    """Capture the selection for every sample into the folder `out`, or resume doing so.

    `batches` is an iterable, a dataset or a path. Its items are samples or batches, each a tensor,
    a tuple or a dict. `keep` names the columns to store too; a tuple's go by their position.

    `grad_of(output, batch)` returns one loss for each row. `pool` is "mean", "max", "first" or
    "last" over the tokens, the same with axes ("mean:2,3"), or `pool(activation, gradient, batch)`.
    Padding is read from the column `mask` ("attention_mask" if there is one; "" for none), along
    `token_axes` where the file can't tell them. `stats` keeps statistics in place of tensors.

    `shard_size` is in rows. `progress(done, total)` counts the samples of this call. Under torchrun
    every rank must make the call, and the store is complete once the last has returned.
    """
    names = [keep] if isinstance(keep, str | int) else keep
    settings = Settings(
        select=as_tuple(select),
        skip=as_tuple(skip),
        grad_of=grad_of,
        through_no_grad=through_no_grad,
        pool=pool,
        mask=mask,
        token_axes=(token_axes,) if isinstance(token_axes, int) else tuple(token_axes),
        dtype=None if dtype is None else short_name(dtype),
        stats=stats,
        keep=tuple(map(str, names)),
        batch_size=batch_size,
        shard_size=shard_size,
        skip_bad=skip_bad,
        seed=seed,
        device=device,
    )
    job = open_job(load(program), batches, Path(out), settings)
    if warning := job.disk_warning():
        warnings.warn(warning, stacklevel=2)
    rank = own_rank()
    job.run(progress or (lambda *_: None), rank.index, rank.count)
    return open_store(out, partial=True)


def open_job(
    program: Program,
    source: Any,
    out: Path,
    settings: Settings,
    note: Note = lambda _: None,
    prepare: Callable[[Any], Any] | None = None,
) -> Job:
    batching = Batching(program)
    feed = open_feed(batching, source, note, prepare)
    settings = structs.replace(settings, device=own_rank().device(settings.device))
    return Job(batching, feed, out, settings)
