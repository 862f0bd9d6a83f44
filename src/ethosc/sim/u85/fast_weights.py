"""The weight format of the fast decoder: plain bytes, or fixed-width indices into a palette."""

from __future__ import annotations

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.kernels import round_up

_HEADER_BYTES = 32
"""The whole stream is padded to a multiple of this too."""
_RAW, _SMALL_PALETTE = 1, 2
_BIAS_BYTE, _PALETTE_BIT, _PALETTE_SIZE = 13, 112, 16


def decode(stream: bytes, count: int) -> np.ndarray:
    """The `count` weights of a stream, in the order in which the NPU consumes them."""
    header = int.from_bytes(stream[:_HEADER_BYTES], "little")
    width = 8 if header & _RAW else 2 if header & _SMALL_PALETTE else 4
    needed = _HEADER_BYTES + round_up(count * width, 8 * _HEADER_BYTES) // 8
    if len(stream) != needed:
        raise SimulationError(
            f"its weight stream holds {len(stream):,} bytes; {count:,} weights take {needed:,}"
        )
    if header & _RAW:
        bias = int(np.frombuffer(stream, np.int8)[_BIAS_BYTE])
        return np.frombuffer(stream, np.int8, count, _HEADER_BYTES).astype(np.int16) - bias
    # An entry has nine bits: the sign, and above it the magnitude.
    entries = np.array([header >> (_PALETTE_BIT + 9 * i) & 0x1FF for i in range(_PALETTE_SIZE)])
    palette = np.where(entries & 1, -(entries >> 1), entries >> 1).astype(np.int16)
    packed = np.frombuffer(stream, np.uint8, offset=_HEADER_BYTES)
    indices = packed[:, None] >> np.arange(0, 8, width, dtype=np.uint8) & (1 << width) - 1
    return palette[indices.ravel()[:count]]
