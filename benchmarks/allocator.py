"""The allocator setting that the `pt2` command makes, for every contestant alike."""

import ctypes
import platform

TRIM_THRESHOLD, MMAP_MAX = -1, -4


def keep_freed_memory():
    """Stop glibc from returning freed tensors to the system, to be faulted in again next run."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(TRIM_THRESHOLD, 2**31 - 1)
        mallopt(MMAP_MAX, 0)
