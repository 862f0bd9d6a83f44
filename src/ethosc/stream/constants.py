"""Moves the constants of several U55 or U65 streams into one buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ethosc.formats.payload import CONSTANTS, Payload
from ethosc.formats.tflite_micro import padded
from ethosc.stream.operations import read, rewritten

_ADDRESSES = {
    "IFM_REGION": [f"IFM_BASE{tile}" for tile in range(4)],
    "IFM2_REGION": [f"IFM2_BASE{tile}" for tile in range(4)],
    "WEIGHT_REGION": ["WEIGHT_BASE", "WEIGHT1_BASE"],
    "SCALE_REGION": ["SCALE_BASE", "SCALE1_BASE"],
    "DMA0_SRC_REGION": ["DMA0_SRC"],
}
"""For each register that may name the constants, the registers that hold addresses in them."""
# Above these bits, a transfer's register says whether it is in the internal RAM and how it steps.
_REGION_BITS = 0x1FF


def with_shared_constants(payloads: Sequence[Payload]) -> list[Payload]:
    shared, moved = b"", []
    for payload in payloads:
        moved.append(_moved(payload, len(shared)) if shared else payload)
        shared += payload.weights.ljust(padded(len(payload.weights)), b"\0")
    return [replace(payload, weights=shared) for payload in moved]


def _moved(payload: Payload, distance: int) -> Payload:
    operations = read(payload.commands)
    for registers in (operation.registers for operation in operations):
        for region, addresses in _ADDRESSES.items():
            if region in registers and registers[region] & _REGION_BITS == CONSTANTS:
                registers.update({x: registers[x] + distance for x in addresses if x in registers})
    return rewritten(payload, operations).payload
