"""How a command ends: every failure and signal becomes a message and an exit status."""

import contextlib
import errno
import logging
import signal
import threading
import traceback
import warnings
from collections.abc import Iterator

import typer

from ethosc.cli.terminal import show_error
from ethosc.errors import CompileError, Error, InputError, is_out_of_memory

BUG_STATUS = 70  # EX_SOFTWARE of sysexits.h
CLOSED_PIPE_STATUS = 141  # What a shell reports for SIGPIPE
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def guarded(*, debug: bool) -> Iterator[None]:
    received: list[int] = []
    try:
        with _unwinding_on_signals(received), contextlib.nullcontext() if debug else _hushed():
            yield
    except BrokenPipeError:
        raise typer.Exit(CLOSED_PIPE_STATUS) from None
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            show_error(traceback.format_exc().rstrip(), label=None)
        # Some libraries turn an interrupt into another exception, so check for a signal too.
        if received or isinstance(error, KeyboardInterrupt):
            raise typer.Exit(128 + (received[0] if received else signal.SIGINT)) from None
        message, status = _explain(error, debug)
        show_error(message)
        raise typer.Exit(status) from None


def _explain(error: Exception, debug: bool) -> tuple[str, int]:
    if isinstance(error, Error):
        return str(error), error.exit_status
    if is_out_of_memory(error):
        return "this computer ran out of memory", CompileError.exit_status
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        file = error.filename or "a temporary file or standard output"
        return f"cannot write {file}: {error.strerror}", InputError.exit_status
    first_line = str(error).strip().partition("\n")[0]
    request = "Please report it" if debug else "Rerun with --debug, and report it"
    return (
        f"{type(error).__name__}: {first_line}\n"
        f"This is a bug in ethosc. {request} with the traceback."
    ), BUG_STATUS


@contextlib.contextmanager
def _unwinding_on_signals(received: list[int]) -> Iterator[None]:
    """Treats SIGTERM and SIGHUP like Ctrl-C, which cleans up subprocesses and temporary files."""

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.Signals:
                stops = number.name in ("SIGINT", "SIGTERM", "SIGHUP")
                # A signal that the caller ignores, as nohup does, stays ignored.
                if stops and signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """torch, torchao and ExecuTorch log and warn about matters that the user cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        # Recording also catches the warnings that a library turns back on as it is imported.
        with warnings.catch_warnings(record=True, action="ignore"):
            yield
    finally:
        logging.disable(level)
