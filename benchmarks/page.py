"""Writes the benchmark page and its chart from stored results."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from string import Template

from benchmarks import chart, score, targets
from benchmarks.flows import FLOWS
from benchmarks.score import NOT_RUN, Contest, kind, on_npu
from benchmarks.store import Row, Store
from benchmarks.tables import NONE, kib, section, table, times
from benchmarks.targets import MAIN, TARGETS

NAMES = {"ethosc": "ethosc", "executorch": "ExecuTorch", "tflite": "TFLite"}
GROWTH = {
    "steps": ("Steps of an `nn.GRU(16, 32)`", 20, 200),
    "layers": ("Layers in a stack of 3x3 convolutions", 10, 100),
    "samples": ("Calibration samples of 256 KiB, from a generator", 100, 1000),
}
INTRODUCTION = """\
<!-- Written by `python -m benchmarks`. Edit benchmarks/page.py or benchmarks/method.md. -->
# Benchmarks

ethosc beside its two peers, ExecuTorch's Arm backend and the TFLite flow, on the same {count}
PyTorch models. All cycles are estimates, and nothing here was run on a board. On the U55 and U65
they come from [the timing model](performance.md), for the bytes that each flow ships. On the U85
they are Vela's."""


def write(store: Store, path: Path) -> None:
    field = score.contests(store, MAIN)
    picture = path.with_suffix(".svg")
    title = f"ethosc against the faster peer of each case, on {MAIN}"
    drawing = chart.draw(field, title)
    sections = [
        INTRODUCTION.format(count=len(field)),
        _headline(store),
        f"![{title}]({picture.name})" if drawing else "",
        _losses(store),
        _size(store, field),
        _compile_time(store),
        _every_case(store, field),
        _method(store),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join(filter(None, sections)))
    if drawing:
        picture.write_text(drawing)
    else:
        picture.unlink(missing_ok=True)


def _headline(store: Store) -> str:
    columns = {target: _figures(store, target) for target in TARGETS}
    columns = {target: figures for target, figures in columns.items() if figures}
    labels = dict.fromkeys(label for figures in columns.values() for label in figures)
    rows = (
        [label, *(figures.get(label, NONE) for figures in columns.values())] for label in labels
    )
    introduction = (
        "Ratios are geometric means, and lower is better. Cycles and SRAM are against the faster\n"
        "peer of each case, with that peer's default settings."
    )
    return section("## Headline", introduction, table(["", *columns], rows))


def _figures(store: Store, target: str) -> dict[str, str]:
    field, figures = score.contests(store, target), {}
    for flow, name in NAMES.items():
        if rows := store.rows(flow, target):
            partly = " run so far" if len(rows) < len(field) else ""
            count = sum(map(on_npu, rows.values()))
            figures[f"Cases on the NPU: {name}"] = f"{count} of {len(rows)}{partly}"
    if store.rows("ethosc", target):
        short = sum("accuracy" in dict(case.faults) for case in field)
        figures["Cases short on accuracy: ethosc"] = str(short)
    means = {group.capitalize(): score.group_mean(field, group) for group in score.SPEED_BARS}
    if smallest := store.rows("ethosc-size", target):
        ratios = (case.ratios(smallest.get(case.name, NOT_RUN)) for case in field)
        means["Networks, optimised for size"] = score.mean(ratios)
    for label, mean in means.items():
        if mean:
            text = f"{times(mean.cycles)} cycles, {times(mean.sram)} SRAM (n={mean.count})"
            figures[f"{label}: ethosc"] = text
    timed = [row for row in store.rows("timing", target).values() if all(row.values())]
    if timed:
        ratio = statistics.geometric_mean(row["ethosc"] / row["executorch"] for row in timed)
        figures["Networks, compile time against ExecuTorch"] = f"{times(ratio)} (n={len(timed)})"
    if memory := store.rows("scaling", target).get("memory/mobilenet_v2"):
        figures["Peak memory to compile MobileNetV2"] = f"{memory['peak_mib']:,} MiB"
    return figures


def _losses(store: Store) -> str:
    if not any(store.rows("ethosc", target) for target in TARGETS):
        return ""
    rows = [
        [target, f"`{case.name}`", "; ".join(lost)]
        for target in TARGETS
        for case in score.contests(store, target)
        if case.ours != NOT_RUN and (lost := list(_lost(case)))
    ]
    return section(
        "## Cases we lose",
        "Where ethosc takes more cycles or SRAM than the faster peer, is short on accuracy, or\n"
        "does not have the case on the NPU.",
        table(["Target", "Case", "Loss"], rows, text_columns=3) or "There are none.",
    )


def _lost(case: Contest) -> Iterator[str]:
    if not on_npu(case.ours):
        yield f"not on the NPU ({case.ours['status']})"
        return
    if ratios := case.ratios(case.ours):
        for what, ratio in zip(("cycles", "SRAM"), ratios, strict=True):
            if ratio > 1:
                yield (
                    f"{ratio - 1:.1%} more {what}" if ratio >= 1.001 else f"under 0.1% more {what}"
                )
        peer = case.faster_peer or {}
        lead = case.ours.get("sqnr_db", 0) - peer.get("sqnr_db", 0)
        if max(ratios) > 1 and lead >= 3:
            yield f"that peer is {lead:.1f} dB less accurate"
    if text := dict(case.faults).get("accuracy"):
        yield f"short on accuracy ({text})"


def _size(store: Store, field: list[Contest]) -> str:
    ours = store.rows("ethosc-size", MAIN)

    def sram(row: Row) -> str:
        return kib(row["size"]["sram_kib"]) if "size" in row else NONE

    rows = (
        [
            f"`{case.name}`",
            _cost(ours[case.name]),
            *(sram(case.peers.get(x, {})) for x in score.PEERS),
        ]
        for case in field
        if case.name in ours
    )
    return section(
        "## Optimised for size",
        f'On {MAIN}, ethosc with `optimise="size"`, beside each peer\'s own TOSA or `.tflite`\n'
        "recompiled with Vela's `--optimise Size`.",
        table(
            ["Network", "ethosc, cycles / KiB", *(f"{NAMES[x]}, KiB" for x in score.PEERS)], rows
        ),
    )


def _compile_time(store: Store) -> str:
    networks = (
        [f"`{name}`", *(f"{row[flow]:.1f}" if row[flow] else "fails" for flow in row)]
        for name, row in store.rows("timing", MAIN).items()
    )
    probes, growth = store.rows("scaling", MAIN), []
    for key, (label, *sizes) in GROWTH.items():
        small, large = (probes.get(f"scaling/{key}_{size}") for size in sizes)
        if small and large:
            growth.append(
                [
                    label,
                    f"{sizes[0]:,} to {sizes[1]:,}",
                    f"{small['seconds']:.1f} to {large['seconds']:.1f}",
                    f"{large['seconds'] / small['seconds']:.1f}x",
                    f"{small['peak_mib']:,} to {large['peak_mib']:,}",
                ]
            )
    machines = {store.about(part, MAIN).get("machine") for part in ("timing", "scaling")}
    return section(
        "## Compile time",
        f"CPU time for {MAIN} from an exported program to a `.pte`, with ethosc's search and\n"
        "check included, and without imports or the first `torch.export`. Each figure is one\n"
        "compile with one torch thread, and both flows are timed in the same run. Growth is\n"
        "timed after a first small compile. Peak memory is the peak resident size of the whole\n"
        "Python process plus that of its Vela child.\n"
        f"Hardware: {'; '.join(sorted(filter(None, machines)))}.",
        table(["Network", "ethosc, seconds", "ExecuTorch, seconds"], networks),
        table(["What grows, for ethosc", "Count", "Seconds", "Ratio", "Peak MiB"], growth),
    )


def _every_case(store: Store, field: list[Contest]) -> str:
    flows = {flow: rows for flow in NAMES if (rows := store.rows(flow, MAIN))}
    floors = store.rows("floor", MAIN)

    def cells(case: Contest) -> list[str]:
        results = (rows.get(case.name, NOT_RUN) for rows in flows.values())
        return [
            f"`{case.name}`",
            *([_floor(floors.get(case.name, NOT_RUN))] if floors else []),
            *(f"{_cost(row)} / {_accuracy(row)}" if on_npu(row) else _cost(row) for row in results),
            _accuracy(case.ideal),
        ]

    head = ["Case", *(["Floor"] if floors else []), *(NAMES[flow] for flow in flows), "Ideal dB"]
    groups = (
        section(
            f"### {group.capitalize()}",
            "",
            table(head, (cells(case) for case in field if kind(case.name) == group)),
        )
        for group in ("networks", "operators")
    )
    return section(
        "## Every case",
        f"Cycles / KiB of SRAM / accuracy in dB, on {MAIN}. `split` means that part of the model\n"
        "is left on the CPU. The [floor](#floors) is in cycles, with what sets it. The other\n"
        "targets' figures are in `benchmarks/results/`.",
        *groups,
    )


def _cost(row: Row) -> str:
    if on_npu(row):
        return f"{score.cycles(row):,} / {kib(row['sram_kib'])}"
    return NONE if row == NOT_RUN else row["status"]


def _accuracy(row: Row) -> str:
    if "sqnr_db" in row:
        return f"{row['sqnr_db']:.1f}"
    return f"{row['agreement']:.1%} equal" if "agreement" in row else NONE


def _floor(row: Row) -> str:
    if "status" in row:
        return _cost(row)
    bound = max(row, key=row.__getitem__)
    return f"{row[bound]:,} {bound}"


def _method(store: Store) -> str:
    abouts = [store.about(name, target) for name, flow in FLOWS.items() for target in flow.targets]
    pairs = dict.fromkeys(pair for about in abouts for pair in about.items())
    versions = ", ".join(f"{key} {value}" for key, value in pairs if key != "note")
    notes = [value for key, value in pairs if key == "note"]
    systems = ([target, *(f"`{name}`" for name in names)] for target, names in TARGETS.items())
    return Template(Path(__file__).with_name("method.md").read_text()).substitute(
        main=MAIN,
        targets=table(["Target", "System", "Memory mode"], systems, text_columns=3),
        provenance="\n".join([f"Versions:\n{versions}." if versions else "", *notes]),
        macs=targets.MACS_PER_CYCLE,
        sram=targets.SRAM_BYTES_PER_CYCLE,
        flash=targets.FLASH_BYTES_PER_CYCLE,
    )
