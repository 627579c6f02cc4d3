"""The progress of a recording that was started from Python."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pt2kit._data.datasets.batches import Progress
from pt2kit._interpret.record.part_dataset_ranks import own_rank

_SECONDS_BETWEEN = 0.2


@contextmanager
def sample_counter() -> Iterator[Progress]:
    """One line that rewrites itself, which needs no widget in a notebook. A log gets nothing."""
    is_watched = (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
    is_shown = is_watched and own_rank().index == 0
    line, drawn = "", 0.0

    def update(done: int, total: int | None) -> None:
        nonlocal line, drawn
        line = (
            f"\rRecorded {done:,} of {total:,} samples" if total else f"\rRecorded {done:,} samples"
        )
        if is_shown and time.monotonic() - drawn > _SECONDS_BETWEEN:
            drawn = time.monotonic()
            print(line, end="", file=sys.stderr, flush=True)

    try:
        yield update
    finally:
        if is_shown and line:
            print(line, file=sys.stderr)
