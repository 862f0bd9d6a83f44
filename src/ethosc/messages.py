"""Helpers for messages to the user, and for silencing libraries in one thread.

Standard output, logging and warnings belong to the whole process. While any thread is silenced,
hooks on all three check which thread is writing, and leave the other threads' output alone.
"""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

Notes: TypeAlias = list[str]
"""Collects what one compile or validation has to tell the user. It becomes the report's notes."""

_HUSHED = ContextVar("hushed", default=False)
_TO_STDERR = ContextVar("to_stderr", default=False)
_TRACING = threading.RLock()


class _Stream:
    """Wraps a standard stream. A library may keep a reference, so it must work after unhooking."""

    def __init__(self, stream: Any, *, is_stdout: bool) -> None:
        self._stream, self._is_stdout = stream, is_stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if _HUSHED.get():
            return len(text)
        if self._is_stdout and _TO_STDERR.get():
            with _setting(_TO_STDERR, False):
                return sys.stderr.write(text)
        return self._stream.write(text)


class _WhenHushed(type):
    def __subclasscheck__(cls, _: type) -> bool:
        return _HUSHED.get()


class _HushedWarning(Warning, metaclass=_WhenHushed):
    """As a filter's category, it matches every warning of a hushed thread, and no other."""


class _Hooks:
    """Installs the hooks when the first thread enters, and removes them when the last leaves."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                for hook in _own_stream("stdout"), _own_stream("stderr"), _own_logs():
                    self._undo.enter_context(hook)
                self._undo.callback(_remove_filter)
            self._users += 1
            warnings.filterwarnings("ignore", category=_HushedWarning)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_HOOKS = _Hooks()


@contextlib.contextmanager
def _own_stream(name: str) -> Iterator[None]:
    original = getattr(sys, name)
    stream = _Stream(original, is_stdout=name == "stdout")
    if original is not None:
        setattr(sys, name, stream)
    yield
    # Another thread may have redirected it since.
    if getattr(sys, name) is stream:
        setattr(sys, name, original)


@contextlib.contextmanager
def _own_logs() -> Iterator[None]:
    original = logging.getLogRecordFactory()

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = original(*args, **kwargs)
        if _HUSHED.get():
            record.levelno = logging.NOTSET - 1  # below the level of any handler
        return record

    logging.setLogRecordFactory(make_record)
    yield
    if logging.getLogRecordFactory() is make_record:
        logging.setLogRecordFactory(original)


def _remove_filter() -> None:
    filters: Any = warnings.filters
    with contextlib.suppress(ValueError):
        filters.remove(("ignore", None, _HushedWarning, None, 0))


@contextlib.contextmanager
def _setting(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Discards this thread's printed output, log records and warnings."""
    with _HOOKS, _setting(_HUSHED, True):
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Like `hushed`, but also takes a lock, because torch's tracing is not thread-safe."""
    with _TRACING, hushed():
        yield


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Redirects this thread's standard output to standard error."""
    with _HOOKS, _setting(_TO_STDERR, True):
        yield


def note(notes: Notes, text: str) -> None:
    if text not in notes:
        notes.append(text)


def summary(error: BaseException) -> str:
    """An exception in one line."""
    first = str(error).strip().partition("\n")[0][:300].rstrip(".")
    return f"{type(error).__name__}: {first}" if first else type(error).__name__


def short_name(name: str) -> str:
    """Keras names a tensor after every operation that was fused into it. The first will do."""
    return name.partition(";")[0] or name
