"""What a board measured, beside what ethosc expected of it."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ethosc.deploy.link import BoardError
from ethosc.deploy.model import FirmwareModel
from ethosc.errors import InputError
from ethosc.formats.metadata import Metadata
from ethosc.report.plain import columns, plain
from ethosc.report.wording import counted
from ethosc.stream import time_stream
from ethosc.target import Target, resolve
from ethosc.target.boards import BOARDS

COUNTERS = {
    "cycles": "NPU cycles",
    "sram_read_beats": "SRAM port, beats read",
    "sram_write_beats": "SRAM port, beats written",
    "external_read_beats": "other port, beats read",
    "external_write_beats": "other port, beats written",
}
"""The JSON key and the title of each, in the order that the firmware sends them."""


def beat_events(family: str) -> list[str]:
    """The driver's names for the events that count those beats."""
    ports = ("SRAM", "EXT") if family == "u85" else ("AXI0", "AXI1")
    events = "RD_DATA_BEAT_RECEIVED", "WR_DATA_BEAT_WRITTEN"
    return [f"{port}_{event}" for port in ports for event in events]


@dataclass(frozen=True)
class Counter:
    """One of the NPU's counters for one inference, over all the samples."""

    median: int
    lowest: int
    highest: int
    estimated: int | None

    @classmethod
    def of(cls, counts: Sequence[int], estimated: int | None) -> Counter:
        return cls(statistics.median_low(counts), min(counts), max(counts), estimated)


@dataclass(frozen=True)
class Difference:
    """An output whose values on the board are not the simulator's."""

    output: str
    samples: int
    first_sample: int
    """Counted from 0."""
    largest: float
    """In stored units, which are levels for a quantized output."""
    is_rounding: bool
    """Whether it is no more than the rounding of CPU operators explains."""

    def __str__(self) -> str:
        return (
            f"{self.output} differs from the simulator's on {counted(self.samples, 'sample')}, "
            f"first on sample {self.first_sample}, by up to {self.largest:g}"
        )


@dataclass(frozen=True)
class Measurement:
    port: str
    samples: int
    self_test_passed: bool
    differences: tuple[Difference, ...]
    likely_causes: tuple[str, ...]
    """Empty if the board's results are right."""
    counters: dict[str, Counter]
    repeated_frames: int
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def require_match(self) -> None:
        if self.likely_causes:
            wrong = [str(each) for each in self.differences if not each.is_rounding]
            found = "; ".join(wrong) or "the self-test's outputs differ from the simulator's"
            causes = "".join(f"\n  - {cause}" for cause in self.likely_causes)
            raise BoardError(f"on the board, {plain(found)}. The likely causes are:{causes}")

    def __str__(self) -> str:
        same = f"equal to the simulator's on {counted(self.samples, 'sample')}"
        rows = [["self-test", "passed" if self.self_test_passed else "FAILED"]]
        for each in self.differences:
            reason = ", which the CPU operators' rounding explains" if each.is_rounding else ""
            rows.append(["bytes", f"{each}{reason}"])
        rows += [] if self.differences else [["bytes", same]]
        if self.repeated_frames:
            rows.append(["line", f"{counted(self.repeated_frames, 'frame')} had to be repeated"])
        table = [["for one inference", "measured", "estimated", "measured / estimated"]]
        for key, counter in self.counters.items():
            estimated = "-" if counter.estimated is None else f"{counter.estimated:,}"
            ratio = f"{counter.median / counter.estimated:.2f}" if counter.estimated else "-"
            table.append([COUNTERS[key], f"{counter.median:,}", estimated, ratio])
        notes = [f"note: {plain(note)}" for note in self.notes]
        return "\n".join(["On the board", *columns(rows), "", *columns(table), *notes])


def likely_causes(model: FirmwareModel) -> tuple[str, ...]:
    """Why an NPU that reports success may give other bytes, the most common first."""
    causes = [
        "The data cache. ethosu_flush_dcache and ethosu_invalidate_dcache must be defined, with "
        "the parameters that your version of the driver declares.",
        "The addresses and bus ports. The NPU must reach the model and the arena, through the "
        f"ports of {plain(model.metadata.memory_mode)}. Tightly coupled memory often needs "
        "ethosu_address_remap.",
    ]
    if model.metadata.fast_scratch_size:
        causes.append("The fast memory given to ethosu_init. Nothing else may use it in a run.")
    if model.program.cpu_operators:
        causes.append("The CPU operators. Your SDK's kernels may not round as the reference does.")
    causes.append(
        "The command stream. Compile again with --no-reschedule, which keeps Vela's own order. "
        "If the bytes then match, please report it."
    )
    return tuple(causes)


def estimates(model: FirmwareModel) -> tuple[dict[str, int], str]:
    """The timing model's figures by the keys of `COUNTERS`, and a note on what they stand for."""
    if (target := _target(model.metadata)) is None:
        return (
            {},
            "The file was compiled with a vela.ini of its own, so see that compile's estimate.",
        )
    timings = [time_stream(call.payload, target) for call in model.program.npu_calls]
    figures = {
        "cycles": sum(each.cycles for each in timings),
        "sram_read_beats": sum(each.beats.sram_read for each in timings),
        "sram_write_beats": sum(each.beats.sram_written for each in timings),
        "external_read_beats": sum(each.beats.external_read for each in timings),
    }
    note = f"The estimates are for {target.system_config} and {target.memory_mode}."
    if target.family == "u85":
        note += " From a U85's file they are lower bounds; the compile's summary has the full one."
    return {key: round(figure) for key, figure in figures.items()}, note


def _target(metadata: Metadata) -> Target | None:
    """A file names its memory system, which may be one of Arm's or one of a built-in board's."""
    system, mode = metadata.system_config or None, metadata.memory_mode
    for board in None, *BOARDS:
        with contextlib.suppress(InputError):
            return resolve(metadata.target, system, mode, board=board)
    return None
