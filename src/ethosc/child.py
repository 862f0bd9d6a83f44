"""A Python script in a process of its own, for native code that can crash or hang."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

_STDERR_BYTES = 4000


class ChildEnded(Exception):
    def __init__(self, status: int, timed_out: bool, stderr: str) -> None:
        self.status, self.timed_out, self.stderr = status, timed_out, stderr


class Child:
    """A child process that starts on demand and restarts after it ends. Messages are pickled."""

    def __init__(self, script: Path) -> None:
        self._script = script
        self._process: subprocess.Popen[bytes] | None = None
        self._stderr: IO[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            # A pipe that nothing reads would fill up, and stop the child.
            self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  (closed in stop)
            # -P: the modules beside the script must not shadow the standard library's.
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(self._script)],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr,
            )  # fmt: skip
        return self._process

    def stop(self) -> str:
        """Kills the process, and returns the tail of its standard error."""
        process, stderr, self._process, self._stderr = self._process, self._stderr, None, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()
        if stderr is None:
            return ""
        with stderr:
            stderr.seek(max(stderr.seek(0, os.SEEK_END) - _STDERR_BYTES, 0))
            return stderr.read().decode(errors="replace").strip()

    def ask(self, message: object, seconds: float) -> Any:
        """Raises `ChildEnded` if no reply comes."""
        process = self.start()
        assert process.stdin and process.stdout
        watchdog = threading.Timer(seconds, process.kill)
        watchdog.start()
        try:
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status, stderr = process.wait(), self.stop()
            raise ChildEnded(status, watchdog.finished.wait(0.05), stderr) from None
        except BaseException:
            # After an interrupt, the pending reply would be mistaken for the next message's reply.
            self.stop()
            raise
        finally:
            watchdog.cancel()
