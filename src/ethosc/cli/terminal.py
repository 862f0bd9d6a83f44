"""The standard streams: results go to standard output, and all else to standard error."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator

import typer

from ethosc.report.plain import plain


@contextlib.contextmanager
def private_stdout() -> Iterator[None]:
    """Reserves standard output for writes through `sys.stdout`, for the rest of the process.

    What native code, child processes and exit handlers print goes to standard error instead.
    """
    if sys.stdout is None or sys.stderr is None:
        yield
        return
    descriptor = sys.stdout.fileno()
    results = os.fdopen(
        os.dup(descriptor), "w", encoding=sys.stdout.encoding, errors="backslashreplace"
    )
    os.dup2(sys.stderr.fileno(), descriptor)
    try:
        with contextlib.redirect_stdout(results):
            yield
    finally:
        # Each write was flushed, so a closed pipe or a full disk has been dealt with already.
        with contextlib.suppress(OSError):
            results.close()


@contextlib.contextmanager
def working() -> Iterator[Callable[[str, int, int | None], None]]:
    """Shows a progress bar and yields its callback. The user's model prints to standard error."""
    with contextlib.redirect_stdout(sys.stderr):
        if sys.stderr.isatty():
            with _progress_bar() as update:
                yield update
        else:
            yield lambda *_: None


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    from rich import progress
    from rich.console import Console

    console = Console(file=sys.stderr)
    bars = progress.Progress(
        progress.TextColumn("{task.description:<12}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[count]}", markup=False),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_interactive,
    )
    current, task = "Loading", bars.add_task("Loading", total=None, count="")

    def update(stage: str, done: int, total: int | None) -> None:
        nonlocal current, task
        if stage != current:
            # Rich cannot take a task's total back to unknown.
            bars.remove_task(task)
            current, task = stage, bars.add_task(stage, total=total, count="")
        count = f"{done:,}" if total is None else f"{done:,}/{total:,}"
        bars.update(task, completed=done, total=total, count=count)

    with bars:
        yield update


def show(text: str) -> None:
    """Prints text in which `plain` has already escaped any control characters."""
    typer.echo(re.sub(r"(?m)^warning:", lambda match: _coloured(match[0], "yellow"), text))


def show_json(document: object) -> None:
    typer.echo(json.dumps(document, indent=2))


def show_error(message: str, label: str | None = "error:") -> None:
    text = "\n".join(map(plain, message.split("\n")))
    with contextlib.suppress(OSError):
        typer.echo(f"{_coloured(label, 'red')} {text}" if label else text, err=True)


def _coloured(text: str, colour: str) -> str:
    """Adds colour, which `typer.echo` strips when it is not writing to a terminal."""
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return typer.style(text, fg=colour, bold=True)
