"""One call of the NPU, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ethosc.formats.metadata import Metadata
from ethosc.formats.payload import Payload
from ethosc.program import BoundaryTensor


@dataclass(frozen=True, eq=False, repr=False)
class Delegate:
    inputs: tuple[BoundaryTensor, ...]
    outputs: tuple[BoundaryTensor, ...]
    payload: Payload
    metadata: Metadata
    tosa: bytes
    """The TOSA file that Vela was given."""
    vela_flags: tuple[str, ...]
    """The tuned flags, apart from chip, config, system and memory mode."""
    test_inputs: Sequence[np.ndarray]
    listings: Mapping[str, str]
    """The IR and Vela's estimates as text, keyed by the suffix of the file that --keep writes."""
