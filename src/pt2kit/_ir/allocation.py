"""Making and freeing many objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def paused_collection() -> Iterator[None]:
    """Graphs, plans and modules are many objects and no garbage, and one full collection after
    `import torch` takes longer than building them.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def release_freed_memory() -> None:
    """glibc keeps large holes between small blocks, and a loop over weights leaves one a turn."""
    import ctypes

    with suppress(AttributeError, OSError, TypeError):  # Other allocators have no such function.
        ctypes.CDLL(None).malloc_trim(0)
