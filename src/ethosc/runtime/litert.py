"""LiteRT's reference kernels, in one child process that all models share."""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ethosc.child import Child, ChildEnded
from ethosc.errors import InputError

TIME_LIMIT_SECONDS = 120


class LiteRtError(InputError):
    """LiteRT refused a model, crashed on it, or did not finish."""

    has_crashed = False


class _Worker:
    def __init__(self) -> None:
        self.keys, self.finished = itertools.count(), list[int]()
        self._child = Child(Path(__file__).with_name("litert_worker.py"))
        self._lock = threading.Lock()
        atexit.register(self._child.stop)

    def call(self, *request: object) -> Any:
        with self._lock:
            finished = [self.finished.pop() for _ in range(len(self.finished))]
            try:
                reply = self._child.ask((finished, *request), TIME_LIMIT_SECONDS)
            except ChildEnded as end:
                late = f"it took over {TIME_LIMIT_SECONDS} seconds"
                error = LiteRtError(
                    f"LiteRT cannot run it: {late if end.timed_out else 'it crashed'}"
                )
                error.has_crashed = True
                raise error from None
        if isinstance(reply, str):
            raise LiteRtError(f"LiteRT cannot run it: {' '.join(reply.split())[:400]}")
        return reply


@functools.cache
def _worker(process: int) -> _Worker:
    """Cached by process ID, so that a forked process starts its own worker."""
    return _Worker()


class LiteRtModel:
    """One model, whose state carries over from call to call."""

    def __init__(self, model: bytes, *, keeps_all: bool = False) -> None:
        """With `keeps_all`, any tensor can be read after a run, not only outputs and variables."""
        self._worker = _worker(os.getpid())
        self._key = next(self._worker.keys)
        self._worker.call("load", self._key, model, keeps_all)
        weakref.finalize(self, self._worker.finished.append, self._key)

    def run(self, given: Mapping[int, np.ndarray], wanted: Sequence[int]) -> list[np.ndarray]:
        """Runs the model. `given` and `wanted` identify tensors by index."""
        held = self.held(given, wanted)
        if missing := [index for index in wanted if index not in held]:
            raise LiteRtError(f"LiteRT cannot run it: tensor {missing[0]} has no value")
        return [held[index] for index in wanted]

    def held(self, given: Mapping[int, np.ndarray], wanted: Sequence[int]) -> dict[int, np.ndarray]:
        """Like `run`, but omits the tensors that have no value, as can happen with a loop."""
        return self._worker.call("run", self._key, dict(given), list(wanted))
