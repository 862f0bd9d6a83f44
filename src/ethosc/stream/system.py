"""The figures of a chip and of its memories that set the speed of a stream."""

from __future__ import annotations

import configparser
import functools
from dataclasses import dataclass
from typing import NamedTuple

from ethosc.formats.payload import CONSTANTS, FAST_SCRATCH, SCRATCH
from ethosc.sim.hardware import CONFIGURATIONS, Hardware
from ethosc.target import Target

SRAM, EXTERNAL = 0, 1
"""The two memories that an NPU reaches, each through its own port."""

# Arm's vela.ini allows the U55 four reads of SRAM at a time. The timing adapter of its reference
# system allows eight, and the published cycle counts agree with that.
_LEAST_SRAM_TRANSACTIONS = 8
# A transaction holds its place on the bus for this long beyond the memory's latency.
_HANDSHAKE_CYCLES = 4


class OutputRates(NamedTuple):
    """The cycles that the output unit takes for one element, from Vela's performance model."""

    unary_32: float
    binary_32: float
    widening_product: float
    product: float
    addition: float
    maximum: float
    plain: float


_OUTPUT_RATES = {
    32: OutputRates(2, 3, 3, 3, 6, 1, 2),
    64: OutputRates(1, 1.5, 1.5, 1.5, 3, 0.5, 1),
    128: OutputRates(0.75, 1.25, 0.75, 0.75, 1.5, 0.25, 0.5),
    256: OutputRates(0.625, 1.125, 0.5, 0.375, 0.75, 0.125, 0.25),
}
_MICRO_BLOCKS = {32: (1, 1, 4), 64: (1, 1, 8), 128: (1, 2, 8), 256: (2, 2, 8)}


class Memory(NamedTuple):
    cycles_per_beat: float
    read_latency: int
    write_latency: int
    transactions: int
    """How many reads, and how many writes, may be under way at once."""

    def cycles_per_burst(self, latency: int) -> float:
        """The pace of bursts that are too short to fill the bus."""
        return (latency + _HANDSHAKE_CYCLES) / self.transactions


@dataclass(frozen=True, eq=False)
class System:
    hardware: Hardware
    cores: int
    micro_block: tuple[int, int, int]
    """The rows, columns and channels of output that a U55 or U65 core works on at once."""
    output_rates: OutputRates
    """Of a U55 or U65, over all its cores."""
    beat_bytes: int
    memories: tuple[Memory, Memory]
    constants: int
    """Which memory holds the constants and the commands."""
    arena: int

    def memory_of(self, region: int) -> int:
        if region == CONSTANTS:
            return self.constants
        return SRAM if region == FAST_SCRATCH else self.arena

    @property
    def sram_region(self) -> int:
        """The region in which the NPU can buffer constants."""
        return SCRATCH if self.arena == SRAM else FAST_SCRATCH

    @property
    def has_table_ram(self) -> bool:
        """The two smallest U55s lend the banks for tables to any kernel that has no table."""
        return self.hardware.macs > 64

    @property
    def cycles_per_constant_byte(self) -> float:
        return self.memories[self.constants].cycles_per_beat / self.beat_bytes


@functools.cache
def system_of(target: Target) -> System:
    ini = configparser.ConfigParser(interpolation=None)
    ini.read_string(target.ini)
    config, mode = (ini[name] for name in ini.sections())
    constants, arena = (config[f"{mode[f'{x}_mem_area']}_port"] for x in ("const", "arena"))

    def memory(name: str) -> Memory:
        ports = max(config.getint(f"{name}_ports_used", 1), 1) if target.family == "u85" else 1
        least = _LEAST_SRAM_TRANSACTIONS if name == "Sram" else 1
        return Memory(
            1 / (float(config[f"{name}_clock_scale"]) * ports),
            config.getint(f"{name}_read_latency", 0),
            config.getint(f"{name}_write_latency", 0),
            max(config.getint(f"{name}_max_reads", 2), least) * ports,
        )

    macs = min(target.macs, max(_MICRO_BLOCKS))
    return System(
        CONFIGURATIONS[target.name],
        target.cores,
        _MICRO_BLOCKS[macs],
        OutputRates(*(rate / target.cores for rate in _OUTPUT_RATES[macs])),
        8 if target.family == "u55" else 16,
        (memory("Sram"), memory(arena if constants == "Sram" else constants)),
        SRAM if constants == "Sram" else EXTERNAL,
        SRAM if arena == "Sram" else EXTERNAL,
    )
