"""What the simulator needs to know of each NPU configuration."""

from __future__ import annotations

from dataclasses import dataclass

TABLE_BYTES = 2048
"""The bytes of internal RAM that are available for lookup tables."""
OPERATIONS_IN_FLIGHT = 2


@dataclass(frozen=True)
class Hardware:
    family: str
    macs: int
    weight_decoders: int
    """Each reads a weight stream of its own. A U65 has one in each core."""
    transfers_in_flight: int
    shram_size: int
    """Bytes of the internal RAM that DMA can reach. On the U85, that holds only the tables."""

    @property
    def name(self) -> str:
        return f"ethos-{self.family}-{self.macs}"


CONFIGURATIONS = {
    hardware.name: hardware
    for hardware in (
        Hardware("u55", 32, 1, 1, 16 << 10),
        Hardware("u55", 64, 1, 1, 16 << 10),
        Hardware("u55", 128, 1, 1, 24 << 10),
        Hardware("u55", 256, 1, 1, 48 << 10),
        Hardware("u65", 256, 1, 2, 48 << 10),
        Hardware("u65", 512, 2, 2, 48 << 10),
        Hardware("u85", 128, 1, 4, TABLE_BYTES),
        Hardware("u85", 256, 1, 4, TABLE_BYTES),
        Hardware("u85", 512, 2, 4, TABLE_BYTES),
        Hardware("u85", 1024, 4, 4, TABLE_BYTES),
        Hardware("u85", 2048, 4, 4, TABLE_BYTES),
    )
}
