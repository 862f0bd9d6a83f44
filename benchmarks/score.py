"""Sets ethosc's results beside the peers', and finds every case that falls short."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from benchmarks.store import Row, Store

PEERS = ("executorch", "tflite")
# Highest geometric-mean ratios to the faster peer that pass: (cycles, SRAM).
SPEED_BARS = {"operators": (0.40, 0.87), "networks": (0.62, 0.70)}
# A case with more than this many times a peer's cycles is slower than it.
SLOWER = 1.05
NOT_RUN: Row = {"status": "not run"}


def kind(name: str) -> str:
    return "networks" if name.startswith("net/") else "operators"


def on_npu(row: Row) -> bool:
    return row.get("status") == "npu"


def cycles(row: Row) -> int:
    """The mean of the timing model's two estimates, or for the U85 Vela's own estimate."""
    return (row["cycles"] + row["corrected_cycles"]) // 2 if "cycles" in row else row["vela_cycles"]


def accuracy_floor(name: str, ideal: float, peers: list[Row]) -> float:
    floors = [min(ideal, peer["sqnr_db"]) - 1.5 for peer in peers]
    single = kind(name) == "operators" and not name.startswith("reported/")
    return max([*floors, min(ideal - (4 if single else 18), 40)])


def faults(name: str, row: Row, ideal: Row, peers: list[Row]) -> Iterator[tuple[str, str]]:
    """Each check that the case fails, and by what. `peers` are those wholly on the NPU."""
    if not on_npu(row):
        yield "coverage", f"{row['status']}: {row.get('why') or row.get('cpu_ops', '')}"
        return
    if "agreement" in ideal and row["agreement"] < ideal["agreement"] - 0.01:
        yield "accuracy", f"agreement {row['agreement']} < {ideal['agreement']}"
    if "sqnr_db" in ideal:
        floor = accuracy_floor(name, ideal["sqnr_db"], peers)
        if row["sqnr_db"] < floor:
            yield "accuracy", f"{row['sqnr_db']} dB < {floor:.1f} dB"
    # A peer that is 3 dB less accurate does not set the pace for this case.
    rivals = [p for p in peers if p.get("sqnr_db", 99) > row.get("sqnr_db", 99) - 3]
    if rivals and cycles(row) > SLOWER * (least := min(map(cycles, rivals))):
        yield "speed", f"{cycles(row)} cycles > {least}"


@dataclass(frozen=True)
class Contest:
    """One case on one target."""

    name: str
    ideal: Row
    ours: Row
    peers: dict[str, Row]

    @property
    def finishers(self) -> list[Row]:
        return [row for row in self.peers.values() if on_npu(row)]

    @property
    def faster_peer(self) -> Row | None:
        return min(self.finishers, key=cycles, default=None)

    @property
    def faults(self) -> list[tuple[str, str]]:
        return list(faults(self.name, self.ours, self.ideal, self.finishers))

    def ratios(self, row: Row) -> tuple[float, float] | None:
        """A row's cycles and SRAM over the faster peer's, if both are on the NPU."""
        if not on_npu(row) or not (best := self.faster_peer):
            return None
        return cycles(row) / cycles(best), row["sram_kib"] / best["sram_kib"]


@dataclass(frozen=True)
class Mean:
    cycles: float
    sram: float
    count: int


def mean(ratios: Iterable[tuple[float, float] | None]) -> Mean | None:
    """Geometric, over the ratios that exist."""
    if not (pairs := [pair for pair in ratios if pair]):
        return None
    return Mean(*map(statistics.geometric_mean, zip(*pairs, strict=True)), len(pairs))


def group_mean(field: list[Contest], group: str) -> Mean | None:
    return mean(case.ratios(case.ours) for case in field if kind(case.name) == group)


def contests(store: Store, target: str) -> list[Contest]:
    """Every case, whether or not it was run. The ideal results say which cases there are."""
    ours, peers = store.rows("ethosc", target), {peer: store.rows(peer, target) for peer in PEERS}
    return [
        Contest(
            name,
            ideal,
            ours.get(name, NOT_RUN),
            {peer: rows.get(name, NOT_RUN) for peer, rows in peers.items() if rows},
        )
        for name, ideal in store.rows("ideal").items()
    ]


def verdict(field: list[Contest], *, bars: bool) -> tuple[list[str], int]:
    """Lines to print, and how many checks failed. With `bars`, the means are checked too."""
    lines = [f"{check:9}{case.name:34}{text}" for case in field for check, text in case.faults]
    short = len(lines)
    summary = [f"{sum(on_npu(case.ours) for case in field)}/{len(field)} on the NPU"]
    for group, (most_cycles, most_sram) in SPEED_BARS.items():
        if found := group_mean(field, group):
            summary.append(
                f"{group} {found.cycles:.2f}x cycles, {found.sram:.2f}x SRAM (n={found.count})"
            )
            short += bars and (found.cycles > most_cycles or found.sram > most_sram)
    return [*lines, "; ".join([*summary, f"{short} short"])], short
