"""What the user is told while loading, and what they are spared."""

import contextlib
import io
import logging
import threading
import warnings
from collections.abc import Iterator

# The settings that `quiet` changes belong to the whole process.
_QUIET = threading.RLock()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keep torch's logs, warnings and printed graphs off the terminal.

    One thread at a time is let in, which is also what torch's tracing needs.
    """
    sink = io.StringIO()
    with (
        _QUIET,
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(sink),
        contextlib.redirect_stderr(sink),
    ):
        level = logging.root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(level)


def note(notes: list[str], text: str) -> None:
    if text not in notes:
        notes.append(text)


def summary(error: BaseException) -> str:
    """An exception in one line."""
    first = str(error).strip().partition("\n")[0][:300].rstrip(".")
    return f"{type(error).__name__}: {first}" if first else type(error).__name__
