"""Decides how much of a layer's constants the next transfer brings into SRAM, if any."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ethosc.stream.dataflow import ALIGNMENT
from ethosc.stream.system import System

# The bytes of commands that a transfer with its waits takes, and that one more slice takes.
_TRANSFER_COMMAND_BYTES, _SLICE_COMMAND_BYTES = 36, 44


def transfer_cycles(size: float, system: System) -> float:
    latency = system.memories[system.constants].read_latency
    return latency + (size + _TRANSFER_COMMAND_BYTES) * system.cycles_per_constant_byte


@dataclass(frozen=True)
class Remainder:
    """The channels of a layer that are not planned yet."""

    system: System
    channels: int
    unit: int
    """A slice has a multiple of so many channels."""
    size: float
    """The bytes of their constants."""
    buffered_cycles: float
    direct_cycles: float
    """Like `buffered_cycles`, without the latency, but with the constants read where they are."""
    direct_port_cycles: float
    latency: float
    port_free: float
    """When a transfer could start."""
    needed: float
    """When the kernels before the layer will have ended."""

    def next_slice(
        self, free: int, eventually: tuple[int, int], release: float | None
    ) -> int | None:
        """The channels to load. Zero to read the rest where it is, and None to decide later.

        `free` is the largest gap in SRAM now. `eventually` has the second largest and the largest
        once all earlier layers have run. `release` is when more will be free, if it can wait.
        """
        second, largest = eventually
        # Slices that follow each other should leave room for the next one to arrive.
        doubled = self._within(largest if largest >= self.size else max(largest / 2, second))
        if not (most := doubled or self._within(largest)):
            return 0
        least = min(self._within(self._balanced_size()) or self.unit, most)
        in_time = self._within((self.needed - self.port_free + self._slice_overhead) / self._pace)
        count = min(max(in_time, least), most)
        if most == self.channels and self.channels - count < least / 2:
            count = self.channels
        if not self._is_worth_loading(count, most, bool(doubled)):
            return 0
        if (fitting := self._within(free)) >= count:
            return count
        if release is not None:
            can_wait = release + self._loading(count) <= self.needed
            if can_wait or fitting < min(least, most / 2):
                return None
        return fitting

    def _is_worth_loading(self, count: int, most: int, is_double_buffered: bool) -> bool:
        """Compares the layer's end with all of it loaded, only the first slice, and none."""
        share, work, rest = count / self.channels, self.buffered_cycles, self.channels - count
        all_bytes = self.size * self._pace
        # What a kernel takes from the port beyond one reading is partly lost to later layers.
        direct = self.direct_cycles + max(self.direct_port_cycles - all_bytes, 0) / 2
        begin = max(self.needed, self.port_free + self._loading(count)) + self.latency
        # Where there is room, each slice is larger than the one before it.
        later_slices = rest / most if count == most else math.sqrt(rest / count)
        if is_double_buffered:
            commands = later_slices * (self._slice_overhead - self.latency)
            last_arrival = self.port_free + self._loading(self.channels) + commands
            all_loaded = max(
                begin + work + later_slices * self.latency,
                last_arrival + self.latency + work / (later_slices + 1),
            )
        else:
            all_loaded = (
                begin + work + all_bytes * (1 - share) + later_slices * self._slice_overhead
            )
        first_loaded = begin + work * share
        first_loaded += self._slice_overhead + direct * (1 - share) if rest else 0
        none_loaded = max(self.needed, self.port_free) + self.latency + direct
        # Time on the port that would have been idle is partly a gain for the layers after this one.
        gain = min(self.needed - self.port_free, all_bytes * share) / 2 - self._loading(0)
        return min(all_loaded, first_loaded) <= none_loaded + gain

    def _balanced_size(self) -> float:
        """The bytes at which the wait for one slice equals the overhead of all of them."""
        slowness = max(self.size * self._pace / max(self.buffered_cycles, 1), 1)
        return math.sqrt(self.size * self._slice_overhead / self._pace * slowness)

    def _within(self, room: float) -> int:
        """The most channels whose constants fit in so many bytes."""
        if room >= self.size:
            return self.channels
        channels = int((room - 2 * ALIGNMENT) / self.size * self.channels)
        return max(channels, 0) // self.unit * self.unit

    def _loading(self, channels: int) -> float:
        return transfer_cycles(self.size * channels / self.channels, self.system)

    @property
    def _slice_overhead(self) -> float:
        return self.latency + _SLICE_COMMAND_BYTES * self._pace + self._loading(0)

    @property
    def _pace(self) -> float:
        return self.system.cycles_per_constant_byte
