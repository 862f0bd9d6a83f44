"""A report's totals by module, operator, source line and layer. The parts add up to the whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ethosc.report.data import CompileFigures, LayerCost, Place
from ethosc.report.wording import counted, percent

# A longer list ends in one row that holds the rest.
MAX_ROWS = 10


@dataclass(frozen=True)
class Row:
    label: str
    amount: float
    detail: str = ""
    children: tuple[Row, ...] = ()
    is_rest: bool = False


def cycles_by_module(layers: Sequence[LayerCost], macs_per_cycle: int) -> tuple[Row, ...]:
    """The one list of every layer, each with its shapes and its use of the MAC units."""
    return _modules(layers, 0, macs_per_cycle)


def cycles_by_operator(layers: Sequence[LayerCost], macs_per_cycle: int) -> tuple[Row, ...]:
    return _totals(layers, lambda place: place.op, macs_per_cycle)


def cycles_by_source(layers: Sequence[LayerCost], macs_per_cycle: int) -> tuple[Row, ...]:
    """Nothing if that would only repeat the total, or the list of layers."""
    lines = {layer.place.source for layer in layers}
    if len(lines) in (1, len(layers)):
        return ()
    return _totals(layers, lambda place: place.source or "no source line", macs_per_cycle)


def flash_by_layer(report: CompileFigures) -> tuple[Row, ...]:
    rows = [
        Row(_name(layer.place), layer.weight_bytes, "flash-bound" * layer.flash_bound)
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


def _totals(
    layers: Sequence[LayerCost], key: Callable[[Place], str], macs_per_cycle: int
) -> tuple[Row, ...]:
    groups: dict[str, list[LayerCost]] = {}
    for layer in layers:
        groups.setdefault(key(layer.place), []).append(layer)
    return _ranked(
        Row(
            label,
            sum(layer.cycles for layer in group),
            _details(counted(len(group), "layer"), _mac_use(group, macs_per_cycle)),
        )
        for label, group in groups.items()
    )


def _modules(layers: Sequence[LayerCost], depth: int, macs_per_cycle: int) -> tuple[Row, ...]:
    """What lies in one module, given its layers and the length of its path."""
    rows = []
    inner: dict[str, list[LayerCost]] = {}
    for layer in layers:
        if len(path := _path(layer)) > depth:
            inner.setdefault(path[depth], []).append(layer)
        else:
            use = _mac_use([layer], macs_per_cycle)
            detail = _details(_shapes(layer), use, layer.place.source)
            rows.append(Row(layer.place.op, layer.cycles, detail))
    for module, members in inner.items():
        children = _modules(members, depth + 1, macs_per_cycle)
        if len(children) > 1:
            rows.append(_group(module, children))
        elif len(_path(members[0])) > depth + 1:
            # A module that only wraps another would cost a click and say nothing.
            rows.append(children[0])
        else:
            only = children[0]
            rows.append(Row(module, only.amount, _details(only.label, only.detail)))
    return _ranked(rows)


def _mac_use(layers: Sequence[LayerCost], macs_per_cycle: int) -> str:
    macs, cycles = sum(x.macs for x in layers), sum(x.cycles for x in layers)
    return f"MAC use {percent(min(macs / (cycles * macs_per_cycle), 1))}" if macs and cycles else ""


def _shapes(layer: LayerCost) -> str:
    shapes = (x for x in (layer.input_shape, layer.output_shape) if x is not None)
    return " \N{RIGHTWARDS ARROW} ".join(
        "\N{MULTIPLICATION SIGN}".join(map(str, x or (1,))) for x in shapes
    )


def _ranked(rows: Iterable[Row]) -> tuple[Row, ...]:
    ranked = tuple(sorted(rows, key=lambda row: -row.amount))
    if len(ranked) <= MAX_ROWS:
        return ranked
    first, rest = ranked[: MAX_ROWS - 1], ranked[MAX_ROWS - 1 :]
    return (*first, _group(f"{len(rest):,} more", rest, is_rest=True))


def _group(label: str, children: tuple[Row, ...], *, is_rest: bool = False) -> Row:
    return Row(label, sum(child.amount for child in children), "", children, is_rest)


def _path(layer: LayerCost) -> list[str]:
    """Each module around the layer, outermost first. Files separate theirs with slashes."""
    name = layer.place.module
    mark = "/" if "/" in name else "."
    return [name[:end] for end, x in enumerate(name + mark) if x == mark and end] if name else []


def _name(place: Place) -> str:
    return str(Place(place.op, place.module, ""))


def _details(*parts: str) -> str:
    return " · ".join(filter(None, parts))
