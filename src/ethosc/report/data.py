"""The figures of a compile and of a validation.

Cycles, times and memory are estimates, not measurements on a board.
"""

from __future__ import annotations

from dataclasses import dataclass

from ethosc.formats.metadata import Port
from ethosc.metrics import OutputError


@dataclass(frozen=True)
class SystemSummary:
    chip: str
    system_config: str
    memory_mode: str
    clock_hz: float
    board: str | None
    generic_timing: bool


@dataclass(frozen=True)
class Place:
    """A place in the model. What is not known is empty."""

    op: str
    module: str
    source: str
    """As file:line."""

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        return self.op + module + (f" ({self.source})" if self.source else "")


@dataclass(frozen=True)
class LayerCost:
    """Everything on the NPU that comes from one place. The layers' cycles add up to the total."""

    place: Place
    cycles: int
    macs: int
    sram_bytes: int
    """The most in use while it runs."""
    weight_bytes: int
    flash_bound: bool
    """It spends at least half its cycles waiting for its constants."""
    input_shape: tuple[int, ...] | None = None
    output_shape: tuple[int, ...] | None = None
    """Of its first input and its result, as the model has them. None where ethosc added it."""


@dataclass(frozen=True)
class Moment:
    """One scheduled operation, in the order that they run."""

    place: Place
    cycles: int
    sram_bytes: int


@dataclass(frozen=True)
class Fallback:
    place: Place
    reason: str


@dataclass(frozen=True)
class Blame:
    """A layer's estimated share of the error in the outputs."""

    place: Place
    share: float
    advice: str


@dataclass(frozen=True)
class WeightTrade:
    """What was given up by rounding the weights of flash-bound layers more coarsely."""

    allowance_db: float
    loss_db: float
    """Of the output that lost most."""
    bits: tuple[tuple[Place, float], ...]
    """The precision that each of those layers kept."""


@dataclass(frozen=True)
class Promotion:
    """What it took to reach `min_sqnr`."""

    min_sqnr_db: float
    reached_db: float
    places: tuple[Place, ...]
    cycles_before: int
    cycles_after: int


@dataclass(frozen=True)
class MetricFigure:
    """The user's own measure."""

    mean: float
    """Over the samples that the errors are measured on."""
    min_metric: float | None = None


@dataclass(frozen=True)
class Spending:
    """What was made more precise than int8, and what that cost."""

    places: tuple[Place, ...]
    """Whose results are int16."""
    split: tuple[Place, ...]
    """Whose weights are in two parts."""
    edges: tuple[str, ...]
    """The inputs and outputs that became int16."""
    int8_cycles: int
    int8_sram_bytes: int


@dataclass(frozen=True)
class CompileFigures:
    system: SystemSummary
    delegates: int
    fully_delegated: bool
    """The CPU does nothing but convert the model's own inputs and outputs."""
    fallbacks: tuple[Fallback, ...]
    cycles: int
    seconds: float
    sram_bytes: int
    sram_limit_bytes: int | None
    """The budget, or else the board's SRAM, if either is known."""
    scratch_bytes: int
    fast_scratch_bytes: int
    flash_bytes: int
    """Command streams and encoded weights."""
    check: str | None
    """What was run and found bit-exact with the IR. None if the check was skipped."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    samples: int
    """How many calibration samples were read."""
    reference: str
    """What `errors` are measured against, and on what."""
    errors: tuple[OutputError, ...]
    blame: tuple[Blame, ...]
    layers: tuple[LayerCost, ...]
    timeline: tuple[Moment, ...]
    weight_trade: WeightTrade | None
    promotion: Promotion | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    advice: tuple[str, ...]
    spending: Spending | None = None
    corrected_cycles: int | None = None
    """The estimate if no kernel overlaps the one before it."""
    arena_bytes: int | None = None
    """All of the RAM that the runtime needs. It equals `sram_bytes` unless it lies in DRAM."""
    runtime: str | None = None
    """The one that `arena_bytes` is for, if that is known."""
    exact: bool | None = None
    """For a quantized .tflite, whether the file gives the bytes of the reference kernels."""
    metric: MetricFigure | None = None

    @property
    def meets_metric(self) -> bool:
        """The user has said what is accurate enough, so a low SQNR is no fault."""
        return self.metric is not None and self.metric.min_metric is not None

    @property
    def all_warnings(self) -> tuple[str, ...]:
        """`warnings`, after one for each operator on the CPU."""
        return *(f"{x.place} runs on the CPU: {x.reason}" for x in self.fallbacks), *self.warnings


@dataclass(frozen=True)
class ValidationFigures:
    ran: str
    """What stood in for the board."""
    samples: int
    errors: tuple[OutputError, ...]
    blame: tuple[Blame, ...]
    notes: tuple[str, ...]
    metric: MetricFigure | None = None

    @property
    def worst_sqnr_db(self) -> float | None:
        """Over all outputs and their parts."""
        figures = [error.sqnr_db for error in self.errors]
        figures += [
            part.sqnr_db for error in self.errors for part in error.parts if not part.is_dormant
        ]
        return min((figure for figure in figures if figure is not None), default=None)
