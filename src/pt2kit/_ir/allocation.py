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


_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the system, to be faulted in again next run."""
    import ctypes
    import platform

    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_MMAP_MAX, 0)
