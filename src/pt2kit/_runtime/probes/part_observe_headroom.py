"""Keeps a dropped trace's memory in the process, for the next capture to use.

glibc hands the top of its heap back to the system as soon as that is free. The next capture would
then pay a page fault for every page that it fills, which can take longer than the run itself. The
heap can't shrink past a block that is in use, so it is enough to hold the highest one. All that
lies below it stays free for any use.
"""

from collections.abc import Iterable

import torch

from pt2kit._torch.modes import is_plain_tensor

# glibc maps a larger block apart from its heap, so holding one would keep nothing else.
_LARGEST_HEAP_BLOCK = 32 << 20
_LEAST_KEPT, _MOST_KEPT = 1 << 20, 512 << 20


def highest_block(captured: Iterable[object]) -> torch.UntypedStorage | None:
    """The storage to hold, unless there is too little memory to matter or too much to keep."""
    storages = [value.untyped_storage() for value in captured if is_plain_tensor(value)]
    blocks = {own.data_ptr(): own for own in storages if own.nbytes() < _LARGEST_HEAP_BLOCK}
    total = sum(block.nbytes() for block in blocks.values())
    return blocks[max(blocks)] if _LEAST_KEPT <= total <= _MOST_KEPT else None
