"""A report's totals, split by module, source line and layer. The parts add up to the whole."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ethosc.report.data import CompileFigures, LayerCost, Place

# A longer list ends in one row that holds the rest.
MAX_ROWS = 10


@dataclass(frozen=True)
class Row:
    label: str
    amount: float
    detail: str = ""
    children: tuple[Row, ...] = ()
    is_rest: bool = False


def cycles_by_module(layers: Sequence[LayerCost]) -> tuple[Row, ...]:
    return _modules(layers, 0)


def cycles_by_source(layers: Sequence[LayerCost]) -> tuple[Row, ...]:
    lines: dict[str, list[Row]] = {}
    for layer in layers:
        row = Row(_name(layer.place), layer.cycles, _bound(layer))
        lines.setdefault(layer.place.source or "no source line", []).append(row)
    return _ranked(_group(source, _ranked(rows)) for source, rows in lines.items())


def flash_by_layer(report: CompileFigures) -> tuple[Row, ...]:
    rows = [
        Row(_name(layer.place), layer.weight_bytes, _details(layer.place.source, _bound(layer)))
        for layer in report.layers
        if layer.weight_bytes
    ]
    other = report.flash_bytes - sum(row.amount for row in rows)
    return _ranked(rows) + ((Row("commands and other constants", other),) if other > 0 else ())


def error_by_layer(report: CompileFigures) -> tuple[Row, ...]:
    return _ranked(
        Row(_name(blame.place), blame.share, _details(blame.place.source, blame.advice))
        for blame in report.blame
    )


def _modules(layers: Sequence[LayerCost], depth: int) -> tuple[Row, ...]:
    """What lies in one module, given its layers and the length of its path."""
    rows = []
    inner: dict[str, list[LayerCost]] = {}
    for layer in layers:
        if len(path := _path(layer)) > depth:
            inner.setdefault(".".join(path[: depth + 1]), []).append(layer)
        else:
            detail = _details(layer.place.source, _bound(layer))
            rows.append(Row(layer.place.op, layer.cycles, detail))
    for module, members in inner.items():
        children = _modules(members, depth + 1)
        if len(children) > 1:
            rows.append(_group(module, children))
        elif len(_path(members[0])) > depth + 1:
            # A module that only wraps another would cost a click and say nothing.
            rows.append(children[0])
        else:
            only = children[0]
            rows.append(Row(module, only.amount, _details(only.label, only.detail)))
    return _ranked(rows)


def _ranked(rows: Iterable[Row]) -> tuple[Row, ...]:
    ranked = tuple(sorted(rows, key=lambda row: -row.amount))
    if len(ranked) <= MAX_ROWS:
        return ranked
    first, rest = ranked[: MAX_ROWS - 1], ranked[MAX_ROWS - 1 :]
    return (*first, _group(f"{len(rest):,} more", rest, is_rest=True))


def _group(label: str, children: tuple[Row, ...], *, is_rest: bool = False) -> Row:
    return Row(label, sum(child.amount for child in children), "", children, is_rest)


def _path(layer: LayerCost) -> list[str]:
    return layer.place.module.split(".") if layer.place.module else []


def _name(place: Place) -> str:
    return str(Place(place.op, place.module, ""))


def _bound(layer: LayerCost) -> str:
    return "flash-bound" if layer.flash_bound else ""


def _details(*parts: str) -> str:
    return " · ".join(filter(None, parts))
