"""`ethosc ops`: the PyTorch operators that run on the NPU."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ethosc.cli import terminal
from ethosc.cli.arguments import Json
from ethosc.errors import InputError
from ethosc.target import CHIPS, resolve

if TYPE_CHECKING:
    from ethosc.lower.catalogue import Entry

_WIDTH = 80


def ops(
    target: Annotated[
        str | None,
        typer.Option("--target", "-t", metavar="NPU", help="List only what this NPU runs."),
    ] = None,
    as_json: Json = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a Markdown table.")] = False,
) -> None:
    """List the PyTorch operators that run on the NPU."""
    if as_json and markdown:
        raise InputError("give --json or --markdown, not both")
    family = None if target is None else resolve(target).family

    from ethosc.lower.catalogue import catalogue

    entries = [entry for entry in catalogue() if family is None or family in entry.families]
    if as_json:
        terminal.show_json([asdict(entry) for entry in entries])
    else:
        terminal.show("\n".join(table(entries) if markdown else _listing(entries)))


def table(entries: Sequence[Entry]) -> Iterator[str]:
    """The lines of the table in docs/operators.md."""
    yield "| Topic | Operators | Limits |"
    yield "|---|---|---|"
    for topic, groups in _grouped(entries).items():
        for limits, names in groups.items():
            cells = topic, ", ".join(f"`{name}`" for name in names), limits
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _listing(entries: Sequence[Entry]) -> Iterator[str]:
    for topic, groups in _grouped(entries).items():
        yield topic
        for limits, names in groups.items():
            text = ", ".join(names) + (f": {limits}" if limits else "")
            yield from textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="    ")


def _grouped(entries: Sequence[Entry]) -> dict[str, dict[str, list[str]]]:
    """Groups operator names by topic, then by limits. The group without limits comes first."""
    everywhere = {chip.family for chip in CHIPS.values()}
    topics: dict[str, dict[str, list[str]]] = {}
    for entry in entries:
        only = " and ".join(map(str.upper, entry.families)) + " only"
        limits = [entry.limits.rstrip("."), "" if set(entry.families) >= everywhere else only]
        groups = topics.setdefault(entry.topic, {})
        groups.setdefault("; ".join(filter(None, limits)), []).append(entry.name)
    return {
        topic: dict(sorted(groups.items(), key=lambda item: bool(item[0])))
        for topic, groups in topics.items()
    }
