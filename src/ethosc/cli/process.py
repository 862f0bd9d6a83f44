"""Keeps Python's own costs low. Importing torch makes a million objects that never become garbage,
which Python would scan for cycles many times, and free one by one when it exits."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Iterator

_ALLOCATIONS_PER_COLLECTION = 100_000


@contextlib.contextmanager
def quick_start_and_exit() -> Iterator[None]:
    """Enter this before importing any library, so that its exit handler is the last to run."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # NumPy's idle threads then sleep at once. Otherwise each spins for a while, in every process.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    has_succeeded = False

    @atexit.register
    def leave() -> None:
        # If torch traced a model, the user's code has run, and may have left files open.
        if has_succeeded and "torch._dynamo" not in sys.modules:
            os._exit(0)
        # torch.export loads Triton, whose bindings print a page of warnings if they are not freed.
        if "triton" not in sys.modules:
            gc.freeze()

    try:
        yield
    except SystemExit as end:
        has_succeeded = not end.code
        raise


def load_compiler() -> None:
    """Imports torch and the compiler with garbage collection off."""
    if "ethosc.api" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("ethosc.api")
        finally:
            gc.freeze()
            gc.enable()
