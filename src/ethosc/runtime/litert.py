"""LiteRT's reference kernels, in one child process that all models share."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ethosc.errors import InputError

TIME_LIMIT_SECONDS = 120


class LiteRtError(InputError):
    """LiteRT refused a model, crashed on it, or did not finish."""


class _Worker:
    """Started when needed, and again after a crash."""

    def __init__(self) -> None:
        self.keys, self.finished = itertools.count(), list[int]()
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def call(self, *request: object) -> Any:
        with self._lock:
            # -P: this package's own modules must not shadow the standard library's.
            child = self._child = self._child or subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("litert_worker.py"))],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
            )  # fmt: skip
            assert child.stdin and child.stdout
            watchdog = threading.Timer(TIME_LIMIT_SECONDS, child.kill)
            watchdog.start()
            try:
                finished = [self.finished.pop() for _ in range(len(self.finished))]
                pickle.dump((finished, *request), child.stdin)
                child.stdin.flush()
                reply = pickle.load(child.stdout)
            except BaseException as error:
                # After an interrupt too, since its reply would be taken for the next request's.
                self._stop()
                if not isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                    raise
                late = watchdog.finished.wait(0.05)
                reply = f"it took over {TIME_LIMIT_SECONDS} seconds" if late else "it crashed"
            finally:
                watchdog.cancel()
        if isinstance(reply, str):
            raise LiteRtError(f"LiteRT cannot run it: {' '.join(reply.split())[:400]}")
        return reply

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()


@functools.cache
def _worker(process: int) -> _Worker:
    """A forked process gets one of its own."""
    return _Worker()


class Interpreter:
    """One model, whose state carries over from call to call."""

    def __init__(self, model: bytes, *, keeps_all: bool = False) -> None:
        """If it `keeps_all`, any tensor can be asked for, and not only outputs and variables."""
        self._worker = _worker(os.getpid())
        self._key = next(self._worker.keys)
        self._worker.call("load", self._key, model, keeps_all)
        weakref.finalize(self, self._worker.finished.append, self._key)

    def run(self, given: Mapping[int, np.ndarray], wanted: Sequence[int]) -> list[np.ndarray]:
        """Tensors go by their indices."""
        results = self._worker.call("run", self._key, dict(given), list(wanted))
        return list(map(np.asarray, results))
