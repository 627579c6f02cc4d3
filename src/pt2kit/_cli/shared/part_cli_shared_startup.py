"""A setting of the garbage collector, which the command may make and the library may not."""

import atexit
import gc
import importlib
import sys

from pt2kit._ir.allocation import paused_collection


def import_torch() -> None:
    """Import it with the collector paused, and leave what it made out of every later collection.

    Searching those objects for cycles, on the way in and at exit, takes a third of a short run.
    """
    if "torch" not in sys.modules:
        with paused_collection():
            importlib.import_module("torch")
            gc.freeze()
        atexit.register(gc.freeze)
