"""Process initialization, shared by the command line and the workers."""

import atexit
import gc
import sys


def configure_gc() -> None:
    """Raise the garbage collection thresholds, and skip the collection at exit.

    Importing torch, SciPy and Dagster allocates millions of long-lived objects, which the default
    thresholds would scan repeatedly.
    """
    gc.set_threshold(200_000, 5, 5)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # Training imports Triton, whose bindings print every uncollected object as a leak.
    if "triton" not in sys.modules:
        gc.freeze()
